"""From a file to a `ModelProto`, and from its messages to Python values."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import external_data_helper, helper, numpy_helper

from popcnn.errors import ModelError
from popcnn.formats.onnx.variables import require_size
from popcnn.graph.tensor import Array

_LARGEST_MESSAGE = 2**31  # protobuf's limit
_GZIP_MAGIC = b"\x1f\x8b"


def read_onnx(path: Path) -> onnx.ModelProto:
    """Reads a file, gzipped or not, with its external data."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(_GZIP_MAGIC)
            content = _read_message(gzip.GzipFile(fileobj=file) if is_packed else file)
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
        if not model.graph.output:
            raise DecodeError("it holds no graph")
    except (DecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ModelError(
            f"{path} is truncated, or is not an ONNX model ({error}). Copy or export it again"
        ) from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    for tensor in _tensors(model):
        if external_data_helper.uses_external_data(tensor):
            _load_external(tensor, path)
    return model


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    require_size(tensor.dims)
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = array_of(tensor.values), array_of(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.put(
            np.ravel_multi_index(places.T, dense.shape) if places.ndim > 1 else places, values
        )
        return dense
    if external_data_helper.uses_external_data(tensor):
        raise ModelError(f"the external data of {tensor.name!r} is not loaded. Load it by its path")
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"the constant {tensor.name!r} is damaged ({error}). Export the model again"
        ) from None


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: _decoded(helper.get_attribute_value(entry)) for entry in node.attribute}


def number_type(code: int) -> np.dtype[Any]:
    """The NumPy type for one of ONNX's, if float32 can stand in for it."""
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code)) if code else np.dtype(object)
    if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
        raise ModelError(
            f"popcnn has no {onnx.TensorProto.DataType.Name(code).lower()} tensors. "
            f"Export the model in float32"
        )
    return dtype


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [entry.g for entry in node.attribute if entry.HasField("g")]


def _read_message(file: Any) -> bytes:
    content = bytearray()
    while piece := file.read(2**24):
        content += piece
        if len(content) >= _LARGEST_MESSAGE:
            raise DecodeError("it holds more than 2 GiB")
    return bytes(content)


def _decoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return array_of(value)
    return [_decoded(item) for item in value] if isinstance(value, list) else value


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    nodes = [*model.graph.node, *(node for body in model.functions for node in body.node)]
    while nodes:
        node = nodes.pop()
        yield from (entry.t for entry in node.attribute if entry.HasField("t"))
        for graph in subgraphs_of(node):
            yield from graph.initializer
            nodes += graph.node


def _load_external(tensor: onnx.TensorProto, path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"{path}: the weights {tensor.name!r} are in {location!r}"
    try:
        # A download cache links both files into another folder, which is the model's too.
        source = (path.parent / location).resolve()
        folders = (path.parent.resolve(), path.resolve().parent)
        if not any(source.is_relative_to(folder) for folder in folders):
            raise ModelError(f"{what}, outside the model's folder. Save the model again")
        if not source.is_file():
            raise ModelError(f"{what}, which is missing. Copy that file beside the model")
        size, offset = source.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size or length >= _LARGEST_MESSAGE:
            raise ModelError(
                f"{what}, from byte {offset:,} to {offset + length:,}, but it has {size:,} bytes. "
                f"Copy that file again"
            )
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except ModelError:
        raise
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"{what}, which cannot be read: {error}") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
