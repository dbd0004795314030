"""The passes that a back end runs before it plans stages. Each keeps every output to the bit.

Most of them save a stage. A pool or a concatenation ends one, so work is moved before those, where
it joins the epilogue of the convolution that gives its input.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.monotone import never_falls
from popcnn.graph.operations.integers import MAX_BIAS, MAX_SHIFT
from popcnn.graph.rewriter import Rewriter, as_pass, drop_unused
from popcnn.graph.tensor import BINARY, FLOAT32, LARGEST_INTEGER, TensorType
from popcnn.graph.window import MAX_FUSED_TAPS
from popcnn.transforms.ranges import magnitudes
from popcnn.transforms.space_to_depth import fold_space_to_depth
from popcnn.transforms.tables import tabulate_steps, with_constants
from popcnn.transforms.thresholds import fold_into_threshold

# More work can follow these in their stage.
_TAKES_AN_EPILOGUE = (ops.Conv, ops.Elementwise, ops.Quantize, ops.Add)


def optimize(graph: Graph) -> Graph:
    """Runs `PASSES`, which are listed at the end."""
    for apply in PASSES:
        graph = apply(graph)
    return graph


@as_pass
def drop_identities(rewriter: Rewriter, node: Node) -> None:
    """Reads past the layers that change nothing, such as a 1x1 pool. Outputs among them stay."""
    operation, source = node.operation, node.operands[0]
    only_copies = isinstance(operation, ops.AsFloat | ops.Concatenate | ops.Slice | ops.Upsample)
    pools_one_pixel = isinstance(operation, ops.Pool) and operation.window.size == (1, 1)
    if (only_copies or pools_one_pixel) and rewriter.types[node.name] == rewriter.types[source]:
        rewriter.redirect(node.name, source)


@as_pass
def rescale_pixels(rewriter: Rewriter, node: Node) -> None:
    """Gives integer arithmetic the pixels themselves, where floats would only lead back to them."""
    second = rewriter.nodes.get(node.operands[0])
    first = rewriter.nodes.get(second.operands[0]) if second else None
    if not (first and second and rewriter.original.is_pixels(first.operands[0])):
        return
    match first.operation, second.operation, node.operation:
        case ops.Normalize(), ops.Quantize(), ops.Rescale() | ops.Conv():
            every_pixel = np.arange(256)[:, None]
            with np.errstate(all="ignore"):
                results = tabulate_steps([first.operation, second.operation], every_pixel)
            if (results == every_pixel).all():
                rewriter.define(node.name, node.operation, *first.operands)


def bound_truncation(graph: Graph) -> Graph:
    """Tightens the bound of a shortcut that comes from pixels, so that it is stored narrow."""
    rewriter, bounds = Rewriter(graph), magnitudes(graph)
    for node in rewriter.visit():
        bound = bounds[node.operands[0]]
        if isinstance(node.operation, ops.Truncate) and bound < node.operation.bound:
            rewriter.define(node.name, ops.Truncate(math.ceil(bound)), *node.operands)
    return rewriter.finish()


def pool_last(graph: Graph) -> Graph:
    """Scales, activates or quantises before a max pool, if the largest value stays the largest."""
    rewriter, bounds = Rewriter(graph), magnitudes(graph)
    for node in rewriter.visit():
        source = node.operands[0]
        pools = _max_pools_up_to(rewriter, source)
        if pools and _commutes_with_maximum(node.operation, graph.types[source], bounds[source]):
            # The names stay in their order, so the last tensor is still the node's own.
            source = pools[0].operands[0]
            for old, new in zip([*pools, node], [node, *pools], strict=True):
                source = rewriter.define(old.name, new.operation, source)
    return rewriter.finish()


def _max_pools_up_to(rewriter: Rewriter, name: str) -> list[Node]:
    """The max pools in a row that end with `name`, as far as each has only one reader."""
    pools = []
    while isinstance(rewriter.operation(name), ops.MaxPool) and rewriter.original.only_reader(name):
        pools.append(rewriter.nodes[name])
        name = pools[-1].operands[0]
    return pools[::-1]


def _commutes_with_maximum(operation: ops.Operation, source: TensorType, bound: float) -> bool:
    match operation:
        case ops.Threshold() | ops.Quantize():
            return math.isfinite(bound)  # a NaN wins its window, but would lose once quantised
        case ops.AsFloat():
            return source.format == BINARY
        case ops.Elementwise() if source.format != FLOAT32:
            return False  # integers are cheaper to pool
    return never_falls(operation)


@as_pass
def drop_saturated_clips(rewriter: Rewriter, node: Node) -> None:
    """Quantises past a ReLU or another clip whose limits give the first and the last level."""
    if not isinstance(node.operation, ops.Quantize):
        return
    steps, clip = [node], rewriter.nodes.get(node.operands[0])
    if clip and isinstance(clip.operation, ops.WithConstant) and never_falls(clip.operation):
        if not rewriter.original.only_reader(clip.name):
            return
        steps, clip = [clip, node], rewriter.nodes.get(clip.operands[0])
    # Under another reader the clip stays, and its operand might have to be stored as well.
    if clip and isinstance(clip.operation, ops.Clip) and rewriter.original.only_reader(clip.name):
        ends, operations = np.array([[-np.inf], [np.inf]]), [step.operation for step in steps]
        with np.errstate(all="ignore"):
            clipped = tabulate_steps([clip.operation, *operations], ends)
            if (clipped == tabulate_steps(operations, ends)).all():
                rewriter.define(steps[0].name, steps[0].operation, *clip.operands)


@as_pass
def merge_rescales(rewriter: Rewriter, node: Node) -> None:
    """Makes one step of an integer rescaling and the ReLUs and roundings that follow it."""
    before = rewriter.nodes.get(node.operands[0])
    if (
        before
        and rewriter.original.only_reader(before.name)
        and isinstance(before.operation, ops.Rescale)
        and isinstance(node.operation, ops.Rescale)
        and (both := _merged(before.operation, node.operation))
    ):
        rewriter.define(node.name, both, *before.operands)


def _merged(first: ops.Rescale, second: ops.Rescale) -> ops.Rescale | None:
    """One step that does both, if the second rises and is the same in all channels.

    The first one's limits then pass through it, and `(v >> k) + b` is `(v + (b << k)) >> k`.
    """
    factor, bias = int(second.factors[0]), int(second.biases[0])
    if (second.factors != factor).any() or (second.biases != bias).any():
        return None
    if factor < 1 or (factor > 1 and first.shift):
        return None
    factors = first.factors.astype(object) * factor
    biases = first.biases.astype(object) * factor + (bias << first.shift)
    shift = first.shift + second.shift
    if abs(factors).max() > LARGEST_INTEGER or abs(biases).max() > MAX_BIAS or shift > MAX_SHIFT:
        return None
    low, high = (second.finish(limit * factor + bias) for limit in (first.low, first.high))
    tables = factors.astype(np.int32), biases.astype(np.int64)
    return ops.Rescale(*tables, shift, low, high, second.gives_bytes)


@as_pass
def concatenate_last(rewriter: Rewriter, node: Node) -> None:
    """Pools or activates the parts of a concatenation in their own stages, and then joins them."""
    joined = rewriter.nodes.get(node.operands[0])
    if not (
        joined
        and isinstance(joined.operation, ops.Concatenate)
        and _would_fuse(node, rewriter.types[joined.name])
        and all(isinstance(rewriter.operation(x), _TAKES_AN_EPILOGUE) for x in joined.operands)
    ):
        return
    edges = itertools.accumulate((rewriter.types[x].channels for x in joined.operands), initial=0)
    operations = [_for_channels(node.operation, *span) for span in itertools.pairwise(edges)]
    parts = [
        rewriter.add(f"{node.name}.part{number}", operations[number], part)
        for number, part in enumerate(joined.operands)
    ]
    rewriter.define(node.name, joined.operation, *parts)


def _would_fuse(node: Node, source: TensorType) -> bool:
    if isinstance(node.operation, ops.Pool):
        # Any other pool gets its own stage, and one stage is better than one for each part.
        window = node.operation.window
        return window.is_tiling and window.covers(source.extent) and window.taps <= MAX_FUSED_TAPS
    return isinstance(node.operation, ops.Elementwise | ops.Quantize) and len(node.operands) == 1


def _for_channels(operation: ops.Operation, start: int, stop: int) -> ops.Operation:
    return with_constants(operation, lambda values: values[..., start:stop])


@as_pass
def flatten_input(rewriter: Rewriter, node: Node) -> None:
    """Reads an input that is only binarised for a dense layer as a vector, in memory order.

    As a map, each pixel's one or three bits would take a whole word.
    """
    graph, dense, sign = rewriter.original, node.operation, rewriter.nodes.get(node.operands[0])
    if not (ops.is_conv(dense, BINARY) and dense.window is None):
        return
    if not (sign and isinstance(sign.operation, ops.Threshold) and graph.only_reader(sign.name)):
        return
    (name,) = sign.operands
    if not (name in graph.inputs and graph.only_reader(name)):
        return
    source, weights = graph.inputs[name], dense.weights
    pixels = source.size // source.channels
    if graph.is_pixels(name):  # channels last, as the weights are
        thresholds = np.tile(sign.operation.levels, pixels)
    else:
        thresholds = np.repeat(sign.operation.levels, pixels)
        weights = weights.rearranged(lambda filters: filters.transpose(0, 3, 1, 2))
    flat = replace(weights, shape=(weights.shape[0], 1, 1, source.size))
    rewriter.define_input(name, replace(source, shape=(source.size,)))
    rewriter.define(sign.name, ops.Threshold(thresholds), name)
    rewriter.define(node.name, ops.Conv(flat, None), sign.name)


PASSES = (
    drop_unused,
    drop_identities,
    fold_space_to_depth,
    rescale_pixels,
    bound_truncation,
    pool_last,  # in norm, pool, sign: the sign moves up to the norm
    fold_into_threshold,
    pool_last,  # in pool, norm, sign: the norm has gone, so the sign can move now
    fold_into_threshold,  # in scale, pool, norm, sign: the sign has only now reached the scale
    drop_saturated_clips,
    merge_rescales,
    concatenate_last,
    flatten_input,
)
