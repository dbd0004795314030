"""From what people pass to a builder's methods to what operations hold."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import ModelError
from popcnn.graph.tensor import Array, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Pair, Window

Size = int | Sequence[int]


def integers(value: Size, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, np.atleast_1d(np.array(value, object))))
    except TypeError:
        raise ModelError(f"{what} must be whole numbers, not {value!r}") from None


def integer(value: int, what: str) -> int:
    values = integers(value, what)
    if len(values) != 1:
        raise ModelError(f"{what} is one number, not {value!r}")
    return values[0]


def pair(value: Size, what: str) -> Pair:
    values = integers(value, what)
    if len(values) not in (1, 2):
        raise ModelError(f"{what} is one number or (vertical, horizontal), not {value!r}")
    return values[0], values[-1]


def window(size: Size, stride: Size, padding: Size, dilation: Size = 1) -> Window:
    pads = integers(padding, "padding")
    if len(pads) not in (1, 2, 4):
        raise ModelError(f"padding is one, two or four numbers, not {padding!r}")
    before, after = (pads[:2], pads[2:]) if len(pads) == 4 else (pads, pads)
    sides = pair(before, "padding"), pair(after, "padding")
    return Window(pair(size, "size"), pair(stride, "stride"), *sides, pair(dilation, "dilation"))


def numbers(values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"its parameters are not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ModelError(f"its parameters must be real numbers, not {array.dtype}")
    return array


def floats(values: ArrayLike) -> Array:
    with np.errstate(over="ignore"):
        return numbers(values).astype(np.float32)


def real(value: float, what: str) -> float:
    array = numbers(value)
    if array.size != 1:
        raise ModelError(f"{what} is one number, not {value!r}")
    return float(array.item())


def per_channel(values: ArrayLike, channels: int) -> Array:
    array = floats(values).reshape(-1)
    return array.repeat(channels) if array.size == 1 else array


def filters(weights: ArrayLike) -> Array:
    """From (out, in, height, width) to (out, height, width, in)."""
    return _with_axes(weights, "out", "in", "height", "width").transpose(0, 2, 3, 1)


def dense_filters(weights: ArrayLike, source: TensorType) -> Array:
    """From (out, in), with a map flattened in C, H, W order, to (out, height, width, in)."""
    matrix = _with_axes(weights, "out", "in")
    if matrix.shape[1] != source.size:
        raise ModelError(
            f"its weights take {matrix.shape[1]} values, but its input "
            f"of shape {source.shape} has {source.size}"
        )
    return filters(matrix.reshape(len(matrix), source.channels, *source.extent))


def signs(weights: Array) -> Weights:
    if weights.dtype.kind == "f" and np.isnan(weights).any():
        raise ModelError("its weights hold NaN, which has no sign. Did training diverge?")
    return Weights.of(weights if weights.dtype == np.bool_ else weights >= 0)


def whole(weights: Array) -> Weights:
    """In the narrowest format that holds them."""
    with np.errstate(invalid="ignore"):
        values = weights.astype(np.int8)
    if (bad := weights[values != weights]).size:
        raise ModelError(
            f"its weights must be whole numbers from -128 to 127, but one is {bad[0]}. "
            f"Divide them by their step, and round them"
        )
    return Weights.narrowest(values) if values.size else Weights.of(values)


def _with_axes(weights: ArrayLike, *axes: str) -> Array:
    array = numbers(weights)
    if array.ndim != len(axes):
        raise ModelError(f"its weights must be ({', '.join(axes)}), not of shape {array.shape}")
    return array
