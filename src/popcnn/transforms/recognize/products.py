"""Float products as products of signs or bytes, each followed by a scale and a bias."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.operations.integers import TRUNCATE_LIMIT
from popcnn.graph.tensor import BINARY, INT8, Array, Format
from popcnn.graph.weights import Weights
from popcnn.transforms.optimize.magnitudes import byte_sums_fit
from popcnn.transforms.recognize.codes import Code
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.padding import is_padded
from popcnn.transforms.recognize.steps import is_uniform
from popcnn.transforms.recognize.weights import on_grid, sign_scales

_SYMBOL_ERROR = 1e-4


@dataclass(frozen=True, eq=False)
class Layer:
    """A float product, whose padding holds `fill`."""

    name: str
    product: ops.Conv
    fill: float = 0.0


def lower_on_floats(draft: Draft, layer: Layer, source: str) -> None:
    """With +-alpha filters, it takes one bit a weight. Filters of one weight would gain nothing."""
    product = layer.product
    alphas = sign_scales(product.weights.values()) if product.weights.fan_in > 1 else None
    if alphas is None or not _overlaps(product):
        draft.define(layer.name, product, source)
    else:
        sums = draft.add(f"{layer.name}.sums", _with_signs(product), source)
        draft.define(layer.name, ops.Affine(alphas.astype(np.float32), product.bias), sums)


def lower_on_code(draft: Draft, layer: Layer, code: Code) -> Format | None:
    """Makes it sum integers, if it can, and gives the kind of its new weights."""
    product, (scale, offset) = layer.product, code.line
    on_bits = draft.types[code.name].format == BINARY
    padding = _padding_symbol(layer, code, range(-1, 2) if on_bits else range(256))
    if padding is None:
        return None
    if not is_uniform(scale):  # the filters take it in, and may then be even
        filters = product.weights.values() * by_input(product, scale).astype("f")
        if not np.isfinite(filters).all():
            return None
        product = replace(product, weights=Weights.of(filters))
    alphas = sign_scales(product.weights.values()) if _overlaps(product) else None
    if alphas is not None and on_bits:
        sums = draft.add(f"{layer.name}.sums", _with_signs(product, padding), code.name)
        kind, steps, centre = BINARY, alphas, 0
    elif alphas is not None and _reach(product, padding) <= TRUNCATE_LIMIT:
        sums = draft.add(
            f"{layer.name}.sums", replace(_with_signs(product), zero=padding), code.name
        )
        kind, steps, centre = BINARY, alphas, padding
    elif (grid := on_grid(product.weights.values())) and byte_sums_fit(grid[0]):
        sums = _byte_sums(draft, layer.name, product, code.name, padding, grid[0])
        kind, steps, centre = INT8, grid[1], padding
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


def by_input(product: ops.Conv, values: Array) -> Array:
    """A value for each input channel, or one for all, in a shape that lines up with the weights."""
    filters, *_, depth = product.weights.shape
    groups = np.broadcast_to(values, product.groups * depth).reshape(product.groups, 1, 1, depth)
    return groups.repeat(filters // product.groups, axis=0)


def weighted(product: ops.Conv, values: Array) -> Array:
    """In float64, each filter's sum over a map that holds one value a channel."""
    if not values.any():
        return np.zeros(product.weights.shape[0])
    taps = product.weights.values().sum(axis=(1, 2), dtype=np.float64, keepdims=True)
    return np.asarray((taps * by_input(product, values)).sum(axis=(1, 2, 3)))


def _padding_symbol(layer: Layer, code: Code, allowed: range) -> int | None:
    """The symbol that stands for the fill. With no padding any will do, and the nearest is best."""
    scale, offset = code.line
    symbols = (layer.fill - offset) / scale
    nearest = int(np.rint(np.nan_to_num(symbols[0])).clip(allowed[0], allowed[-1]))
    fits = (np.abs(symbols - nearest) <= _SYMBOL_ERROR).all()
    return nearest if fits or not is_padded(layer.product.window) else None


def _overlaps(product: ops.Conv) -> bool:
    """Whether every window meets the map, as those of +-1 filters must."""
    window = product.window
    return window is None or all(
        max(window.pad_before[axis], window.pad_after[axis]) < window.span[axis] for axis in (0, 1)
    )


def _with_signs(product: ops.Conv, pad_value: int = 0) -> ops.Conv:
    signs = Weights.of(product.weights.values() >= 0)
    pad_value = pad_value if is_padded(product.window) else 0
    return ops.Conv(signs, product.window, product.groups, pad_value=pad_value)


def _reach(product: ops.Conv, zero: int) -> int:
    return product.weights.fan_in * max(zero, 255 - zero)


def _byte_sums(
    draft: Draft,
    name: str,
    product: ops.Conv,
    source: str,
    zero: int,
    integers: Array,
) -> str:
    if draft.types[source].format == BINARY:
        signs = draft.add(f"{name}.signs", ops.AsFloat(), source)
        source, zero = draft.add(f"{name}.bytes", ops.Quantize(1.0, 1), signs), zero + 1

    def add(suffix: str, weights: Array) -> str:
        operation = ops.Conv(
            Weights.of(weights.astype(np.int8)), product.window, product.groups, zero=zero
        )
        return draft.add(f"{name}.{suffix}", operation, source)

    if integers.min() >= -128 and integers.max() <= 127:
        return add("sums", integers)
    # Weights with a zero point of their own need a ninth bit, so they are the sum of two halves.
    low = integers >> 1
    halves = add("sums", low), add("rest", integers - low)
    return draft.add(f"{name}.total", ops.Add(len(integers)), *halves)
