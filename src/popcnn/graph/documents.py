"""Reading JSON, TOML and safetensors within the limits, which their parsers do not know."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path
from typing import Any

import safetensors

from popcnn import limits
from popcnn.graph.tensor import Array

# What a document of the wrong form raises on its way through a reader.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
LENGTH_BYTES = 8  # a safetensors file starts with its header's length

# A closing quote is optional, so that no stretch of the text is searched twice.
_STRING_OR_COMMENT = re.compile(
    r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"{0,5}'
    r"|'''[^']*(?:'(?!'')[^']*)*'{0,5}"
    r'|"[^"\\]*(?:\\.[^"\\]*)*"?'
    r"|'[^']*'?"
    r"|#[^\n]*",
    re.DOTALL,
)
_DOTTED_KEY = re.compile(r"\.[\w\-. \t]*")


def require_shallow(text: str) -> None:
    """For JSON or TOML. Parsers recurse on brackets, and take quadratic memory for `a.b.c`."""
    bare = _STRING_OR_COMMENT.sub("", text)
    steps = (1 if bracket[0] in "[{" else -1 for bracket in re.finditer(r"[][{}]", bare))
    dots = (key[0].count(".") for key in _DOTTED_KEY.finditer(bare))
    limits.NESTING.require(max(itertools.chain(itertools.accumulate(steps), dots), default=0))


def parse_json(text: str) -> Any:
    require_shallow(text)
    return json.loads(text)


def require_small_header(start: bytes, file_size: int) -> None:
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length < file_size:  # else it is no safetensors file
        limits.HEADER_BYTES.require(length, "its header")


def read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, Array]]:
    """The metadata and the tensors."""
    with path.open("rb") as raw:
        require_small_header(raw.read(LENGTH_BYTES), path.stat().st_size)
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        # Another program's tensors may be huge, or of types that NumPy lacks.
        keys = file.keys() if any(key.startswith("popcnn") for key in metadata) else []
        return metadata, {key: file.get_tensor(key) for key in keys}
