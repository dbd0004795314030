"""ONNX's integer operators and ONNX Runtime's, as plain arithmetic on floats.

Recognition finds the bytes again, just as it does where an exporter wrote this arithmetic out.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import Call, Value, operator
from popcnn.formats.onnx.reading import number_type
from popcnn.formats.onnx.storage import require_table_size
from popcnn.formats.onnx.variables import Variable
from popcnn.graph.tensor import Array

_RUNTIME = ("com.microsoft",)
_BOTH = ("", *_RUNTIME)
_FLOAT, _UINT8, _INT32 = np.dtype(np.float32), np.dtype(np.uint8), np.dtype(np.int32)


@operator("QuantizeLinear", domains=_BOTH)
def _quantize(call: Call) -> Value:
    wanted, zero = call.attribute("output_dtype", 0), call.optional(2)
    dtype = zero.dtype if zero is not None else number_type(wanted) if wanted else _UINT8
    steps = call.apply("Div", retyped(call.value(0)), _along_axis(call, 1))
    return _saturated(call, steps, _along_axis(call, 2), dtype)


@operator("DequantizeLinear", domains=_BOTH)
def _dequantize(call: Call) -> Value:
    wanted, scale = call.attribute("output_dtype", 0), call.value(1)
    y = call.apply("Mul", _centred(call, 0, _along_axis(call, 2)), _along_axis(call, 1))
    return retyped(y, number_type(wanted) if wanted else scale.dtype)


@operator("ConvInteger")
def _convolve_integers(call: Call) -> Value:
    return retyped(_convolved(call, (0, 2), (1, 3), None), _INT32)


@operator("QLinearConv", domains=_BOTH)
def _convolve(call: Call) -> Value:
    sums = _convolved(call, (0, 2), (3, 5), call.optional(8))
    factor = _scale(call, 1) * _scale(call, 4) / _scale(call, 6)
    steps = call.apply("Mul", sums, factor.reshape(-1, *[1] * (sums.ndim - 2)))
    return _channels_back(call, _saturated(call, steps, _zero(call, 7), call.value(7).dtype))


@operator("MatMulInteger")
def _multiply_integer_matrices(call: Call) -> Value:
    return retyped(_matrix_sums(call, (0, 2), (1, 3)), _INT32)


@operator("QLinearMatMul")
def _multiply_matrices(call: Call) -> Value:
    factor = _by_row(_scale(call, 1)) * _scale(call, 4) / _by_row(_scale(call, 6))
    steps = call.apply("Mul", _matrix_sums(call, (0, 2), (3, 5)), factor)
    return _saturated(call, steps, _by_row(_zero(call, 7)), call.value(7).dtype)


@operator("QGemm", domains=_RUNTIME)
def _gemm(call: Call) -> Value:
    """Its bias counts in the steps of the sums. With no scale for its output, that is float."""
    flags = {name: call.attribute(name, 0) for name in ("transA", "transB")}
    zeros = _zero(call, 5).reshape((-1, 1) if flags["transB"] else -1)
    matrices = _centred(call, 0, _zero(call, 2)), _centred(call, 3, zeros)
    bias = None if call.optional(6) is None else retyped(call.value(6))
    sums = call.apply("Gemm", *matrices, *([] if bias is None else [bias]), **flags)
    factor = np.float32(call.attribute("alpha", 1)) * _scale(call, 1) * _scale(call, 4)
    if call.optional(7) is None:
        return call.apply("Mul", sums, factor)
    steps = call.apply("Mul", sums, factor / _scale(call, 7))
    return _saturated(call, steps, _zero(call, 8), _type_of(call, 8, 0))


@operator("QLinearAdd", "QLinearMul", domains=_RUNTIME)
def _combine(call: Call) -> Value:
    return _requantized(call, call.apply(_plain(call), _real(call, 0), _real(call, 3)), 6, 0)


@operator("QLinearLeakyRelu", "QLinearSigmoid", domains=_RUNTIME)
def _map(call: Call) -> Value:
    return _requantized(call, call.apply(_plain(call), _real(call, 0), **call.attributes), 3, 0)


@operator("QLinearAveragePool", "QLinearGlobalAveragePool", domains=_RUNTIME)
def _pool(call: Call) -> Value:
    means = call.apply(_plain(call), _channels_first(call, _real(call, 0)), **_geometry(call))
    return _requantized(call, _channels_back(call, means), 3, 0)


@operator("QLinearSoftmax", domains=_RUNTIME)
def _softmax(call: Call) -> Value:
    settings, opset = {"axis": call.attribute("axis", -1)}, call.attribute("opset")
    (shares,) = Call("Softmax", (_real(call, 0),), settings, opset).results()
    return _requantized(call, shares, 3, 0)


@operator("QLinearConcat", domains=_RUNTIME)
def _concatenate(call: Call) -> Value:
    parts = (_requantized(call, _real(call, at), 0, at) for at in range(2, len(call.inputs), 3))
    return call.apply("Concat", *parts, axis=call.attribute("axis"))


@operator("QLinearWhere", domains=_RUNTIME)
def _where(call: Call) -> Value:
    chosen = call.apply("Where", call.value(0), _real(call, 1), _real(call, 4))
    return _requantized(call, chosen, 7, 1)


def retyped(x: Value, dtype: np.dtype[Any] = _FLOAT) -> Value:
    """The same values. At run time they are float32 whatever their type, so this costs nothing."""
    return x.astype(dtype) if isinstance(x, np.ndarray) else replace(x, dtype=dtype)


def _plain(call: Call) -> str:
    return call.op_type.removeprefix("QLinear")


def _scale(call: Call, index: int) -> Array:
    return call.constant(index).astype(np.float32)


def _zero(call: Call, index: int) -> Array:
    return call.constant(index, 0).astype(np.float32)


def _type_of(call: Call, zero: int, like: int) -> np.dtype[Any]:
    return call.value(like if call.optional(zero) is None else zero).dtype


def _by_row(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 and len(values) > 1 else values


def _along_axis(call: Call, index: int) -> Value:
    """A scale or a zero point, for the whole tensor, for each place on an axis, or for blocks."""
    x, values = call.value(0), call.optional(index)
    values = np.zeros((), np.float32) if values is None else retyped(values)
    if values.size == 1:
        return values.reshape(())
    axis = call.axis(1)
    if block := call.attribute("block_size", 0):
        blocks, length = _scale(call, index), x.shape[axis]
        require_table_size(
            blocks.size // blocks.shape[axis] * length if isinstance(x, Variable) else length
        )
        return np.asarray(blocks.take(np.arange(length) // block, axis))
    return values.reshape((values.size, *[1] * (x.ndim - 1 - axis)))


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(u?)int(\d+)", dtype.name)):
        raise ModelError(f"it quantises to {dtype.name}, and popcnn runs integers. Use int8")
    count = 2 ** int(found[2])
    return (0, count - 1) if found[1] else (-count // 2, count // 2 - 1)


def _saturated(call: Call, steps: Value, zero: Value, dtype: np.dtype[Any]) -> Value:
    shifted = call.apply("Add", call.apply("Round", steps), zero)
    return retyped(call.apply("Clip", shifted, *_limits(dtype)), dtype)


def _centred(call: Call, index: int, zero: Value) -> Value:
    """An integer input less its zero point."""
    x = call.value(index)
    if isinstance(x, np.ndarray):
        return call.apply("Sub", retyped(x), zero)
    low, high = _limits(x.dtype)
    if high - low <= 255:  # this changes no value, but tells recognition that they are bytes
        x = call.apply("Clip", call.apply("Round", retyped(x)), low, high)
    return call.apply("Sub", retyped(x), zero)


def _real(call: Call, index: int) -> Value:
    """The values of an input that its scale and its zero point follow."""
    centred = _centred(call, index, _zero(call, index + 2))
    return call.apply("Mul", centred, _scale(call, index + 1))


def _requantized(call: Call, y: Value, scale: int, like: int) -> Value:
    steps = call.apply("Div", y, _scale(call, scale))
    return _saturated(call, steps, _zero(call, scale + 1), _type_of(call, scale + 1, like))


def _matrix_sums(call: Call, left: tuple[int, int], right: tuple[int, int]) -> Value:
    """Each side is the index of an input, and that of its zero point."""
    rows = _centred(call, left[0], _by_row(_zero(call, left[1])))
    return call.apply("MatMul", rows, _centred(call, right[0], _zero(call, right[1])))


def _convolved(
    call: Call, source: tuple[int, int], weights: tuple[int, int], bias: Value | None
) -> Value:
    x = _channels_first(call, _centred(call, source[0], _zero(call, source[1])))
    zeros = _zero(call, weights[1]).reshape(-1, *[1] * (x.ndim - 1))
    biases = [] if bias is None else [retyped(bias)]
    return call.apply("Conv", x, _centred(call, weights[0], zeros), *biases, **_geometry(call))


def _geometry(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.attributes.items() if name != "channels_last"}


def _channels_first(call: Call, x: Value) -> Value:
    is_last = call.attribute("channels_last", 0)
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1))) if is_last else x


def _channels_back(call: Call, y: Value) -> Value:
    return y.transpose((0, *range(2, y.ndim), 1)) if call.attribute("channels_last", 0) else y
