"""Reads back the int64 arithmetic that `export` writes for fixed-point layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from popcnn.errors import ModelError
from popcnn.formats.onnx.file import number_type
from popcnn.formats.onnx.operators import Call, operator
from popcnn.formats.onnx.operators.windows import require_room, sweeps_of, window_of
from popcnn.formats.onnx.patterns import (
    DOMAIN,
    FLOAT,
    INT64,
    Constant,
    Matcher,
    Pattern,
    replacement,
)
from popcnn.formats.onnx.variables import MixesImages, Tensor, Value, Variable
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.tensor import LARGEST_INTEGER, UINT8, Array
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window

_REMEDY = "If the file was edited after `popcnn export`, export the model again"
# These also have translations that keep integers as integers.
_ON_INTEGERS = ("Add", "Cast", "ConvInteger", "MatMulInteger", "MaxPool")
_GIVE_INTEGERS = ("ConvInteger", "MatMulInteger", "QuantizeLinear")

_WIDENED = Pattern("Cast", "x", to=INT64)
_TO_INT32 = Pattern("Cast", "x", to=TensorProto.INT32)
_TO_UINT8 = Pattern("Cast", "x", to=TensorProto.UINT8)
_QUANTIZED = Pattern(
    "QuantizeLinear",
    Pattern("Mul", "x", Constant("factor", FLOAT, rank=0)),
    Constant("scale", FLOAT, rank=0),
    Constant("zero", TensorProto.UINT8, rank=0),
)
_SCALAR, _TABLE = Constant("values", INT64, rank=0), Constant("values", INT64)
# A rescaling's steps, from last to first. Any of them may be absent.
_STEPS = {
    "high": Pattern("Where", Pattern("Greater", "x", _SCALAR), _SCALAR, "x"),
    "low": Pattern("Where", Pattern("Less", "x", _SCALAR), _SCALAR, "x"),
    "divisor": Pattern("Div", Pattern("Sub", "x", Pattern("Mod", "x", _SCALAR)), _SCALAR),
    "biases": Pattern("Add", "x", _TABLE),
    "factors": Pattern("Mul", "x", _TABLE),
}
_SCALARS = {"high", "low", "divisor"}
# The sums of a pool's windows: down the rows, and then across the columns.
_TAPS_DOWN = Pattern("Gather", _WIDENED, Constant("rows", INT64, rank=2), axis=2)
_ROW_SUMS = Pattern("ReduceSum", _TAPS_DOWN, Constant("down", INT64), keepdims=0)
_TAPS_ACROSS = Pattern("Gather", _ROW_SUMS, Constant("columns", INT64, rank=2), axis=3)
_SUMS = Pattern("ReduceSum", _TAPS_ACROSS, Constant("across", INT64), keepdims=0)


def fixed_point_layers(graph: onnx.GraphProto, matcher: Matcher) -> dict[str, onnx.NodeProto]:
    """A node for each layer that may work on integers; none if the graph has no such arithmetic."""
    groups = {name: node for name in matcher.producers for node in _int64_group(matcher, name)}
    if not any(_rescales_quantised_values(matcher, node) for node in groups.values()):
        return {}
    # A cast to int64 is exact where no arithmetic follows it.
    read = {name for node in graph.node for name in node.input}
    names = (x for x in matcher.producers if x in read or not matcher.match(x, _WIDENED))
    singles = {name: node for name in names for node in _single(matcher, name)}
    return singles | groups


def _rescales_quantised_values(matcher: Matcher, node: onnx.NodeProto) -> bool:
    source = matcher.producers.get(node.input[0])
    has_steps = node.op_type == "IntegerMean" or any(x.name in _SCALARS for x in node.attribute)
    return has_steps and source is not None and source.op_type in _GIVE_INTEGERS


def _single(matcher: Matcher, name: str) -> Iterator[onnx.NodeProto]:
    node = matcher.producers[name]
    if node.op_type in _ON_INTEGERS:
        twin = replacement(node.op_type, list(node.input), name)
        twin.attribute.extend(node.attribute)
        yield twin
    elif (found := matcher.match(name, _QUANTIZED)) and found["scale"] == 1 and found["factor"] > 0:
        factor, zero = float(found["factor"]), int(found["zero"])
        yield replacement("Quantize", [found["x"]], name, factor=factor, zero=zero)


def _int64_group(matcher: Matcher, name: str) -> Iterator[onnx.NodeProto]:
    """The rescaling or the mean that lies between a cast to int64 and this cast back."""
    as_uint8 = matcher.match(name, _TO_UINT8)
    if not (narrowed := as_uint8 or matcher.match(name, _TO_INT32)):
        return
    x, steps = narrowed["x"], {}
    for step, pattern in _STEPS.items():
        if found := matcher.match(x, pattern):
            x, steps[step] = found["x"], found["values"]
    if widened := matcher.match(x, _WIDENED):
        yield replacement("Rescale", [widened["x"]], name, gives_uint8=bool(as_uint8), **steps)
    elif (sums := matcher.match(x, _SUMS)) and _is_mean(sums, steps):
        windows = {"rows": sums["rows"], "columns": sums["columns"]}
        yield replacement("IntegerMean", [sums["x"]], name, gives_uint8=bool(as_uint8), **windows)


def _is_mean(sums: dict[str, Any], steps: dict[str, Array]) -> bool:
    taps = sums["rows"].shape[1] * sums["columns"].shape[1]
    found = {step: values.tolist() for step, values in steps.items()}
    divides = {"divisor": 1} | found == {"divisor": taps, "biases": taps // 2}
    return divides and (sums["down"].tolist(), sums["across"].tolist()) == ([3], [4])


def require_exact(graph: Graph) -> None:
    """Refuses a graph in which float32 would round integers that the file does not."""
    for node in graph.nodes:
        is_wide = graph.types[node.operands[0]].bound > EXACT_IN_FLOAT32
        if is_wide and isinstance(node.operation, ops.AsFloat):
            raise ModelError(
                f"the integers of {node.operands[0]!r} can pass 2**24, and go to an operator that "
                f"popcnn runs in float32, which would round them. {_REMEDY}"
            )


# The translations of those nodes keep them in integers, with no float between them. Every other
# translation expects float32, so each result here is an `AsFloat` of its integers. The next layer
# reads that operation's input, and an `AsFloat` that nothing reads never enters the graph.


@operator("Quantize", domains=[DOMAIN])
def _quantize(call: Call) -> Value:
    x = call.variable().in_order()
    quantize = ops.Quantize(call.attribute("factor"), call.attribute("zero"))
    return _result(call, x.tensor.then(quantize), x.shape, np.uint8)


@operator("Rescale", domains=[DOMAIN])
def _rescale(call: Call) -> Value:
    x, gives_uint8 = call.variable(), bool(call.attribute("gives_uint8"))
    source, divisor = _as_integers(x), int(call.attribute("divisor", 1))
    factors, biases = (_per_channel(call, *table) for table in (("factors", 1), ("biases", 0)))
    shift = divisor.bit_length() - 1
    if divisor < 1 or divisor != 1 << shift or (factors != factors.astype(np.int32)).any():
        raise ModelError(f"it needs 32-bit factors, and a power of two as its divisor. {_REMEDY}")
    least, most = (0, 255) if gives_uint8 else (-LARGEST_INTEGER, LARGEST_INTEGER)
    low, high = int(call.attribute("low", least)), int(call.attribute("high", most))
    rescale = ops.Rescale(factors.astype(np.int32), biases, shift, low, high, gives_uint8)
    result = source.then(rescale)
    # Where the file does not saturate, its cast would wrap around.
    lowest, highest = (total >> shift for total in rescale.reach(source.type))
    if (lowest < low and "low" not in call.attributes) or (
        highest > high and "high" not in call.attributes
    ):
        raise ModelError(f"its result can overflow the type that it is cast to. {_REMEDY}")
    return _result(call, result, x.shape, np.uint8 if gives_uint8 else np.int32)


@operator("IntegerMean", domains=[DOMAIN])
def _mean(call: Call) -> Value:
    x, gives_uint8 = call.variable(), call.attribute("gives_uint8")
    source = _as_integers(x)
    if x.ndim != 4 or (gives_uint8 and source.type.format != UINT8):
        raise ModelError(f"it needs a map, of the type that it gives. {_REMEDY}")
    rows, columns = call.attribute("rows"), call.attribute("columns")
    strides = _stride(rows, x.shape[2]), _stride(columns, x.shape[3])
    means = source.then(ops.IntegerMean(Window((rows.shape[1], columns.shape[1]), strides)))
    return _result(call, means, (x.shape[0], *means.shape), np.uint8 if gives_uint8 else np.int32)


@operator("ConvInteger", domains=[DOMAIN])
def _convolve(call: Call) -> Value:
    x, filters = call.value(0), _int8_weights(call)
    if not isinstance(x, Variable) or filters is None or not x.ndim == filters.ndim == 4:
        return _plain(call)
    sweeps = sweeps_of(call, filters.shape[2:])
    require_room(sweeps)
    weights = Weights.of(np.moveaxis(filters, 1, -1))
    zero, groups = call.constant(2, 0).item(), call.attribute("group", 1)
    sums = _as_integers(x).then(ops.Conv(weights, window_of(*sweeps), groups, zero=zero))
    return _result(call, sums, (x.shape[0], *sums.shape), np.int32)


@operator("MatMulInteger", domains=[DOMAIN])
def _multiply(call: Call) -> Value:
    x, matrix = call.value(0), _int8_weights(call)
    if not isinstance(x, Variable) or matrix is None or not x.ndim == matrix.ndim == 2:
        return _plain(call)
    if x.size == x.shape[0] * x.tensor.type.size:  # a flattened map needs no stage to flatten it
        x = x.reshape((x.shape[0], *x.tensor.shape))
    source = _as_integers(x)
    filters = matrix.T.reshape(matrix.shape[1], source.type.channels, *source.type.extent)
    weights = Weights.of(np.moveaxis(filters, 1, -1))
    sums = source.then(ops.Conv(weights, None, zero=call.constant(2, 0).item()))
    return _result(call, sums, (x.shape[0], *sums.shape), np.int32)


@operator("MaxPool", domains=[DOMAIN])
def _max_pool(call: Call) -> Value:
    y = _plain(call)
    if not isinstance(y, Variable) or not isinstance(pool := y.tensor.operation, ops.MaxPool):
        return y
    source = _before_cast(y.tensor.operands[0])
    return _result(call, source.then(pool), y.shape, y.dtype) if source else y


@operator("Add", domains=[DOMAIN])
def _add(call: Call) -> Value:
    x, y = call.value(0), call.value(1)
    first, second = _integers_of(x), _integers_of(y)
    if first and second and x.shape == y.shape and x.dtype.name in ("int32", "float32"):
        is_exact = x.dtype.kind == "i" or first.type.bound + second.type.bound <= EXACT_IN_FLOAT32
        if is_exact and first.type.format.is_int32 and second.type.format.is_int32:
            return _result(call, first.then(ops.Add(first.type.channels), second), x.shape, x.dtype)
    return _plain(call)


@operator("Cast", domains=[DOMAIN])
def _cast(call: Call) -> Value:
    x, dtype = call.value(0), number_type(call.attribute("to"))
    if not isinstance(x, Variable) or not (source := _integers_of(x)):
        return _plain(call)
    if dtype == np.int64:
        raise ModelError(f"popcnn has no exact form of the int64 steps that follow it. {_REMEDY}")
    if dtype == np.float32 and source.type.bound > EXACT_IN_FLOAT32:  # here the file rounds too
        ones = np.ones(source.type.channels, np.float32)
        return Variable.of(source.then(ops.Affine(ones, np.zeros_like(ones))), x.shape)
    return replace(x, dtype=dtype) if dtype == np.int32 else _plain(call)


def _plain(call: Call) -> Value:
    """The translation of ONNX's own operator, in float32."""
    attributes = {name: value for name, value in call.attributes.items() if name != "layer"}
    return replace(call, domain="", attributes=attributes).results()[0]


def _result(call: Call, integers: Tensor, shape: tuple[int, ...], dtype: Any) -> Variable:
    integers.name = call.attribute("layer")
    return Variable.of(integers.then(ops.AsFloat()), shape, np.dtype(dtype))


def _before_cast(floats: Tensor) -> Tensor | None:
    return floats.operands[0] if isinstance(floats.operation, ops.AsFloat) else None


def _integers_of(x: Value) -> Tensor | None:
    """The integer tensor that holds a value in its own order, if there is one."""
    if not isinstance(x, Variable) or not _before_cast(x.tensor) or not x.has_images_apart:
        return None
    return _before_cast(x.stored_as(x.image_shape))


def _as_integers(x: Variable) -> Tensor:
    if x.ndim < 2 or x.shape[0] != x.tensor.batch:
        raise MixesImages
    floats, is_uint8 = x.stored_as(x.image_shape), x.dtype == np.uint8
    source = _before_cast(floats)
    if source and (source.type.format == UINT8 or not is_uint8):
        return source
    if not is_uint8:
        raise ModelError(f"its input comes from an operator that popcnn runs in float32. {_REMEDY}")
    return floats.then(ops.Quantize(1.0, 0))


def _per_channel(call: Call, name: str, default: int) -> Array:
    values, x = np.asarray(call.attribute(name, default), np.int64), call.value(0)
    shape = (1,) * (x.ndim - values.ndim) + values.shape
    if len(shape) != x.ndim or shape[1] != values.size:
        raise ModelError(f"it needs {name} that change only from channel to channel. {_REMEDY}")
    return values.ravel()


def _stride(positions: Array, length: int) -> int:
    """Of the windows along an axis, from the positions that each one takes."""
    count, size = positions.shape
    stride = int(positions[1, 0]) if count > 1 else max(size, length - size + 1)
    if stride < 1 or not np.array_equal(
        positions, np.arange(0, length - size + 1, stride)[:, None] + np.arange(size)
    ):
        raise ModelError(f"its windows are not those of a pool over {length} values. {_REMEDY}")
    return stride


def _int8_weights(call: Call) -> Array | None:
    """A convolution's weights less their zero point, if int8 holds them."""
    weights, *zeros = (call.optional(index) for index in (1, 2, 3))
    if call.value(0).dtype != np.uint8 or not isinstance(weights, np.ndarray):
        return None
    if any(isinstance(zero, Variable) or np.size(zero) != 1 for zero in zeros if zero is not None):
        return None
    centred = weights.astype(np.int16) - call.constant(3, 0).item()
    signed = centred.astype(np.int8)
    return signed if np.array_equal(signed, centred) else None
