"""Tensors that lie in other files. Each is loaded here, so no other library opens a path."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import external_data_helper

from popcnn import limits
from popcnn.errors import ModelError


def load_external_data(tensors: Iterable[onnx.TensorProto], model: Path) -> None:
    sizes: dict[Path, int] = {}
    total = 0
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what = f"{model}: the weights {tensor.name!r} are in {location!r}"
        try:
            source = _find(location, model, what)
            size = sizes.setdefault(source, source.stat().st_size)
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise ModelError(
                    f"{what}, from byte {offset:,} to {offset + length:,}, but it has {size:,} "
                    f"bytes. Copy that file again"
                )
            limits.ONNX_BYTES.require(length, f"{model}: the tensor {tensor.name!r}")
            total += length  # any number of tensors may name the same bytes
            if total > limits.UNPACKED_BYTES.most:
                limit = limits.UNPACKED_BYTES.for_file(sum(sizes.values()))
                limit.require(total, f"{model}: with {tensor.name!r}, its external data")
            with source.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
        except ModelError:
            raise
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"{what}, which cannot be read: {error}") from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _find(location: str, model: Path, what: str) -> Path:
    source = (model.parent / location).resolve()
    # A download cache links both files into another folder, which is the model's too.
    folders = (model.parent.resolve(), model.resolve().parent)
    if not any(source.is_relative_to(folder) for folder in folders):
        raise ModelError(f"{what}, outside the model's folder. Save the model again")
    if not source.is_file():
        fault = "is not a plain file" if source.exists() else "is missing"
        raise ModelError(f"{what}, which {fault}. Copy that file beside the model")
    return source
