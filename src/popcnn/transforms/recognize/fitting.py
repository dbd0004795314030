"""Shortens the steps from a layer's integer sums to its quantizer.

Scales, batch norms, clips and thresholds are monotone, so together they only say at which sums the
level changes. One scaling and one rounding can usually say the same, for every reachable sum.
"""

from __future__ import annotations

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.operations.elementwise import MAX_THRESHOLDS
from popcnn.graph.rewriter import Rewriter, as_pass
from popcnn.graph.tensor import Array
from popcnn.transforms.ranges import MonotoneChain
from popcnn.transforms.recognize.quantizers import rounding_thresholds
from popcnn.transforms.tables import tabulate

_STEEPEST = 256.0
_BISECTIONS = 48
_FAR = 1e6  # how far past the first or last level a result may lie


@as_pass
def fit_quantizers_to_sums(rewriter: Rewriter, node: Node) -> None:
    """Where no rounding is exact, a `MultiThreshold` compares the sums themselves."""
    quantize, (source, *_) = node.operation, node.operands
    if not isinstance(quantize, ops.Quantize) or quantize.factor != 1:
        return
    chain, top = MonotoneChain.ending_at(source, rewriter), quantize.high
    counts = any(isinstance(step, ops.MultiThreshold) for step in chain.steps)
    if top > MAX_THRESHOLDS or not chain.starts_at_sums or (len(chain.steps) < 2 and not counts):
        return
    if isinstance(last := chain.steps[-1], ops.Activation) and last.function == "sign":
        return  # it stays, so that the summary can point to `zero_sign`
    while source != chain.start:  # steps that others read would stay
        if not rewriter.original.only_reader(source):
            return
        source = rewriter.nodes[source].operands[0]

    levels = np.arange(top + 1)[:, None]
    thresholds = rounding_thresholds(levels[1:, 0] - quantize.zero)
    thresholds = thresholds.repeat(rewriter.types[source].channels, axis=1)
    if scaling := fit_scaling(chain, thresholds, levels, top):
        rewriter.define_chain(node.name, [scaling, ops.Quantize(1.0, 0, top)], source)
    elif counts:
        rewriter.define_chain(node.name, counting_steps(*_on_sums(chain, thresholds)), source)


def counting_steps(thresholds: Array, negated: Array) -> list[ops.Operation]:
    """They give the number of thresholds that `x` reaches, or in the `negated` channels `-x`."""
    signs = np.where(negated, -1, 1).astype(np.float32)
    negation = [ops.Affine(signs, np.zeros_like(signs))] if negated.any() else []
    levels = np.ascontiguousarray(thresholds, np.float32)
    return [*negation, ops.MultiThreshold(levels), ops.Quantize(1.0, 0, len(levels))]


def _on_sums(chain: MonotoneChain, thresholds: Array) -> tuple[Array, Array]:
    """The sums at which the chain reaches these thresholds, negated where it falls; and where."""
    assert chain.integers
    rises, counts = chain.crossings(thresholds)
    rises = np.broadcast_to(rises, counts.shape[1:])
    first = np.where(rises, chain.integers[0], -chain.integers[-1])
    return np.where(
        counts < len(chain.integers), first + counts * chain.integers.step, np.inf
    ), ~rises


def fit_scaling(
    chain: MonotoneChain, thresholds: Array, levels: Array, top: int
) -> ops.Affine | None:
    """A scaling of the chain's sums that gives `levels`, once rounded and clipped to 0..`top`.

    It and the quantizer are both monotone. So they agree on every sum if they agree on the first,
    the last, and the two beside each threshold.
    """
    assert chain.integers
    integers, last = chain.integers, len(chain.integers) - 1
    rises, counts = chain.crossings(thresholds)
    ends = np.broadcast_to([[0], [last]], (2, counts.shape[1]))
    ranks = np.concatenate([counts - 1, counts, ends]).clip(0, last)
    columns = zip(counts.T, ranks.T, strict=True)
    rows = np.stack([np.searchsorted(*column, side="right") for column in columns], axis=1)
    wanted = np.take_along_axis(levels, rows, axis=0)
    sums = integers[0] + np.where(rises, ranks, last - ranks) * integers.step
    floors = wanted - np.where(wanted == 0, _FAR, 0.5)
    ceilings = wanted + np.where(wanted == top, _FAR, 0.5)
    scaling = ops.Affine(*(x.astype(np.float32) for x in _line_between(sums, floors, ceilings)))
    results = np.rint(tabulate(scaling, sums.astype(np.float32))).clip(0, top)
    return scaling if (results == wanted).all() else None


def _line_between(x: Array, floors: Array, ceilings: Array) -> tuple[Array, Array]:
    """The line with the widest margin. That is concave in the slope, so bisection finds it."""
    columns = np.arange(floors.shape[1])
    x = np.broadcast_to(x, floors.shape)
    low, high = np.full(len(columns), -_STEEPEST), np.full(len(columns), _STEEPEST)
    for _ in range(_BISECTIONS):
        slope = (low + high) / 2
        least, most = floors - slope * x, ceilings - slope * x
        steeper = x[least.argmax(axis=0), columns] > x[most.argmin(axis=0), columns]
        low, high = np.where(steeper, slope, low), np.where(steeper, high, slope)
    return slope, (least.max(axis=0) + most.min(axis=0)) / 2
