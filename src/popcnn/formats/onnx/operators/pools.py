"""Pools of any rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from popcnn.formats.onnx.calls import Call, operator
from popcnn.formats.onnx.elementwise import combine, curve
from popcnn.formats.onnx.operators.reductions import LONGEST_MEAN_POOL, averaged, largest, summed
from popcnn.formats.onnx.operators.windows import Sweep, require_room, sweeps_of, window_of
from popcnn.formats.onnx.storage import resampled
from popcnn.formats.onnx.variables import Value, Variable
from popcnn.graph.operations import MaxPool, MeanPool, Pool
from popcnn.graph.window import Window


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Value:
    reduce = largest if call.op_type == "GlobalMaxPool" else averaged
    return reduce(call.variable(), range(2, call.variable().ndim))


@operator("GlobalLpPool")
def _global_norm_pool(call: Call) -> Value:
    powers = _powers(call)
    return combine("power", summed(powers, range(2, powers.ndim)), 1 / call.attribute("p", 2))


@operator("MaxPool")
def _max_pool(call: Call) -> Value:
    x, (_, sweeps) = call.variable(), _sweeps(call)
    if _is_plain(x, sweeps):
        return _pooled(x, sweeps, MaxPool)
    for axis, sweep in enumerate(sweeps, 2):
        x = resampled(x, axis, sweep.positions(), fill=-np.inf)
    return x


@operator("AveragePool")
def _mean_pool(call: Call) -> Value:
    x, (declared, sweeps) = call.variable(), _sweeps(call)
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


@operator("LpPool")
def _norm_pool(call: Call) -> Value:
    x = _powers(call)
    for axis, sweep in enumerate(_sweeps(call)[1], 2):
        x = resampled(x, axis, sweep.positions(), np.ones(1))
    return combine("power", x, 1 / call.attribute("p", 2))


def _powers(call: Call) -> Variable:
    return combine("power", curve("abs", call.variable()), call.attribute("p", 2))


def _sweeps(call: Call) -> tuple[list[Sweep], list[Sweep]]:
    """As declared, and with the padding that `ceil_mode` adds."""
    sweeps = declared = sweeps_of(call, call.attribute("kernel_shape"))
    if call.attribute("ceil_mode", 0):
        sweeps = [_rounded_up(sweep) for sweep in declared]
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
