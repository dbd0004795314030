"""Pools of any rank. Windows that the graph's pools lack become `Resample` tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from popcnn import limits
from popcnn.formats.onnx.broadcasting import activation, combine, divide, multiply, with_constants
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.reductions import LONGEST_MEAN_POOL, averaged, largest, summed
from popcnn.formats.onnx.operators.windows import Sweep, require_room, sweeps_of, window_of
from popcnn.formats.onnx.variables import DependsOnBatch, Value, Variable, resampled
from popcnn.graph.operations import Affine, MaxPool, MeanPool, Pool
from popcnn.graph.window import Window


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
