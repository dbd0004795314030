"""Two passes that move a threshold back over the monotone steps before it.

Where those steps rise, `f(x) >= t` is `x >= t'` for some `t'`. Where they fall, as a batch norm
with a negative scale does, the comparison turns round. A `Threshold` cannot say that, so binary
weights next to it are negated in those channels, which costs nothing at run time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.monotone import exact_slopes, least_passing
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.rewriter import Rewriter, as_pass
from popcnn.graph.tensor import BINARY, FLOAT32, Array, TensorType
from popcnn.graph.weights import Weights
from popcnn.transforms.ranges import magnitudes
from popcnn.transforms.tables import next_up, per_channel


def fold_into_threshold(graph: Graph) -> Graph:
    """Folds a batch norm, an activation or the pixels' normalisation into the next threshold."""
    rewriter, bounds = Rewriter(graph), magnitudes(graph)
    for node in rewriter.visit():
        if isinstance(node.operation, ops.Threshold):
            _fold(rewriter, node, bounds)
    return rewriter.finish()


def _fold(rewriter: Rewriter, threshold: Node, bounds: Mapping[str, float]) -> None:
    graph = rewriter.original
    source, steps, slopes = _monotone_steps_before(graph, threshold)
    if (cast := graph.producers.get(source)) and isinstance(cast.operation, ops.AsFloat):
        (integers,) = cast.operands
        if graph.types[integers].format.is_int32:
            source, steps = integers, [cast, *steps]
    is_finite = math.isfinite(bounds[threshold.operands[0]])
    # Infinity times 0 is NaN, so a flat channel's bit is monotone only for finite values.
    if not steps or not (is_finite or slopes.all()):
        return

    # The search is over ranks: an integer is its own, and floats are counted from 0 in order.
    if graph.types[source].format == FLOAT32:
        value_of, last_rank = _float_of_rank, int(np.float32(bounds[source]).view(np.int32))
    elif bounds[source] < EXACT_IN_FLOAT32:  # thresholds are float32
        value_of, last_rank = _integer_of_rank, int(bounds[source])
    else:
        return

    # Where the bit falls as x rises, the search is over -x: the bit is `-x >= t`.
    falls = slopes < 0
    direction, vector = np.where(falls, -1, 1), TensorType(FLOAT32, falls.shape)

    def passes(ranks: Array) -> Array:
        x = value_of(ranks * direction)[None]
        for node in (*steps, threshold):
            x = node.operation.evaluate([x], vector).astype(np.float32)
        return np.asarray(x[0] > 0)

    last_ranks = np.full(len(falls), last_rank)
    ranks = least_passing(passes, -last_ranks, last_ranks)
    if np.isnan(value_of(ranks)).any():
        return  # not even infinity passes, and no threshold says that

    if falls.any():
        is_private = all(graph.only_reader(node.operands[0]) for node in (*steps, threshold))
        if is_private and ops.is_conv(rewriter.operation(source), BINARY):
            _negate_weights(rewriter, source, falls[:, None, None, None])  # its sums are now -x
        elif is_finite and _readers_can_negate(graph, threshold.name):
            # `-x >= t` is the opposite of `x >= 1 - t`, in ranks. NaN would fail both tests.
            ranks = np.where(falls, 1 - ranks, ranks)
            _negate_in_readers(rewriter, threshold.name, falls)
        else:
            return
    rewriter.define(threshold.name, ops.Threshold(value_of(ranks)), source)


def _integer_of_rank(ranks: Array) -> Array:
    return ranks.astype(np.float32)


def _float_of_rank(ranks: Array) -> Array:
    """A positive float's bits, read as an integer, count the floats below it."""
    sizes = np.abs(ranks).astype(np.int32).view(np.float32)
    return np.where(ranks < 0, -sizes, sizes)


@as_pass
def quantize_before_pools(rewriter: Rewriter, node: Node) -> None:
    """Moves a threshold or a quantizer, with the steps that lead to it, before a max pool.

    A pool ends its stage, so they would otherwise be a stage of their own. This is for recognition,
    which need not keep what NaN gives. `pool_last` must, and so seldom applies to float inputs.
    """
    graph, quantizer = rewriter.original, node.operation
    if not isinstance(quantizer, ops.Threshold | ops.Quantize):
        return
    before = graph.producers.get(node.operands[0])
    counts = [before] if before and isinstance(before.operation, ops.MultiThreshold) else []
    source, steps, slopes = _monotone_steps_before(graph, counts[0] if counts else node)
    steps += counts
    pool = graph.producers.get(source)
    if not (pool and isinstance(pool.operation, ops.MaxPool)):
        return
    # If others need the pooled floats too, one stage does both only where windows do not overlap.
    is_private = all(graph.only_reader(each.name) for each in (pool, *steps))
    if not is_private and pool.operation.window.stride != pool.operation.window.size:
        return
    last: list[ops.Operation] = [quantizer]
    if (falls := slopes < 0).any():
        if not (isinstance(quantizer, ops.Threshold) and _readers_can_negate(graph, node.name)):
            return
        # There the bit is set if no value in the window fails, so the failures are pooled.
        last = threshold_steps(quantizer.levels, falls)
        _negate_in_readers(rewriter, node.name, falls)
    operations = [*(step.operation for step in steps), *last, pool.operation]
    rewriter.define_chain(node.name, operations, *pool.operands)


def threshold_steps(thresholds: Array, opposite: Array) -> list[ops.Operation]:
    """They give +1 for `x >= threshold`, but in the `opposite` channels for `x < threshold`."""
    if not opposite.any():
        return [ops.Threshold(thresholds)]
    signs = per_channel(np.where(opposite, -1, 1), len(thresholds))
    negation = ops.Affine(signs, np.zeros_like(signs))
    return [negation, ops.Threshold(np.where(opposite, next_up(-thresholds), thresholds))]


def _monotone_steps_before(graph: Graph, last: Node) -> tuple[str, list[Node], Array]:
    """Where the exact monotone steps up to `last` begin, those steps, and each channel's slope."""
    source, steps = last.operands[0], []
    slopes = np.ones(graph.types[source].channels)
    while node := graph.producers.get(source):
        if (own := exact_slopes(node.operation)) is None:
            break
        source, slopes = node.operands[0], slopes * own
        steps.append(node)
    return source, steps[::-1], slopes


def _readers_can_negate(graph: Graph, name: str) -> bool:
    """Whether all who read this binary tensor could take some of its channels negated."""
    # A +1 or -1 in the padding would not be negated with the map.
    return name not in graph.outputs and all(
        ops.is_conv(reader, BINARY) and not reader.pad_value and reader.groups == 1
        for reader in (node.operation for node in graph.readers[name])
    )


def _negate_in_readers(rewriter: Rewriter, name: str, channels: Array) -> None:
    for reader in rewriter.original.readers[name]:
        _negate_weights(rewriter, reader.name, channels)


def _negate_weights(rewriter: Rewriter, name: str, where: Array) -> None:
    """`where` lines up with the binary weights: (out, height, width, in)."""
    node = rewriter.nodes[name]
    assert isinstance(node.operation, ops.Conv)
    weights = Weights.of(node.operation.weights.positive() ^ where)
    rewriter.define(name, replace(node.operation, weights=weights), *node.operands)
