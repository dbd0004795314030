"""Float products as products of signs or bytes, each followed by a scale and a bias."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.bits import Signs
from popcnn.graph.operations.integers import TRUNCATE_LIMIT
from popcnn.graph.tensor import Array, Kind
from popcnn.passes.magnitudes import byte_sums_fit
from popcnn.recognition.codes import Code
from popcnn.recognition.draft import Draft
from popcnn.recognition.padding import is_padded
from popcnn.recognition.steps import is_uniform, spread
from popcnn.recognition.weights import on_grid, sign_scales

_SYMBOL_ERROR = 1e-4


@dataclass(frozen=True, eq=False)
class Layer:
    """A float product, whose padding holds `fill`."""

    name: str
    product: ops.FloatProduct
    fill: float = 0.0


def lower_on_floats(draft: Draft, layer: Layer, source: str) -> None:
    """With +-alpha filters, it takes one bit a weight. Filters of one weight would gain nothing."""
    product = layer.product
    alphas = sign_scales(product.weights) if product.weights[0].size > 1 else None
    if alphas is None or not _overlaps(product):
        draft.define(layer.name, product, source)
    else:
        sums = draft.add(f"{layer.name}.sums", _with_signs(product), source)
        draft.define(layer.name, ops.Affine(alphas.astype(np.float32), product.bias), sums)


def lower_on_code(draft: Draft, layer: Layer, code: Code) -> Kind | None:
    """Makes it sum integers, if it can, and gives the kind of its new weights."""
    product, (scale, offset) = layer.product, code.line
    on_bits = draft.types[code.name].kind is Kind.BITS
    padding = _padding_symbol(layer, code, range(-1, 2) if on_bits else range(256))
    if padding is None:
        return None
    if not is_uniform(scale):  # the filters take it in, and may then be even
        product = replace(product, weights=product.weights * by_input(product, scale).astype("f"))
        if not np.isfinite(product.weights).all():
            return None
    alphas = sign_scales(product.weights) if _overlaps(product) else None
    if alphas is not None and on_bits:
        sums = draft.add(f"{layer.name}.sums", _with_signs(product, padding), code.name)
        kind, steps, centre = Kind.BITS, alphas, 0
    elif alphas is not None and _reach(product, padding) <= TRUNCATE_LIMIT:
        sums = _signs_on_bytes(draft, layer.name, product, code.name, padding)
        kind, steps, centre = Kind.BITS, alphas, padding
    elif (grid := on_grid(product.weights)) and byte_sums_fit(grid[0]):
        sums = _byte_sums(draft, layer.name, product, code.name, padding, grid[0])
        kind, steps, centre = Kind.BYTES, grid[1], padding
    else:
        return None
    # The sums count from the symbol `centre`, whose own value is added for every tap.
    bias = product.bias + weighted(layer.product, offset + scale * centre)
    steps = steps * scale[0] if is_uniform(scale) else steps
    scaling = ops.Affine(steps.astype(np.float32), bias.astype(np.float32))
    if not np.isfinite([scaling.scale, scaling.bias]).all():
        return None
    draft.define(layer.name, scaling, sums)
    return kind


def by_input(product: ops.FloatProduct, values: Array) -> Array:
    """A value for each input channel, or one for all, in a shape that lines up with the weights."""
    filters, *_, depth = product.weights.shape
    groups = np.broadcast_to(values, product.groups * depth).reshape(product.groups, 1, 1, depth)
    return groups.repeat(filters // product.groups, axis=0)


def weighted(product: ops.FloatProduct, values: Array) -> Array:
    """In float64, each filter's sum over a map that holds one value a channel."""
    if not values.any():
        return np.zeros(len(product.weights))
    taps = product.weights.sum(axis=(1, 2), dtype=np.float64, keepdims=True)
    return np.asarray((taps * by_input(product, values)).sum(axis=(1, 2, 3)))


def _padding_symbol(layer: Layer, code: Code, allowed: range) -> int | None:
    """The symbol that stands for the fill. With no padding any will do, and the nearest is best."""
    scale, offset = code.line
    symbols = (layer.fill - offset) / scale
    nearest = int(np.rint(np.nan_to_num(symbols[0])).clip(allowed[0], allowed[-1]))
    fits = (np.abs(symbols - nearest) <= _SYMBOL_ERROR).all()
    return nearest if fits or not is_padded(layer.product.window) else None


def _overlaps(product: ops.FloatProduct) -> bool:
    """Whether every window meets the map, as those of +-1 filters must."""
    window = product.window
    return window is None or all(
        max(window.pad_before[axis], window.pad_after[axis]) < window.span[axis] for axis in (0, 1)
    )


def _with_signs(product: ops.FloatProduct, pad_value: int = 0) -> ops.Conv | ops.Dense:
    signs = Signs.from_positive(product.weights >= 0)
    if product.window is None:
        return ops.Dense(signs)
    pad_value = pad_value if is_padded(product.window) else 0
    return ops.Conv(signs, product.window, pad_value, product.groups)


def _reach(product: ops.FloatProduct, zero: int) -> int:
    return math.prod(product.weights.shape[1:]) * max(zero, 255 - zero)


def _signs_on_bytes(
    draft: Draft, name: str, product: ops.FloatProduct, source: str, zero: int
) -> str:
    """The file keeps one bit a weight. The pass `signs_on_bytes` gives these to int8 kernels."""
    channels = draft.types[source].channels
    centring = ops.Normalize(spread(zero, channels), spread(1, channels))
    centred = draft.add(f"{name}.centred", centring, source)
    floats = draft.add(f"{name}.floats", _with_signs(product), centred)
    return draft.add(f"{name}.sums", ops.Truncate(_reach(product, zero)), floats)


def _byte_sums(
    draft: Draft,
    name: str,
    product: ops.FloatProduct,
    source: str,
    zero: int,
    integers: Array,
) -> str:
    if draft.types[source].kind is Kind.BITS:
        signs = draft.add(f"{name}.signs", ops.AsFloat(), source)
        source, zero = draft.add(f"{name}.bytes", ops.Quantize(1.0, 1), signs), zero + 1

    def add(suffix: str, weights: Array) -> str:
        operation = ops.ByteProduct(weights.astype(np.int8), zero, product.window, product.groups)
        return draft.add(f"{name}.{suffix}", operation, source)

    if integers.min() >= -128 and integers.max() <= 127:
        return add("sums", integers)
    # Weights with a zero point of their own need a ninth bit, so they are the sum of two halves.
    low = integers >> 1
    halves = add("sums", low), add("rest", integers - low)
    return draft.add(f"{name}.total", ops.Add(len(integers)), *halves)
