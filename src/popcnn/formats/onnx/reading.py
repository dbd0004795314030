"""From a file to a `ModelProto`, and from its messages to Python values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import external_data_helper, helper, numpy_helper

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.allowance import allowance
from popcnn.formats.onnx.external_data import load_external_data
from popcnn.formats.onnx.variables import require_size
from popcnn.formats.unpacking import DAMAGED_GZIP, read_unpacked
from popcnn.graph.tensor import Array


def read_onnx(path: Path) -> onnx.ModelProto:
    """Reads a file, gzipped or not, with its external data."""
    try:
        content = read_unpacked(path, ModelError, limits.ONNX_BYTES)
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
        if not model.graph.output:
            raise DecodeError("it holds no graph")
    except (DecodeError, *DAMAGED_GZIP) as error:
        raise ModelError(
            f"{path} is truncated, or is not an ONNX model ({error}). Copy or export it again"
        ) from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    load_external_data(_tensors(model, path), path)
    return model


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    require_size(tensor.dims)
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = array_of(tensor.values), array_of(tensor.indices)
        allowance().constants.add(math.prod(tensor.dims) * values.itemsize)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.put(
            np.ravel_multi_index(places.T, dense.shape) if places.ndim > 1 else places, values
        )
        return dense
    if external_data_helper.uses_external_data(tensor):
        raise ModelError(f"the external data of {tensor.name!r} is not loaded. Load it by its path")
    try:
        array = numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"the constant {tensor.name!r} is damaged ({error}). Export the model again"
        ) from None
    allowance().grow(array.nbytes)
    return array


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


def _decoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return array_of(value)
    return [_decoded(item) for item in value] if isinstance(value, list) else value


def _tensors(message: Message, path: Path, depth: int = 0) -> Iterator[onnx.TensorProto]:
    """Those in any field, read or not: the source's runtime gets the whole model."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        if isinstance(message, onnx.GraphProto):
            depth += 1
            limits.NESTING.require(depth, f"{path}: the graph {message.name!r}")
        for field, value in message.ListFields():
            if field.message_type:
                for inner in [value] if isinstance(value, Message) else value:
                    yield from _tensors(inner, path, depth)
