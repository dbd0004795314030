"""The names of the files that hold a model's external data, without loading it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.unpacking import DAMAGED_GZIP, read_unpacked


def external_files(model: Path) -> set[Path]:
    try:
        proto = onnx.ModelProto.FromString(read_unpacked(model, ModelError, limits.ONNX_BYTES))
    except (DecodeError, OSError, *DAMAGED_GZIP):  # loading it reports that
        return set()
    return {model.parent / location for location in _locations(proto)}


def _locations(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        values = (entry.value for entry in message.external_data if entry.key == "location")
        yield from (value for value in values if isinstance(value, str))  # bytes, if not UTF-8
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _locations(inner)
