"""From a path to a `Network`: the reader is chosen by how the file's name ends.

The readers of other tools' formats are imported when a file needs them.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from popcnn.errors import ModelError
from popcnn.formats import Progress
from popcnn.graph.file import read_network
from popcnn.graph.network import Network

_ONNX = (".onnx", ".onnx.gz")
_TFLITE = (".tflite", ".lite")
OTHER_ENDINGS = (*_ONNX, *_TFLITE, ".cfg", ".toml", ".weights")  # any other is popcnn's own
# For an option: the endings of the files that take it, and what is said of any other file
_ONLY_FOR = {
    "zero_sign": (_ONNX, "has its own rule for the sign of 0. A zero sign is for ONNX"),
    "shapes_by_name": (_ONNX, "takes one input shape, with no name. Only ONNX's inputs are named"),
    "pad_value": ((".cfg",), "has its own padding. A pad value is only for a Darknet .cfg"),
    "weights": (
        (".cfg", ".toml"),
        "takes no weight file: only an architecture, whose name ends in .cfg or .toml, does. "
        "A .popcnn, .onnx or .tflite file holds its own weights",
    ),
}


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `popcnn.load`."""

    weights: Path | None = None
    input_shape: tuple[int, ...] | None = None
    pad_value: int | None = None
    zero_sign: int | None = None
    progress: Progress | None = None
    shapes_by_name: Mapping[str, tuple[int, ...]] | None = None  # if `input_shape` is a mapping


def read_model(source: str, options: Options) -> Network:
    """`source` is a path, or the name of one of the six SBNN networks."""
    path, weights, shape = _find(source), options.weights, options.input_shape
    name = path.name.lower()
    require_suited_options(source, options, name)
    if name.endswith(".cfg"):
        from popcnn.formats.darknet import read_darknet

        return read_darknet(path, weights, shape, options.pad_value, options.progress)
    if is_onnx(path):
        from popcnn.formats.onnx import import_onnx, read_onnx
        from popcnn.formats.onnx.file import exported_shape

        with _explaining_other_kinds(path):
            proto = read_onnx(path)
        shape = exported_shape(proto) if shape is None else shape
        return import_onnx(proto, source, options.shapes_by_name or shape)
    if is_tflite(path):
        from popcnn.formats.tflite import read_tflite

        with _explaining_other_kinds(path):
            return read_tflite(path, source, shape)
    if name.endswith(".toml"):
        from popcnn.formats.sbnn import read_sbnn

        if weights is None:
            raise ModelError(
                f"{source} is an architecture without weights. Name its weight file with "
                f"--weights, or weights= in Python"
            )
        network = read_sbnn(path, weights, options.progress)
    else:
        with _explaining_other_kinds(path):
            network = read_network(path)

    shapes = [x.shape for x in network.graph.inputs.values()]
    if shape is not None and shapes != [shape]:
        raise ModelError(
            f"{source} takes {' and '.join(map(str, shapes))}, not {shape}. "
            f"Only a Darknet .cfg, ONNX or TFLite can be loaded at another size"
        )
    return network


def require_suited_options(source: str, options: Options, file_name: str = "") -> None:
    for option, (endings, refusal) in _ONLY_FOR.items():
        if getattr(options, option) is not None and not file_name.endswith(endings):
            raise ModelError(f"{source} {refusal}")


def is_onnx(path: Path) -> bool:
    return path.name.lower().endswith(_ONNX)


def is_tflite(path: Path) -> bool:
    return path.name.lower().endswith(_TFLITE)


def _find(source: str) -> Path:
    path = Path(source)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for some names)
        from popcnn.formats.sbnn import NAMED_NETWORKS

        path = NAMED_NETWORKS.get(source.lower(), path)
    if not os.path.isfile(path):  # noqa: PTH113
        is_folder = os.path.isdir(path)  # noqa: PTH112
        fault = f"{source} is a folder" if is_folder else f"there is no file {source}"
        raise ModelError(
            f"{fault}. A model is a .popcnn, .onnx or .tflite file, timm:NAME, zoo:NAME, "
            f"a Darknet .cfg file, an SBNN .toml file, or one of {', '.join(NAMED_NETWORKS)}"
        )
    if path.suffix.lower() == ".weights":
        raise ModelError(
            f"{source} holds only weights. Name its .cfg file as the model, and this one with "
            f"--weights, or weights= in Python"
        )
    return path


# Files that people mistake for a model, known by how they begin, and what to do with each
_HEAD_BYTES = 256
_OTHER_KINDS = (
    (
        rb"PK\x03\x04.*/(data\.pkl|data/|code/|archive_format)|\x80\x02\x8a\x0a",
        "a PyTorch file, which popcnn does not unpickle. Load it into its module, and give that to "
        "popcnn.from_torch or torch.onnx.export",
    ),
    (
        rb'.{8}\{"__metadata__":\{"popcnn\.checkpoint"',
        "a training checkpoint. Name the .popcnn file, which popcnn train writes when it ends",
    ),
    (
        rb"\x89HDF|PK\x03\x04.*metadata\.json",
        "a Keras or HDF5 file. Convert it to TFLite, or to ONNX with tf2onnx",
    ),
    (rb"PK\x03\x04", "a zip archive. Unpack it, and name the model in it"),
    (rb"version https://git-lfs", "a Git LFS pointer. Fetch the file itself with git lfs pull"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page. Download the model by its raw link"),
)
_ONNX_HEAD = rb"\x08[\x03-\x1f]\x12"  # the IR version, then the producer's name
_TFLITE_HEAD = rb".{4}TFL3"


@contextlib.contextmanager
def _explaining_other_kinds(path: Path) -> Iterator[None]:
    """Says what a file is, where its reader would call a sound file of another kind damaged."""
    try:
        yield
    except ModelError:
        head = b""
        with contextlib.suppress(OSError), path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        kinds = [kind for start, kind in _OTHER_KINDS if re.match(start, head, re.DOTALL)]
        if re.match(_ONNX_HEAD, head) and not is_onnx(path):
            kinds = ["an ONNX model by its content. Give it a name that ends in .onnx"]
        if re.match(_TFLITE_HEAD, head, re.DOTALL) and not is_tflite(path):
            kinds = ["a TensorFlow Lite model by its content. Give it a name that ends in .tflite"]
        if kinds:
            raise ModelError(f"{path} is {kinds[0]}") from None
        raise
