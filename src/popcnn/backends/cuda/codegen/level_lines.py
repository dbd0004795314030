"""One multiply-add in place of all the steps from integers to levels of a few bits.

A scale, a bias, a ReLU and a quantizer, or a count of thresholds, give a staircase in each channel.
Its steps are found by bisection, and are nearly always evenly enough spaced for a line:

    3                     .--/------     The line is scaled so that the level is the top bits
    2              .----/-'              of a byte. The conversion to bytes then rounds, clips
    1       .----/-'                     at both ends and packs, in one instruction.
    0 ----/-'

The line is checked on both sides of every step, so it gives the same level for every integer in
reach. If any channel has no such line, the steps are run as they are written.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.monotone import exact_slopes, least_passing
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.plan.stage import Stage


@dataclass(frozen=True, eq=False)
class Lines:
    """`min(rint(source * slope + offset), limit)`, as a byte, has the level in its top bits."""

    source: str
    steps: Sequence[str]  # that it stands for
    slopes: Array
    offsets: Array
    limit: int


def fit_lines(stage: Stage, types: Mapping[str, TensorType]) -> dict[str, Lines]:
    """For each quantizer of the epilogue that has them, by its name."""
    uses = Counter([x for node in stage.nodes for x in node.operands])
    uses.update(store.value for store in stage.stores)
    inner = {node.name: node for node in stage.epilogue if uses[node.name] == 1}
    found = {}
    for node in stage.epilogue:
        if isinstance(node.operation, ops.Quantize) and types[node.name].format.is_few_bit:
            steps = [node]
            while (before := inner.get(steps[0].operands[0])) and _is_monotone(before.operation):
                steps.insert(0, before)
            source = types[steps[0].operands[0]]
            is_exact = source.format.is_int32 and source.bound <= EXACT_IN_FLOAT32
            if is_exact and (lines := _fit(steps, types)):
                found[node.name] = lines
    return found


def _is_monotone(operation: ops.Operation) -> bool:
    is_plainly = isinstance(operation, ops.AsFloat | ops.MultiThreshold)
    return is_plainly or exact_slopes(operation) is not None


@np.errstate(all="ignore")
def _fit(steps: Sequence[Node], types: Mapping[str, TensorType]) -> Lines | None:
    source, format = types[steps[0].operands[0]], types[steps[-1].name].format
    vector = TensorType(FLOAT32, (source.channels,))

    def results(x: Array) -> list[Array]:
        values = [x.astype(np.float32)]
        for step in steps:
            values.append(step.operation.evaluate(values[-1:], vector).astype(np.float32))
        return values

    ends = np.outer([-source.bound, source.bound], np.ones(source.channels, int))
    *on_the_way, (first, last) = results(ends)
    if not np.isfinite(on_the_way).all():  # a NaN could follow, and break the order
        return None
    # Where the levels fall, the search is over -x.
    signs, levels = np.where(first > last, -1, 1), np.arange(1, format.high + 1)[:, None]
    low, high = (end.repeat(format.high, axis=0) for end in ends[:, None])
    edges = least_passing(lambda x: results(signs * x)[-1] >= levels, low, high)

    x = signs * np.concatenate([ends, edges - 1, edges]).clip(*ends)
    wanted, unit = results(x)[-1], 256 >> format.bits
    limit = (format.high + 1) * unit - 1
    for start, spacing in _even_spacings(edges, source.bound):
        slopes = (signs * unit / spacing).astype(np.float32)
        offsets = (-0.5 - start * unit / spacing).astype(np.float32)
        # A fused multiply-add rounds once. Its exact result lies between these two.
        nearly = x * slopes.astype(np.float64) + offsets
        around = np.nextafter(nearly, np.array([[[-np.inf]], [[np.inf]]])).astype(np.float32)
        if (np.rint(around).clip(0, limit) // unit == wanted).all():
            return Lines(steps[0].operands[0], [s.name for s in steps], slopes, offsets, limit)
    return None


def _even_spacings(edges: Array, reach: int) -> Iterator[tuple[Array, Array]]:
    """Starts and spacings that may put each `start + level * spacing` just before its edge.

    `edges` is (level, channel). One that is out of reach may lie anywhere beyond. The first try has
    one spacing for all channels, which saves a table.
    """
    above = np.where(edges > -reach, edges - 1, -np.inf)
    below = np.where(edges <= reach, edges, np.inf)
    lower, upper = np.triu_indices(len(edges), 1)
    apart = (upper - lower)[:, None]
    least = ((above[upper] - below[lower]) / apart).max(axis=0, initial=0)
    most = ((below[upper] - above[lower]) / apart).min(axis=0, initial=np.inf)
    for narrowest, widest in (least.max(), most.min()), (least, most):
        spacing = (narrowest + np.minimum(widest, narrowest + 2)) / 2
        rises = np.arange(1, len(edges) + 1)[:, None] * spacing
        earliest, latest = (above - rises).max(axis=0), (below - rises).min(axis=0)
        earliest = np.where(np.isinf(earliest), latest - 1, earliest)
        yield (earliest + np.minimum(latest, earliest + 1)) / 2, spacing
