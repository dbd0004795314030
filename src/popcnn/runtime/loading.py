"""`load`: from a file or a name to a model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from popcnn.errors import ModelError, naming
from popcnn.formats import Progress
from popcnn.formats.darknet import read_darknet
from popcnn.formats.foreign import foreign_kind
from popcnn.formats.sbnn import NAMED_NETWORKS, read_sbnn
from popcnn.graph.arguments import integers
from popcnn.graph.file import read_network
from popcnn.graph.network import Network
from popcnn.limits import reporting_memory
from popcnn.runtime.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    input_shape: Sequence[int] | None = None,
    pad_value: int | None = None,
    zero_sign: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Reads `.popcnn` or ONNX; or, with `weights`, a Darknet `.cfg`, an SBNN `.toml` or a name.

    For ONNX or a cfg, `input_shape=(C, H, W)` replaces its own size. `pad_value` is what a cfg's
    `xnor=1` layers pad with: -1 as Darknet's inference does (the default), or 0 as its training
    does. `zero_sign`, +1 or -1, is what ONNX's `Sign` gives for 0, so that one bit holds it.
    `progress(done, total)` is called with counts of bytes while `weights` is read.
    """
    with reporting_memory(f"load {source}"):
        return _load(source, weights, input_shape, pad_value, zero_sign, progress)


def _load(
    source: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None,
    input_shape: Sequence[int] | None,
    pad_value: int | None,
    zero_sign: int | None,
    progress: Progress | None,
) -> Model:
    path, values = _find(source), None if weights is None else Path(weights)
    shape = None if input_shape is None else integers(input_shape, "input_shape")
    if zero_sign is not None and not is_onnx(path):
        raise ModelError(f"{source} has its own rule for the sign of 0. A zero sign is for ONNX")
    if path.suffix.lower() == ".cfg":
        return Model(read_darknet(path, values, shape, pad_value, progress))
    if pad_value is not None:
        raise ModelError(f"{source} has its own padding. A pad value is only for a Darknet .cfg")
    if is_onnx(path) and values is None:
        from popcnn.formats.onnx import read_onnx

        with _naming_foreign(path):
            proto = read_onnx(path)
        return model_from_onnx(proto, name=str(source), input_shape=shape, zero_sign=zero_sign)
    model = Model(_read_fixed(source, path, values, progress))
    if shape is not None and model.input_shapes != (shape,):
        raise ModelError(
            f"{source} takes {' and '.join(map(str, model.input_shapes))}, not {shape}. "
            f"Only a Darknet .cfg or an ONNX model can be loaded at another size"
        )
    return model


def model_from_onnx(
    proto: ModelProto,
    *,
    name: str,
    input_shape: Sequence[int] | None = None,
    zero_sign: int | None = None,
) -> Model:
    """`name` stands for the model in errors."""
    from popcnn.formats.onnx import import_onnx
    from popcnn.formats.onnx.export.metadata import with_metadata
    from popcnn.transforms.recognize import recognize

    network = import_onnx(proto, name, input_shape)
    with naming(name):
        network = with_metadata(network, {x.key: x.value for x in proto.metadata_props})
        return Model(replace(network, graph=recognize(network.graph, zero_sign)))


def is_onnx(path: Path) -> bool:
    return path.name.lower().endswith((".onnx", ".onnx.gz"))


def _find(source: str | os.PathLike[str]) -> Path:
    path = Path(source)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for some names)
        path = NAMED_NETWORKS.get(os.fspath(source).lower(), path)
    if not os.path.isfile(path):  # noqa: PTH113
        is_folder = os.path.isdir(path)  # noqa: PTH112
        fault = f"{source} is a folder" if is_folder else f"there is no file {source}"
        raise ModelError(
            f"{fault}. A model is a .popcnn file, an .onnx file, "
            f"a Darknet .cfg file, an SBNN .toml file, or one of {', '.join(NAMED_NETWORKS)}"
        )
    if path.suffix.lower() == ".weights":
        raise ModelError(
            f"{source} holds only weights. Name its .cfg file as the model, and this one with "
            f"--weights, or weights= in Python"
        )
    return path


def _read_fixed(
    source: str | os.PathLike[str], path: Path, weights: Path | None, progress: Progress | None
) -> Network:
    if path.suffix.lower() == ".toml":
        if weights is None:
            raise ModelError(
                f"{source} is an architecture without weights. Name its weight file with "
                f"--weights, or weights= in Python"
            )
        return read_sbnn(path, weights, progress)
    if weights is not None:
        raise ModelError(
            f"{source} takes no weight file: only an architecture, whose name ends in .cfg or "
            f".toml, does. A .popcnn or .onnx file holds its own weights"
        )
    with _naming_foreign(path):
        return read_network(path)


@contextlib.contextmanager
def _naming_foreign(path: Path) -> Iterator[None]:
    """A sound file of another kind is not to be called damaged."""
    try:
        yield
    except ModelError:
        if kind := foreign_kind(path, is_onnx(path)):
            raise ModelError(f"{path} is {kind}") from None
        raise
