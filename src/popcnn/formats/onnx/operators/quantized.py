"""Quantised operators, as plain arithmetic on floats: ONNX's, ONNX Runtime's and others'.

Recognition then finds the int8 and binary layers in that arithmetic, just as it does where an
exporter wrote it out.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.file import number_type
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.variables import DependsOnBatch, Value, Variable, retyped
from popcnn.graph.tensor import Array

_RUNTIME = ("com.microsoft",)
_BOTH = ("", *_RUNTIME)
_QONNX = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_PLAIN_ROUNDINGS = {"ROUND": "Round", "HALF_EVEN": "Round", "CEIL": "Ceil", "FLOOR": "Floor"}
# These round a magnitude, after a shift.
_MIRRORED_ROUNDINGS = {
    "UP": ("Ceil", 0.0),
    "DOWN": ("Floor", 0.0),
    "HALF_UP": ("Floor", 0.5),
    "HALF_DOWN": ("Ceil", -0.5),
}
_Values = TypeVar("_Values", Array, Value)
_LAYOUTS = {2: "NC", 3: "NWC", 4: "NCHW"}  # by rank, where a node names none


# ONNX and ONNX Runtime


@operator("QuantizeLinear", domains=_BOTH)
def _quantize(call: Call) -> Value:
    wanted, zero = call.attribute("output_dtype", 0), call.optional(2)
    dtype = zero.dtype if zero is not None else _named_type(wanted) if wanted else _UINT8
    steps = apply("Div", retyped(call.value(0)), _along_axis(call, 1))
    return _saturated(steps, _along_axis(call, 2), dtype)


@operator("DequantizeLinear", domains=_BOTH)
def _dequantize(call: Call) -> Value:
    wanted, scale = call.attribute("output_dtype", 0), call.value(1)
    y = apply("Mul", _centred(call, 0, _along_axis(call, 2)), _along_axis(call, 1))
    return retyped(y, number_type(wanted) if wanted else scale.dtype)


@operator("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call) -> tuple[Value, Value, Value]:
    x = retyped(call.value(0))
    if isinstance(x, Variable) and x.tensor.batch > 1:
        raise DependsOnBatch
    low = apply("Min", apply("ReduceMin", x, keepdims=0), 0)
    high = apply("Max", apply("ReduceMax", x, keepdims=0), 0)
    scale = apply("Div", apply("Sub", high, low), 255)
    scale = apply("Where", apply("Equal", high, low), np.float32(1), scale)
    zero = _saturated(apply("Neg", apply("Div", low, scale)), np.zeros((), np.float32), _UINT8)
    return _saturated(apply("Div", x, scale), retyped(zero), _UINT8), scale, zero


@operator("DynamicQuantizeMatMul", domains=_RUNTIME)
def _quantize_and_multiply(call: Call) -> Value:
    x, scale, zero = Call("DynamicQuantizeLinear", call.inputs[:1], {}, call.opset).results()
    inputs = (x, call.value(1), scale, call.value(2), zero, call.optional(3), call.optional(4))
    return replace(call, op_type="MatMulIntegerToFloat", inputs=inputs).results()[0]


@operator("MatMulIntegerToFloat", domains=_RUNTIME)
def _multiply_to_floats(call: Call) -> Value:
    y = apply("Mul", _matrix_sums(call, (0, 4), (1, 5)), apply("Mul", call.value(2), call.value(3)))
    return y if call.optional(6) is None else apply("Add", y, call.value(6))


@operator("ConvInteger")
def _convolve_integers(call: Call) -> Value:
    return retyped(_convolved(call, (0, 2), (1, 3), None), _INT32)


@operator("QLinearConv", domains=_BOTH)
def _convolve(call: Call) -> Value:
    sums = _convolved(call, (0, 2), (3, 5), call.optional(8))
    factor = _scale(call, 1) * _scale(call, 4) / _scale(call, 6)
    steps = apply("Mul", sums, factor.reshape(-1, *[1] * (sums.ndim - 2)))
    return _channels_back(call, _saturated(steps, _zero(call, 7), call.value(7).dtype))


@operator("MatMulInteger")
def _multiply_integer_matrices(call: Call) -> Value:
    return retyped(_matrix_sums(call, (0, 2), (1, 3)), _INT32)


@operator("QLinearMatMul")
def _multiply_matrices(call: Call) -> Value:
    factor = _by_row(_scale(call, 1)) * _scale(call, 4) / _by_row(_scale(call, 6))
    steps = apply("Mul", _matrix_sums(call, (0, 2), (3, 5)), factor)
    return _saturated(steps, _by_row(_zero(call, 7)), call.value(7).dtype)


@operator("QGemm", domains=_RUNTIME)
def _gemm(call: Call) -> Value:
    """Its bias has the scale of the sums. Its output is float if it has no scale for that."""
    flags = {name: call.attribute(name, 0) for name in ("transA", "transB")}
    zeros = _zero(call, 5)
    zeros = zeros.reshape((zeros.size, 1) if flags["transB"] else (zeros.size,))
    matrices = _centred(call, 0, _zero(call, 2)), _centred(call, 3, zeros)
    bias = [] if call.optional(6) is None else [retyped(call.value(6))]
    sums = apply("Gemm", *matrices, *bias, **flags)
    factor = np.float32(call.attribute("alpha", 1)) * _scale(call, 1) * _scale(call, 4)
    if call.optional(7) is None:
        return apply("Mul", sums, factor)
    steps = apply("Mul", sums, factor / _scale(call, 7))
    return _saturated(steps, _zero(call, 8), _type_of(call, 8, 0))


@operator("QLinearAdd", "QLinearMul", domains=_RUNTIME)
def _combine(call: Call) -> Value:
    y = apply(call.op_type.removeprefix("QLinear"), _dequantized(call, 0), _dequantized(call, 3))
    return _requantized(call, y, 6, 0)


@operator("QLinearLeakyRelu", "QLinearSigmoid", domains=_RUNTIME)
@operator("QLinearAveragePool", "QLinearGlobalAveragePool", domains=_RUNTIME)
def _unary(call: Call) -> Value:
    x = _channels_first(call, _dequantized(call, 0))
    y = apply(call.op_type.removeprefix("QLinear"), x, **call.attributes)
    return _requantized(call, _channels_back(call, y), 3, 0)


@operator("QLinearSoftmax", domains=_RUNTIME)
def _softmax(call: Call) -> Value:
    settings, opset = {"axis": call.attribute("axis", -1)}, call.attribute("opset")
    (shares,) = Call("Softmax", (_dequantized(call, 0),), settings, opset).results()
    return _requantized(call, shares, 3, 0)


@operator("QLinearConcat", domains=_RUNTIME)
def _concatenate(call: Call) -> Value:
    starts = range(2, len(call.inputs), 3)  # each part has its scale and its zero point after it
    parts = (_requantized(call, _dequantized(call, at), 0, at) for at in starts)
    return apply("Concat", *parts, axis=call.attribute("axis"))


@operator("QLinearWhere", domains=_RUNTIME)
def _where(call: Call) -> Value:
    chosen = apply("Where", call.value(0), _dequantized(call, 1), _dequantized(call, 4))
    return _requantized(call, chosen, 7, 1)


def _named_type(code: int) -> np.dtype[Any]:
    """It may have 4 or 2 bits, which NumPy's own types lack."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def _scale(call: Call, index: int) -> Array:
    return call.constant(index).astype(np.float32)


def _zero(call: Call, index: int) -> Value:
    return np.zeros((), np.float32) if call.optional(index) is None else retyped(call.value(index))


def _type_of(call: Call, zero: int, like: int) -> np.dtype[Any]:
    return call.value(like if call.optional(zero) is None else zero).dtype


def _by_row(values: _Values) -> _Values:
    return values.reshape((values.size, 1)) if values.ndim == 1 and values.size > 1 else values


def _along_axis(call: Call, index: int) -> Value:
    """A scale or a zero point, for the whole tensor, for each place on an axis, or for blocks."""
    x, values = call.value(0), call.optional(index)
    values = np.zeros((), np.float32) if values is None else retyped(values)
    if values.size == 1:
        return values.reshape(())
    axis = call.axis(1)
    if block := call.attribute("block_size", 0):
        blocks, length = _scale(call, index), x.shape[axis]
        lines = blocks.size // blocks.shape[axis] if isinstance(x, Variable) else 1
        require_table_size(lines * length)
        return np.asarray(blocks.take(np.arange(length) // block, axis))
    return values.reshape((values.size, *[1] * (x.ndim - 1 - axis)))


def _range_of_type(dtype: np.dtype[Any]) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(u?)int(\d+)", dtype.name)):
        raise ModelError(f"it quantises to {dtype.name}, and popcnn runs integers. Use int8")
    count = 2 ** int(found[2])
    return (0, count - 1) if found[1] else (-count // 2, count // 2 - 1)


def _saturated(steps: Value, zero: Value, dtype: np.dtype[Any]) -> Value:
    shifted = apply("Add", apply("Round", steps), zero)
    return retyped(apply("Clip", shifted, *_range_of_type(dtype)), dtype)


def _centred(call: Call, index: int, zero: Value) -> Value:
    """An integer input less its zero point."""
    x = call.value(index)
    if isinstance(x, Variable):
        low, high = _range_of_type(x.dtype)
        if high - low <= 255:  # this changes no value, but tells recognition that they have 8 bits
            x = apply("Clip", apply("Round", retyped(x)), low, high)
    return apply("Sub", retyped(x), zero)


def _dequantized(call: Call, index: int) -> Value:
    """An input as floats. The next two inputs are its scale and its zero point."""
    centred = _centred(call, index, _zero(call, index + 2))
    return apply("Mul", centred, _scale(call, index + 1))


def _requantized(call: Call, y: Value, scale: int, like: int) -> Value:
    """By the input `scale` and the zero point after it. With none, it has the type of `like`."""
    steps = apply("Div", y, _scale(call, scale))
    return _saturated(steps, _zero(call, scale + 1), _type_of(call, scale + 1, like))


def _matrix_sums(call: Call, left: tuple[int, int], right: tuple[int, int]) -> Value:
    """Each side is the index of an input, and that of its zero point."""
    rows = _centred(call, left[0], _by_row(_zero(call, left[1])))
    return apply("MatMul", rows, _centred(call, right[0], _zero(call, right[1])))


def _convolved(
    call: Call, source: tuple[int, int], weights: tuple[int, int], bias: Value | None
) -> Value:
    x = _channels_first(call, _centred(call, source[0], _zero(call, source[1])))
    zeros = _zero(call, weights[1])
    zeros = zeros.reshape((zeros.size, *[1] * (x.ndim - 1)))
    bias = None if bias is None else retyped(bias)
    return apply("Conv", x, _centred(call, weights[0], zeros), bias, **call.attributes)


def _channels_first(call: Call, x: Value) -> Value:
    is_last = call.attribute("channels_last", 0)
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1))) if is_last else x


def _channels_back(call: Call, y: Value) -> Value:
    return y.transpose((0, *range(2, y.ndim), 1)) if call.attribute("channels_last", 0) else y


# OpenVINO


@operator("FakeQuantize", domains=["org.openvinotoolkit"])
def _fake_quantize(call: Call) -> Value:
    x, low, high, least, most = map(retyped, call.values(5))
    if (steps := call.attribute("levels") - 1) < 1:
        raise ModelError(f"it needs 2 levels or more, not {steps + 1}")
    is_above, width = apply("Greater", x, apply("Max", low, high)), apply("Sub", high, low)
    if isinstance(width, np.ndarray) and not width.any():  # a binary quantizer
        return apply("Where", is_above, most, least)
    whole = apply("Round", apply("Mul", apply("Div", apply("Sub", x, low), width), steps))
    whole = apply("Clip", whole, 0, steps)
    y = apply("Add", apply("Mul", whole, apply("Div", apply("Sub", most, least), steps)), least)
    if isinstance(width, np.ndarray) and (width > 0).all():
        return y
    is_below = apply("LessOrEqual", x, apply("Min", low, high))
    return apply("Where", is_below, least, apply("Where", is_above, most, y))


# QONNX, FINN and Brevitas. The arithmetic is in the order of QONNX's own executor


@operator("BipolarQuant", domains=_QONNX)
def _bipolar(call: Call) -> Value:
    return apply("Mul", _binarized(_input(call, 0)), _input(call, 1))


@operator("Quant", "IntQuant", domains=_QONNX)
def _quantize_to_bits(call: Call) -> Value:
    steps, bits = _in_levels(call), call.constant(3)
    if call.attribute("signed", 1) and (bits == 1).all():
        whole = _binarized(steps)
    else:
        whole = _limited(_rounded(call, steps, "ROUND"), *_range_of_bits(call, bits, narrow=1))
    return apply("Mul", apply("Sub", whole, _input(call, 2)), _input(call, 1))


@operator("Trunc", domains=_QONNX)
def _truncate(call: Call) -> Value:
    """Its second version has a sixth input, a scale for its output, and limits."""
    steps, scale, zero = apply("Round", _in_levels(call)), call.constant(1), _input(call, 2)
    if len(call.inputs) < 6:
        shift = call.constant(3).astype(np.float32) - call.constant(4).astype(np.float32)
        whole = _rounded(call, apply("Div", steps, 2**shift), "FLOOR")
    else:
        dropped = (2 ** np.rint(np.log2(call.constant(4) / scale))).astype(np.float32)
        limits = _range_of_bits(call, call.constant(5), narrow=0)
        whole = _limited(_rounded(call, apply("Div", steps, dropped), "FLOOR"), *limits)
        scale, zero = call.constant(4), apply("Div", zero, dropped)
    return apply("Mul", apply("Sub", whole, zero), retyped(scale))


@operator("MultiThreshold", domains=_QONNX)
def _count_thresholds(call: Call) -> Value:
    x, thresholds = _input(call, 0), call.constant(1).astype(np.float32)
    axis = (call.attribute("data_layout", "") or _LAYOUTS.get(x.ndim, "NC")).find("C")
    axis = axis if axis >= 0 else 1
    if thresholds.ndim != 2 or len(thresholds) not in (1, x.shape[axis]) or not thresholds.size:
        raise ModelError(
            f"its thresholds have the shape {thresholds.shape}, but it needs one row of them, "
            f"or one for each of its {x.shape[axis]} channels. Is its data_layout right?"
        )
    columns = thresholds.T.reshape(-1, len(thresholds), *[1] * (x.ndim - 1 - axis))
    passed = (retyped(apply("GreaterOrEqual", x, levels)) for levels in columns)
    scaled = apply("Mul", apply("Sum", *passed), call.attribute("out_scale", 1.0))
    return apply("Add", scaled, call.attribute("out_bias", 0.0))


@operator("QuantAvgPool2d", domains=_QONNX)
def _truncating_pool(call: Call) -> Value:
    """The window's sum, less as many low bits as do not fit the output's width."""
    size, stride = call.attribute("kernel"), call.attribute("stride")
    if not all(1 <= call.attribute(width) <= 64 for width in ("ibits", "obits")):
        raise ModelError("its ibits and obits must be from 1 to 64")
    largest = (2 ** call.attribute("ibits") - 1) * size * size
    shift = max(int(largest).bit_length() - call.attribute("obits"), 0)
    channels_last = call.choice("data_layout", "NCHW", "NHWC") == "NHWC"
    x = _input(call, 0).transpose((0, 3, 1, 2) if channels_last else (0, 1, 2, 3))
    means = apply("AveragePool", x, kernel_shape=[size] * 2, strides=[stride] * 2)
    sums = apply("Round", apply("Mul", means, size * size))
    y = apply("Floor", apply("Div", sums, 2**shift))
    return y.transpose((0, 2, 3, 1)) if channels_last else y


@operator("XnorPopcountMatMul", domains=_QONNX)
def _count_matches(call: Call) -> Value:
    """Its inputs are 0 and 1."""
    binary = (_binarized(apply("Sub", _input(call, index), 0.5)) for index in (0, 1))
    sums = apply("MatMul", *binary)
    return apply("Mul", apply("Add", sums, call.value(0).shape[-1]), 0.5)


def _input(call: Call, index: int) -> Value:
    return retyped(call.value(index))


def _in_levels(call: Call) -> Value:
    return apply("Add", apply("Div", _input(call, 0), _input(call, 1)), _input(call, 2))


def _binarized(x: Value) -> Value:
    return apply("Where", apply("GreaterOrEqual", x, 0), np.float32(1), np.float32(-1))


def _range_of_bits(call: Call, bits: Array, narrow: int) -> tuple[Array, Array]:
    """`narrow` is the default of the attribute that gives up one end of the range."""
    if (bad := bits[(bits < 1) | (bits % 1 != 0)]).size:
        raise ModelError(f"its bit width is {bad[0]}, but it must be a whole number from 1 up")
    count, given_up = 2 ** bits.astype(np.float64), bool(call.attribute("narrow", narrow))
    if call.attribute("signed", 1):
        low, high = given_up - count / 2, count / 2 - 1
    else:
        low, high = 0 * count, count - 1 - given_up
    return np.asarray(low, np.float32), np.asarray(high, np.float32)


def _limited(whole: Value, low: Array, high: Array) -> Value:
    """The limits are whole, so this can follow the rounding, where recognition always sees it."""
    return apply("Max", apply("Min", whole, high), low)


def _rounded(call: Call, x: Value, default_mode: str) -> Value:
    mode = str(call.attribute("rounding_mode", default_mode)).upper()
    if mode in _PLAIN_ROUNDINGS:
        return apply(_PLAIN_ROUNDINGS[mode], x)
    if mode not in _MIRRORED_ROUNDINGS:
        known = ", ".join(_PLAIN_ROUNDINGS | _MIRRORED_ROUNDINGS)
        raise ModelError(f"its rounding_mode is {mode!r}, and popcnn knows {known}")
    rounding, shift = _MIRRORED_ROUNDINGS[mode]
    size = apply(rounding, apply("Add", apply("Abs", x), shift))
    # The last rounding changes nothing, but shows recognition that these are whole numbers.
    return apply("Round", apply("Mul", apply("Sign", x), size))
