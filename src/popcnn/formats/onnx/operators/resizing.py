"""`Resize` and `Upsample`: a table of taps for each axis, or a plain repetition of pixels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import activation, clipped, multiply, truncated
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.operators import Call, axes_of, operator
from popcnn.formats.onnx.variables import Along, Value, Variable, resampled
from popcnn.graph.operations import Upsample
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class _Stretch:
    """How one axis is resized."""

    axis: int
    length: int
    new_length: int
    scale: float
    crop: tuple[float, float]


@operator("Resize", "Upsample")
def _resize(call: Call) -> Value:
    x = call.variable()
    for stretch in _stretches(call):
        if (stretch.new_length, stretch.scale, stretch.crop) == (stretch.length, 1, (0, 1)):
            continue
        require_table_size(stretch.new_length)
        places = _places(call, stretch)
        positions, weights = _taps(call, stretch, places)
        if call.attribute("coordinate_transformation_mode", "") == "tf_crop_and_resize":
            is_outside = (places < 0) | (places > stretch.length - 1)
            positions[is_outside] = OUTSIDE
        if weights is None and (repeated := _repeated(x, stretch, positions)):
            x = repeated
        else:
            fill = call.attribute("extrapolation_value", 0.0)
            x = resampled(x, stretch.axis, positions, weights, fill)
    return x if x.dtype.kind == "f" else _as_integers(call, x)


def _as_integers(call: Call, x: Variable) -> Variable:
    """As in ONNX Runtime, plain linear results are truncated, and filtered ones are rounded."""
    mode = call.attribute("mode", "nearest")
    if mode == "nearest" and not call.attribute("extrapolation_value", 0.0):
        return x
    if mode == "cubic" or call.attribute("antialias", 0):
        x = activation("round", x)
    elif x.dtype.itemsize <= 2:  # rounded weights may leave a flat area just below its integer
        x = multiply(x, 1 + 2**-21)
    limits = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return truncated(clipped(x, *limits))


def _is_early_form(call: Call) -> bool:
    return call.op_type == "Upsample" or call.opset < 11


def _stretches(call: Call) -> list[_Stretch]:
    x, is_early = call.variable(), _is_early_form(call)
    axes = axes_of(call.attribute("axes", range(x.ndim)), x.ndim)
    lengths = [x.shape[axis] for axis in axes]
    crops = [(0.0, 1.0)] * len(axes)
    if call.attribute("coordinate_transformation_mode", "") == "tf_crop_and_resize":
        corners = call.setting(1, "roi")
        crops = list(zip(corners[: len(axes)], corners[len(axes) :], strict=True))
    if sizes := call.setting(3, "sizes", []):
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
            sizes = [math.floor(scales[0] * length + 0.5) for length in lengths]
    else:
        scales = call.setting(1 if is_early else 2, "scales")
        # In float32, as runtimes do it: ten times a float32 0.7 is 7, not a little less.
        sizes = [int(np.float32(n) * np.float32(s)) for n, s in zip(lengths, scales, strict=True)]
    if min(sizes) < 1:
        raise ModelError(f"it resizes axes of lengths {lengths} to {sizes}")
    return [_Stretch(*row) for row in zip(axes, lengths, sizes, scales, crops, strict=True)]


def _places(call: Call, stretch: _Stretch) -> Array:
    """Where each result lies on the input's axis."""
    length, count, scale = stretch.length, stretch.new_length, stretch.scale
    steps = np.arange(count, dtype=np.float64)
    centred = (steps + 0.5) / scale - 0.5
    mode = call.choice("coordinate_transformation_mode", *_COORDINATES)
    match "asymmetric" if _is_early_form(call) else mode:
        case "asymmetric":
            return steps / scale
        case "half_pixel_symmetric":
            return centred + length / 2 * (1 - count / (scale * length))
        case "pytorch_half_pixel" if count == 1:
            return steps
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "align_corners":
            return steps * (length - 1) / max(count - 1, 1)
        case "tf_crop_and_resize":
            start, end = stretch.crop
            shares = steps / (count - 1) if count > 1 else steps + 0.5
            return (start + shares * (end - start)) * (length - 1)
    return centred


def _taps(call: Call, stretch: _Stretch, places: Array) -> tuple[Array, Array | None]:
    mode, last = call.choice("mode", "nearest", "linear", "bilinear", "cubic"), stretch.length - 1
    if mode == "nearest":
        return _nearest(call, stretch, places).clip(0, last).astype(np.int64), None
    squeeze = min(stretch.scale, 1) if call.attribute("antialias", 0) else 1
    reach = math.ceil((2 if mode == "cubic" else 1) / squeeze)
    require_table_size(len(places) * 2 * reach)
    positions = np.floor(places)[:, None] + np.arange(1 - reach, 1 + reach)
    distances = np.abs(positions - places[:, None]) * squeeze
    if mode == "cubic":
        weights = _cubic(distances, call.attribute("cubic_coeff_a", -0.75))
    else:
        weights = np.maximum(1 - distances, 0)
    if call.attribute("exclude_outside", 0):
        weights *= (positions >= 0) & (positions <= last)
    totals = weights.sum(1, keepdims=True)
    return positions.clip(0, last).astype(np.int64), weights / np.where(totals, totals, 1)


def _nearest(call: Call, stretch: _Stretch, places: Array) -> Array:
    # A place that is whole or a half but for rounding counts as such.
    places = places.astype(np.float32).astype(np.float64)
    rule = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if _is_early_form(call):
        rule = "ceil" if stretch.scale < 1 else "floor"
    if rule.startswith("round"):
        return np.ceil(places - 0.5) if rule.endswith("floor") else np.floor(places + 0.5)
    return np.floor(places) if rule == "floor" else np.ceil(places)


def _cubic(distances: Array, a: float) -> Array:
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = a * (((distances - 5) * distances + 8) * distances - 4)
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def _repeated(x: Variable, stretch: _Stretch, positions: Array) -> Variable | None:
    """The same as an `Upsample`, if the table repeats the rows or columns of a map evenly."""
    factor = stretch.new_length // stretch.length
    if factor < 2 or not np.array_equal(positions, np.arange(stretch.length).repeat(factor)):
        return None
    along = Along.any_axis(x, stretch.axis)
    if len(along.tensor.shape) != 3 or along.stored_axis == 0:
        return None
    factors = (factor, 1) if along.stored_axis == 1 else (1, factor)
    return along.result(along.tensor.then(Upsample(factors)))
