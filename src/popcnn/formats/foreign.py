"""Files that people take for a model, known by how they begin, and what to do with each."""

from __future__ import annotations

import re
from pathlib import Path

_HEAD_BYTES = 256
_FROM_KERAS = "Convert it to ONNX first, such as with tf2onnx"
_KINDS = (
    (
        rb"PK\x03\x04.*/(data\.pkl|data/|code/|archive_format)|\x80\x02\x8a\x0a",
        "a PyTorch file, which popcnn does not unpickle. Load it into its module, and give that to "
        "popcnn.from_torch or torch.onnx.export",
    ),
    (
        rb'.{8}\{"__metadata__":\{"popcnn\.checkpoint"',
        "a training checkpoint. Name the .popcnn file, which popcnn train writes when it ends",
    ),
    (rb"\x89HDF|PK\x03\x04.*metadata\.json", f"a Keras or HDF5 file. {_FROM_KERAS}"),
    (rb".{4}TFL3", f"a TensorFlow Lite model. {_FROM_KERAS}"),
    (rb"PK\x03\x04", "a zip archive. Unpack it, and name the model in it"),
    (rb"version https://git-lfs", "a Git LFS pointer. Fetch the file itself with git lfs pull"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page. Download the model by its raw link"),
)
_ONNX = rb"\x08[\x03-\x1f]\x12"  # the IR version, then the producer's name


def foreign_kind(path: Path, named_as_onnx: bool) -> str | None:
    """What a file that does not load is instead, with the remedy."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    if not named_as_onnx and re.match(_ONNX, head):
        return "an ONNX model by its content. Give it a name that ends in .onnx"
    return next((kind for start, kind in _KINDS if re.match(start, head, re.DOTALL)), None)
