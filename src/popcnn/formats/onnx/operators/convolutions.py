"""Convolutions and pools of any rank, and matrix products.

The graph's `Conv` and pools have two spatial axes. Other ranks, and windows that those lack, are
rearranged to suit them, or become `Resample` tables.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import activation, combine, divide, multiply, with_constants
from popcnn.formats.onnx.budget import budget, require_constant_size, require_table_size
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.reductions import LONGEST_MEAN_POOL, averaged, largest, summed
from popcnn.formats.onnx.variables import (
    Along,
    DependsOnBatch,
    MixesImages,
    Value,
    Variable,
    as_dense,
    resampled,
    retyped,
)
from popcnn.graph.operations import Affine, Conv, MaxPool, MeanPool, Pool
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window

_MOST_SEPARATE_PHASES = 16
_MOST_LEVELS = 256

# Windows


@dataclass(frozen=True)
class Sweep:
    """How a window slides along one axis of `length` values."""

    length: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        return (self.length + self.before + self.after - self.span) // self.stride + 1

    def places(self) -> Array:
        """(count, size): where each tap of each window lies, even in the padding."""
        require_table_size(self.count * self.size)
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.size) * self.dilation

    def positions(self) -> Array:
        """The places, with `OUTSIDE` for those in the padding."""
        places = self.places()
        return np.where((places >= 0) & (places < self.length), places, OUTSIDE)


def declared_sweeps(call: Call, sizes: Sequence[int]) -> list[Sweep]:
    """With the attribute `pads`, whatever `auto_pad` says."""
    lengths, rank = call.value(0).shape[2:], len(sizes)
    strides = call.attribute("strides", None) or [1] * rank
    dilations = call.attribute("dilations", None) or [1] * rank
    pads = call.attribute("pads", None) or [0] * 2 * rank
    if not rank == len(lengths) == len(strides) == len(dilations) == len(pads) / 2 > 0:
        raise ModelError(
            f"its window {tuple(sizes)}, strides, dilations and pads do not suit an input of "
            f"shape {call.value(0).shape}"
        )
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ModelError("its window, strides and dilations must be positive, and no pad negative")
    rows = zip(lengths, sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Sweep(*row) for row in rows]


def _padding_rule(call: Call) -> str:
    if not call.attribute("auto_pad", ""):
        return "NOTSET"
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def sweeps_of(call: Call, sizes: Sequence[int]) -> list[Sweep]:
    rule, sweeps = _padding_rule(call), []
    for sweep in declared_sweeps(call, sizes):
        if rule != "NOTSET":
            last_start = (sweep.length - 1) // sweep.stride * sweep.stride
            total = 0 if rule == "VALID" else max(last_start + sweep.span - sweep.length, 0)
            before = total // 2 if rule == "SAME_UPPER" else total - total // 2
            sweep = replace(sweep, before=before, after=total - before)
        sweeps.append(sweep)
    return sweeps


def require_room(sweeps: Sequence[Sweep]) -> None:
    if min(sweep.count for sweep in sweeps) < 1:
        spans, lengths = zip(*((sweep.span, sweep.length) for sweep in sweeps), strict=True)
        raise ModelError(f"its window {spans} is larger than its input {lengths}. Use a larger one")


def window_of(down: Sweep, across: Sweep) -> Window:
    return Window(
        (down.size, across.size),
        (down.stride, across.stride),
        (down.before, across.before),
        (down.after, across.after),
        (down.dilation, across.dilation),
    )


# Convolutions


@operator("Conv")
def _convolve(call: Call) -> Value:
    filters, x, groups = call.constant(1), call.variable(), call.attribute("group", 1)
    sweeps = sweeps_of(call, filters.shape[2:])
    _require_channels(x, filters.shape[1] * groups)
    return _convolved(x, filters, call.constant(2, np.zeros(len(filters))), sweeps, groups)


@operator("ConvTranspose")
def _convolve_transposed(call: Call) -> Value:
    """A convolution with a filter for each phase of the stride, whose results interleave."""
    filters, x, groups = call.constant(1), call.variable(), call.attribute("group", 1)
    _require_channels(x, len(filters))
    spreads = declared_sweeps(call, filters.shape[2:])
    grouped = filters.reshape(groups, -1, *filters.shape[1:]).swapaxes(1, 2)
    filters = grouped.reshape(-1, *grouped.shape[2:])
    channels, rank, strides = len(filters), len(spreads), [s.stride for s in spreads]
    extents = [_transposed_extent(call, axis, spread) for axis, spread in enumerate(spreads)]
    phases = [_phases(spread, *extent) for spread, extent in zip(spreads, extents, strict=True)]
    counts, bias = [sweep.count for _, sweep in phases], call.constant(2, np.zeros(channels))

    # If the phases' windows differ, one convolution holds zeros. Those would widen binary weights,
    # and swell any quantised ones. Floats are faster as one, by Winograd's method.
    apart = [
        [_own_taps(row, sweep, s.size) for row in taps]
        for (taps, sweep), s in zip(phases, spreads, strict=True)
    ]
    differ = any(len({sweep for _, sweep in axis}) > 1 for axis in apart)
    is_quantized = len(np.unique(filters[0])) <= min(_MOST_LEVELS, filters[0].size // 2)
    is_apart = differ and is_quantized and math.prod(strides) <= _MOST_SEPARATE_PHASES
    parts = itertools.product(*apart) if is_apart else [phases]
    y = apply("Concat", *(_phase_convolved(x, filters, bias, p, groups) for p in parts), axis=1)
    assert isinstance(y, Variable)
    if is_apart:
        y = y.reshape((x.shape[0], math.prod(strides), channels, *counts))
        y = y.transpose((0, 2, 1, *range(3, y.ndim)))
    y = y.reshape((x.shape[0], channels, *strides, *counts))
    y = y.transpose((0, 1, *(at for axis in range(rank) for at in (2 + rank + axis, 2 + axis))))
    y = y.reshape((x.shape[0], channels, *np.multiply(strides, counts)))
    for axis, (_, length) in enumerate(extents):
        y = y.pick(2 + axis, range(length))
    return y


def _phase_convolved(
    x: Variable, filters: Array, bias: Array, phases: Sequence[tuple[Array, Sweep]], groups: int
) -> Variable:
    """Each filter becomes one for each of these phases."""
    for axis, (taps, _) in enumerate(phases, 2):
        count = filters.size // filters.shape[axis] * taps.size
        limits.TENSOR_VALUES.require(count, "with a filter for each phase of its stride, it")
        padded = np.insert(filters, filters.shape[axis], 0, axis=axis)
        phased = np.moveaxis(padded.take(taps, axis=axis), axis, 1)
        filters = phased.reshape(-1, *phased.shape[2:])
    biases = np.repeat(bias, len(filters) // len(bias))
    return _convolved(x, filters, biases, [sweep for _, sweep in phases], groups)


def _own_taps(taps: Array, sweep: Sweep, none: int) -> tuple[Array, Sweep]:
    """One phase, less the taps at its ends that have no weight, as far as the padding allows."""
    has_weight = taps != none
    first = min(int(has_weight.argmax()), sweep.before)
    last = min(int(has_weight[::-1].argmax()), sweep.after)
    size, before, after = sweep.size - first - last, sweep.before - first, sweep.after - last
    return taps[None, first : first + size], Sweep(sweep.length, size, before=before, after=after)


def _transposed_extent(call: Call, axis: int, spread: Sweep) -> tuple[int, int]:
    """How many results are cropped from the front, and how many are kept."""
    rank, rule = call.value(0).ndim - 2, _padding_rule(call)
    extra = (call.attribute("output_padding", None) or [0] * rank)[axis]
    full = (spread.length - 1) * spread.stride + spread.span + extra
    if shape := call.attribute("output_shape", None):
        length = shape[-rank:][axis]
    elif rule.startswith("SAME"):
        length = spread.length * spread.stride
    else:
        return spread.before, full - spread.before - spread.after
    total = max(full - length, 0)
    return (total // 2 if rule == "SAME_UPPER" else total - total // 2), length


def _phases(spread: Sweep, cropped: int, length: int) -> tuple[Array, Sweep]:
    """The weight that each phase and tap takes (`size` for none), and the phases' common sweep."""
    stride = spread.stride
    before = max((spread.span - 1 - cropped) // stride, 0)
    size = before + (cropped + stride - 1) // stride + 1
    require_table_size(length)
    require_table_size(stride * size)
    reach = (before - np.arange(size)) * stride + np.arange(stride)[:, None] + cropped
    is_weight = (reach >= 0) & (reach < spread.span) & (reach % spread.dilation == 0)
    after = max(-(-length // stride) + size - 1 - before - spread.length, 0)
    taps = np.where(is_weight, reach // spread.dilation, spread.size)
    return taps, Sweep(spread.length, size, before=before, after=after)


def _convolved(
    x: Variable, filters: Array, bias: Array, sweeps: Sequence[Sweep], groups: int
) -> Variable:
    require_room(sweeps)
    images, counts = x.shape[0], [sweep.count for sweep in sweeps]
    if images % x.tensor.batch:
        raise MixesImages
    if len(sweeps) <= 2 and images == x.tensor.batch:
        down, across = [Sweep(1), *sweeps][-2:]
        source = x.stored_as((x.shape[1], down.length, across.length))
        filters = filters.reshape(len(filters), -1, down.size, across.size)
        conv = _float_conv(filters, bias, window_of(down, across), groups)
        return Variable.of(source.then(conv), (images, len(filters), *counts), x.dtype)
    # The taps of every axis but the last become channels, and their windows become rows.
    *outer, across = sweeps
    for axis, sweep in enumerate(outer):
        x = resampled(x, 2 + axis, sweep.positions().ravel())
    batch, end = x.tensor.batch, 3 + 2 * len(outer)
    split = [length for sweep in outer for length in (sweep.count, sweep.size)]
    x = x.reshape((batch, images // batch, x.shape[1], *split, across.length))
    x = x.transpose((0, 2, *range(4, end, 2), 1, *range(3, end, 2), end))
    rows = images // batch * math.prod(counts[:-1])
    x = x.reshape((batch, x.size // (batch * rows * across.length), rows, across.length))
    y = _convolved(x, filters, bias, [Sweep(rows), across], groups)
    y = y.reshape((batch, len(filters), images // batch, math.prod(counts)))
    return y.transpose((0, 2, 1, 3)).reshape((images, len(filters), *counts))


def _require_channels(x: Variable, channels: int) -> None:
    if x.shape[1] != channels:
        raise ModelError(f"its filters take {channels} channels, but its input is {x.shape}")


def _float_conv(filters: Array, bias: Array, window: Window | None, groups: int = 1) -> Conv:
    """`filters` is (out, in, height, width)."""
    weights = Weights.of(np.ascontiguousarray(filters.transpose(0, 2, 3, 1), np.float32))
    return Conv(weights, window, groups, bias.astype(np.float32))


# Matrix products


@operator("MatMul")
def _matmul(call: Call) -> Value:
    left, right = call.value(0), call.value(1)
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        shape = (*stack, *left.shape[-2:-1], *right.shape[1:][-1:])
        require_constant_size(shape, left.dtype)
        budget().folding.add(math.prod(shape) * left.shape[-1])
        return np.asarray(left @ right, left.dtype)
    # A vector is a row on the left and a column on the right, and the result loses that axis.
    y = _matrix_product(
        left.reshape((1, *left.shape)) if left.ndim == 1 else left,
        right.reshape((*right.shape, 1)) if right.ndim == 1 else right,
    )
    *outer, rows, columns = y.shape
    return y.reshape((*outer, *[rows][: left.ndim - 1], *[columns][: right.ndim - 1]))


@operator("Gemm")
def _gemm(call: Call) -> Value:
    left, right = (
        _swapped(call.value(index)) if call.attribute(flag, 0) else call.value(index)
        for index, flag in enumerate(("transA", "transB"))
    )
    alpha, beta, addend = call.attribute("alpha", 1), call.attribute("beta", 1), call.optional(2)
    if left.dtype.kind in "iu" and (alpha % 1 or beta % 1):
        floats = (None if x is None else retyped(x) for x in call.inputs)
        y = apply("Gemm", *floats, **call.attributes)
        return apply("CastLike", y, np.zeros((), left.dtype))
    if addend is not None and beta != 1:
        addend = None if beta == 0 else apply("Mul", addend, beta)
    is_dense = isinstance(left, Variable) and isinstance(right, np.ndarray) and alpha == 1
    is_dense &= left.ndim > 1
    if is_dense and isinstance(addend, np.ndarray) and math.prod(addend.shape[:-1]) == 1:
        return _matrix_product(left, right, addend.ravel())
    y = apply("MatMul", left, right)
    y = y if alpha == 1 else apply("Mul", y, alpha)
    return y if addend is None else apply("Add", y, addend)


def _matrix_product(left: Value, right: Value, bias: Array | float = 0.0) -> Value:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        raise ModelError(f"it cannot multiply matrices of shapes {left.shape} and {right.shape}")
    if isinstance(left, Variable) and _is_one_matrix(right):
        x = left.reshape((1,) * (right.ndim - left.ndim) + left.shape)
        return _dense(x, right.reshape(right.shape[-2:]).T, bias)
    if _is_one_matrix(left):
        return _swapped(_matrix_product(_swapped(right), _swapped(left)))
    rows = left.reshape((*left.shape, 1))
    columns = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
    terms = multiply(rows, columns)
    sums = summed(terms, [terms.ndim - 2])
    return sums.reshape((*sums.shape[:-2], sums.shape[-1]))


def _dense(x: Variable, weights: Array, bias: Array | float) -> Variable:
    """`x @ weights.T + bias`."""
    count, depth = weights.shape
    bias = np.full(count, bias)
    if x.size != x.tensor.batch * depth or not x.has_images_apart:
        along = Along.channels(x, x.ndim - 1)
        source, shape = along.tensor, along.tensor.shape
        pixels = Variable.of(source, (source.batch, *shape)).stored_as((depth, *source.type.extent))
        conv = _float_conv(weights.reshape(count, depth, 1, 1), bias, Window((1, 1)))
        return along.result(pixels.then(conv))
    # One row an image: the weights take the order in which it is stored, so no flatten runs.
    x = as_dense(x)
    runs = [run for run in x.view.runs if not run.crosses_images]
    order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
    filters = weights.reshape(count, *(run.length for run in runs))
    filters = filters.transpose(0, *(1 + index for index in order))
    filters = filters.reshape(count, x.tensor.type.channels, *x.tensor.type.extent)
    sums = x.tensor.then(_float_conv(filters, bias, None))
    return Variable.of(sums, (*x.shape[:-1], count), x.dtype)


def _is_one_matrix(x: Value) -> TypeGuard[Array]:
    return isinstance(x, np.ndarray) and math.prod(x.shape[:-2]) == 1


def _swapped(x: Value) -> Value:
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if x.ndim > 1 else x


# Pools


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Value:
    reduce = largest if call.op_type == "GlobalMaxPool" else averaged
    return reduce(call.variable(), range(2, call.variable().ndim))


@operator("MaxPool")
def _max_pool(call: Call) -> list[Value]:
    x, (_, sweeps) = call.variable(), _pool_sweeps(call)
    indices = [_indices_of_maxima(call, x, sweeps)] if 1 in call.read_outputs else []
    if _is_plain(x, sweeps):
        return [_pooled(x, sweeps, MaxPool), *indices]
    for axis, sweep in enumerate(sweeps, 2):
        x = resampled(x, axis, sweep.positions(), fill=-np.inf)
    return [x, *indices]


def _indices_of_maxima(call: Call, x: Variable, sweeps: Sequence[Sweep]) -> Value:
    """The number of each window's first maximum in the whole input, batch and all."""
    if x.tensor.batch > 1:
        raise DependsOnBatch
    limits.POSITIONS.require(x.size)
    maps, lengths, rank = x.shape[:2], x.shape[2:], len(sweeps)
    for axis, sweep in enumerate(sweeps, 2):
        x = resampled(x, axis, sweep.positions().ravel(), fill=-np.inf)
    x = x.reshape((*maps, *(length for sweep in sweeps for length in (sweep.count, sweep.size))))
    x = x.transpose((0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)))
    x = x.reshape((*x.shape[:-rank], math.prod(x.shape[-rank:])))
    tap = apply("ArgMax", x, axis=-1, keepdims=0)
    total: Value = np.arange(math.prod(maps)).reshape(*maps, *[1] * rank) * math.prod(lengths)
    for axis, sweep in reversed(list(enumerate(sweeps))):
        starts = sweep.places()[:, 0].reshape(-1, *[1] * (rank - 1 - axis))
        place = apply(
            "Add", apply("Mul", apply("Mod", tap, sweep.size, fmod=1), sweep.dilation), starts
        )
        inner = lengths[:axis] if call.attribute("storage_order", 0) else lengths[axis + 1 :]
        # A window of minus infinity has its first maximum in the padding.
        total = apply("Add", apply("Mul", apply("Max", place, 0), math.prod(inner)), total)
        tap = apply("Div", tap, sweep.size)
    return total


@operator("AveragePool")
def _mean_pool(call: Call) -> Value:
    x, (declared, sweeps) = call.variable(), _pool_sweeps(call)
    counts_padding = bool(call.attribute("count_include_pad", 0))
    counts_padding &= any(sweep.before or sweep.after for sweep in declared)
    is_short = all(sweep.size <= LONGEST_MEAN_POOL for sweep in sweeps)
    # What `ceil_mode` adds is never counted.
    if is_short and _is_plain(x, sweeps) and (sweeps == declared or not counts_padding):
        return _pooled(x, sweeps, lambda window: MeanPool(window, counts_padding))
    for axis, (padded, sweep) in enumerate(zip(declared, sweeps, strict=True), 2):
        positions = sweep.positions()
        counted = sweep.places() < sweep.length + padded.after if counts_padding else positions >= 0
        x = resampled(x, axis, positions, 1 / np.maximum(counted.sum(1, keepdims=True), 1))
    return x


@operator("LpPool", "GlobalLpPool")
def _norm_pool(call: Call) -> Value:
    power = call.attribute("p", 2)
    x = combine("power", activation("abs", call.variable()), power)
    if call.op_type == "GlobalLpPool":
        x = summed(x, range(2, x.ndim))
    else:
        for axis, sweep in enumerate(_pool_sweeps(call)[1], 2):
            x = resampled(x, axis, sweep.positions(), np.ones(1))
    return combine("power", x, 1 / power)


def _pool_sweeps(call: Call) -> tuple[list[Sweep], list[Sweep]]:
    """As declared, and with the padding that `ceil_mode` adds."""
    declared = sweeps_of(call, call.attribute("kernel_shape"))
    sweeps = list(map(_rounded_up, declared)) if call.attribute("ceil_mode", 0) else declared
    require_room(sweeps)
    return declared, sweeps


def _rounded_up(sweep: Sweep) -> Sweep:
    missing = -(sweep.length + sweep.before + sweep.after - sweep.span) % sweep.stride
    starts_inside = sweep.count * sweep.stride < sweep.before + sweep.length
    return replace(sweep, after=sweep.after + missing) if starts_inside else sweep


def _is_plain(x: Variable, sweeps: Sequence[Sweep]) -> bool:
    fits = all(s.dilation == 1 and max(s.before, s.after) < s.size for s in sweeps)
    return fits and len(sweeps) <= 2 and x.shape[0] % x.tensor.batch == 0


def _pooled(x: Variable, sweeps: Sequence[Sweep], pool: Callable[[Window], Pool]) -> Variable:
    down, across = [Sweep(1), *sweeps][-2:]
    source = x.stored_as((x.shape[0] // x.tensor.batch * x.shape[1], down.length, across.length))
    shape = (*x.shape[:2], *(sweep.count for sweep in sweeps))
    return Variable.of(source.then(pool(window_of(down, across))), shape, x.dtype)


@operator("LRN")
def _local_response_norm(call: Call) -> Value:
    x, size = call.variable(), call.attribute("size")
    near = Sweep(x.shape[1], size, before=(size - 1) // 2, after=size // 2).positions()
    squares = resampled(multiply(x, x), 1, near, np.ones(1))
    alpha, bias = call.attribute("alpha", 1e-4), call.attribute("bias", 1.0)
    base = with_constants(squares, Affine, alpha / size, bias)
    return divide(x, combine("power", base, call.attribute("beta", 0.75)))
