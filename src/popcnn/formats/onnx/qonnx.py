"""The operators of QONNX, FINN and Brevitas, as plain arithmetic in the order of QONNX's own."""

from __future__ import annotations

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import Call, Value, operator
from popcnn.formats.onnx.quantized import retyped
from popcnn.graph.tensor import Array

_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
_PLAIN_ROUNDINGS = {"ROUND": "Round", "HALF_EVEN": "Round", "CEIL": "Ceil", "FLOOR": "Floor"}
# These round a magnitude, after a shift.
_MIRRORED_ROUNDINGS = {
    "UP": ("Ceil", 0.0),
    "DOWN": ("Floor", 0.0),
    "HALF_UP": ("Floor", 0.5),
    "HALF_DOWN": ("Ceil", -0.5),
}
_LAYOUTS = {2: "NC", 3: "NWC", 4: "NCHW"}  # by rank, where a node names none


@operator("BipolarQuant", domains=_DOMAINS)
def _bipolar(call: Call) -> Value:
    return call.apply("Mul", _signs(call, _input(call, 0)), _input(call, 1))


@operator("Quant", "IntQuant", domains=_DOMAINS)
def _quantize(call: Call) -> Value:
    steps, bits = _steps(call), call.constant(3)
    if call.attribute("signed", 1) and (bits == 1).all():
        whole = _signs(call, steps)
    else:
        whole = _saturated(call, steps, _limits(call, bits, narrow=1), "ROUND")
    return call.apply("Mul", call.apply("Sub", whole, _input(call, 2)), _input(call, 1))


@operator("Trunc", domains=_DOMAINS)
def _truncate(call: Call) -> Value:
    """Its second version has a sixth input, a scale for its output, and limits."""
    steps, scale, zero = call.apply("Round", _steps(call)), call.constant(1), _input(call, 2)
    if len(call.inputs) < 6:
        shift = call.constant(3).astype(np.float32) - call.constant(4).astype(np.float32)
        whole = _rounded(call, call.apply("Div", steps, 2**shift), "FLOOR")
    else:
        dropped = (2 ** np.rint(np.log2(call.constant(4) / scale))).astype(np.float32)
        limits = _limits(call, call.constant(5), narrow=0)
        whole = _saturated(call, call.apply("Div", steps, dropped), limits, "FLOOR")
        scale, zero = call.constant(4), call.apply("Div", zero, dropped)
    return call.apply("Mul", call.apply("Sub", whole, zero), retyped(scale))


@operator("MultiThreshold", domains=_DOMAINS)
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
    passed = (retyped(call.apply("GreaterOrEqual", x, levels)) for levels in columns)
    scaled = call.apply("Mul", call.apply("Sum", *passed), call.attribute("out_scale", 1.0))
    return call.apply("Add", scaled, call.attribute("out_bias", 0.0))


@operator("QuantAvgPool2d", domains=_DOMAINS)
def _pool(call: Call) -> Value:
    """The window's sum, less as many low bits as do not fit the output's width."""
    size, stride = call.attribute("kernel"), call.attribute("stride")
    if not all(1 <= call.attribute(width) <= 64 for width in ("ibits", "obits")):
        raise ModelError("its ibits and obits must be from 1 to 64")
    largest = (2 ** call.attribute("ibits") - 1) * size * size
    shift = max(int(largest).bit_length() - call.attribute("obits"), 0)
    channels_last = call.choice("data_layout", "NCHW", "NHWC") == "NHWC"
    x = _input(call, 0).transpose((0, 3, 1, 2) if channels_last else (0, 1, 2, 3))
    means = call.apply("AveragePool", x, kernel_shape=[size] * 2, strides=[stride] * 2)
    sums = call.apply("Round", call.apply("Mul", means, size * size))
    y = call.apply("Floor", call.apply("Div", sums, 2**shift))
    return y.transpose((0, 2, 3, 1)) if channels_last else y


@operator("XnorPopcountMatMul", domains=_DOMAINS)
def _count_matches(call: Call) -> Value:
    """Its inputs are 0 and 1."""
    signs = (_signs(call, call.apply("Sub", _input(call, index), 0.5)) for index in (0, 1))
    sums = call.apply("MatMul", *signs)
    return call.apply("Mul", call.apply("Add", sums, call.value(0).shape[-1]), 0.5)


def _input(call: Call, index: int) -> Value:
    return retyped(call.value(index))


def _steps(call: Call) -> Value:
    return call.apply("Add", call.apply("Div", _input(call, 0), _input(call, 1)), _input(call, 2))


def _signs(call: Call, x: Value) -> Value:
    return call.apply("Where", call.apply("GreaterOrEqual", x, 0), np.float32(1), np.float32(-1))


def _limits(call: Call, bits: Array, narrow: int) -> tuple[Array, Array]:
    """`narrow` is the default of the attribute that gives up one end of the range."""
    if (bad := bits[(bits < 1) | (bits % 1 != 0)]).size:
        raise ModelError(f"its bit width is {bad[0]}, but it must be a whole number from 1 up")
    count, given_up = 2 ** bits.astype(np.float64), bool(call.attribute("narrow", narrow))
    if call.attribute("signed", 1):
        low, high = given_up - count / 2, count / 2 - 1
    else:
        low, high = 0 * count, count - 1 - given_up
    return np.asarray(low, np.float32), np.asarray(high, np.float32)


def _saturated(call: Call, x: Value, limits: tuple[Array, Array], default_mode: str) -> Value:
    """Limits are whole, so they may follow the rounding, where recognition is sure to see them."""
    whole = _rounded(call, x, default_mode)
    return call.apply("Max", call.apply("Min", whole, limits[1]), limits[0])


def _rounded(call: Call, x: Value, default_mode: str) -> Value:
    mode = str(call.attribute("rounding_mode", default_mode)).upper()
    if mode in _PLAIN_ROUNDINGS:
        return call.apply(_PLAIN_ROUNDINGS[mode], x)
    if mode not in _MIRRORED_ROUNDINGS:
        known = ", ".join(_PLAIN_ROUNDINGS | _MIRRORED_ROUNDINGS)
        raise ModelError(f"its rounding_mode is {mode!r}, and popcnn knows {known}")
    rounding, shift = _MIRRORED_ROUNDINGS[mode]
    size = call.apply(rounding, call.apply("Add", call.apply("Abs", x), shift))
    # The last rounding changes nothing, but shows recognition that these are whole numbers.
    return call.apply("Round", call.apply("Mul", call.apply("Sign", x), size))
