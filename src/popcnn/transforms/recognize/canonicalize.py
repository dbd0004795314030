"""Passes that bring the different spellings of a layer to one form, before it is recognised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.rewriter import Rewriter, as_pass, drop_unused
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.graph.window import Pair
from popcnn.transforms.tables import constants_of, is_uniform, per_channel, tabulate, with_constants

_Term = tuple[str, int]  # a tensor in a sum, and its sign


def canonicalize(graph: Graph) -> Graph:
    for apply in (share_repeats, drop_unused, cancel_straight_through, select_as_clip, move_last):
        graph = apply(graph)
    return graph


def is_elementwise(node: Node, types: Mapping[str, TensorType]) -> bool:
    """Whether each result depends only on the float operands at its own place."""
    result, operation = types[node.name], node.operation
    if result.format != FLOAT32 or any(types[name] != result for name in node.operands):
        return False
    if isinstance(operation, ops.Add):
        return operation.channels == result.channels
    return isinstance(operation, ops.Elementwise | ops.AsFloat)


def constant_value(operation: ops.Operation | None) -> Array | None:
    """The value of each channel, if the operation ignores its operand."""
    if isinstance(operation, ops.Elementwise) and operation.expression.primitive == "constant":
        return np.asarray(operation.expression.value)
    return None


def share_repeats(graph: Graph) -> Graph:
    """Computes equal element-wise steps once, so that later rules see equal tensors as one."""
    rewriter = Rewriter(graph)
    first: dict[object, str] = {}
    for node in rewriter.visit():
        if is_elementwise(node, rewriter.types):
            fields = vars(node.operation).values()
            settings = tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in fields)
            earlier = first.setdefault((type(node.operation), settings, node.operands), node.name)
            if earlier != node.name:
                rewriter.alias(node.name, earlier)
    return rewriter.finish()


@as_pass
def cancel_straight_through(rewriter: Rewriter, node: Node) -> None:
    """`x + (y - x)`, in any order of its terms, is `y`. Training writes it to get x's gradient."""
    outer = _terms(rewriter, (node.name, 1))
    for bracket, (name, sign) in zip(outer, reversed(outer), strict=True):
        # Of the three terms, two must cancel, and the third be added.
        inner = _terms(rewriter, bracket)
        for term, (rest, rest_sign) in zip(inner, reversed(inner), strict=True):
            if term == (name, -sign) and rest_sign > 0:
                rewriter.alias(node.name, rest)
        if inner and inner[0] == (inner[1][0], -inner[1][1]) and sign > 0:  # y + (x - x)
            rewriter.alias(node.name, name)


def _terms(rewriter: Rewriter, term: _Term) -> list[_Term]:
    """The two terms of a sum or a difference, or none."""
    node, sign = rewriter.nodes.get(term[0]), term[1]
    if not (node and is_elementwise(node, rewriter.types)):
        return []
    match node.operation:
        case ops.Add() | ops.Combine("add"):
            return [_unnegated(rewriter, name, sign) for name in node.operands]
        case ops.Combine("subtract"):
            first, second = node.operands
            return [_unnegated(rewriter, first, sign), _unnegated(rewriter, second, -sign)]
    return []


def _unnegated(rewriter: Rewriter, name: str, sign: int) -> _Term:
    match rewriter.operation(name):
        case ops.Affine(scale, bias) if (scale == -1).all() and not bias.any():
            return rewriter.nodes[name].operands[0], -sign
    return name, sign


@as_pass
def select_as_clip(rewriter: Rewriter, node: Node) -> None:
    """`where(x > c, c, x)` is a clip, which later rules know to be monotone."""
    test = rewriter.nodes.get(node.operands[0])
    if not (test and isinstance(node.operation, ops.Select)):
        return
    comparison, x, (_, if_true, if_false) = test.operation, test.operands[0], node.operands
    if not isinstance(comparison, ops.WithConstant) or x not in (if_true, if_false):
        return
    limits = constant_value(rewriter.operation(if_false if if_true == x else if_true))
    if limits is None or comparison.function not in ("less", "less_equal"):
        return
    if not (np.array_equal(limits, comparison.values) and np.isfinite(limits).all()):
        return
    keeps_larger, limit = comparison.value_first == (if_true == x), float(limits[0])
    clip: ops.Operation = ops.Clip(limit, None) if keeps_larger else ops.Clip(None, limit)
    if not is_uniform(limits):
        clip = ops.WithConstant("maximum" if keeps_larger else "minimum", limits)
    rewriter.define(node.name, clip, x)


@as_pass
def move_last(rewriter: Rewriter, node: Node) -> None:
    """Puts reshapes and pads after the element-wise steps that follow them.

    The steps then join the stage before. A reshape meets its inverse or a dense layer, and a pad
    meets a convolution's window, so that neither costs a stage.
    """
    before = rewriter.nodes.get(node.operands[0])
    if is_elementwise(node, rewriter.types):
        _swap_with_move(rewriter, node)
    elif before and isinstance(before.operation, ops.Rearrange):
        _absorb_rearrange(rewriter, node, before.operation, before.operands[0])


def _swap_with_move(rewriter: Rewriter, step: Node) -> None:
    """`step(move(x))` becomes `move(step(x))`, if all its operands were moved alike."""
    moves = [rewriter.nodes[name] for name in step.operands if name in rewriter.nodes]
    sources = [move.operands[0] for move in moves]
    if len(moves) < len(step.operands) or len({rewriter.types[name] for name in sources}) > 1:
        return
    source = rewriter.types[sources[0]]
    move = _pad_after(step, moves, source) or _rearrange_after(rewriter, step, moves, source)
    if move is None:
        return
    operation, channels = step.operation, source.channels
    if channels != rewriter.types[step.name].channels:
        operation = with_constants(operation, lambda values: per_channel(values[0], channels))
        operation = ops.Add(channels) if isinstance(operation, ops.Add) else operation
    early = rewriter.add(f"{step.name}.early", operation, *sources)
    _swap_with_move(rewriter, rewriter.nodes[early])
    rewriter.define(step.name, move, early)


def _pad_after(step: Node, moves: list[Node], source: TensorType) -> ops.Resample | None:
    """The same pad, with the step's result for its fill."""
    pads = [move.operation for move in moves if isinstance(move.operation, ops.Resample)]
    places = {(pad.axis, pad_widths(pad, source)) for pad in pads}
    if len(pads) < len(moves) or len(places) > 1 or pad_widths(pads[0], source) is None:
        return None
    fill = tabulate(step.operation, *(np.full((1, 1), pad.fill, np.float32) for pad in pads))
    if not (is_uniform(fill) and np.isfinite(fill).all()):
        return None
    return replace(pads[0], fill=float(fill[0, 0]))


def _rearrange_after(
    rewriter: Rewriter, step: Node, moves: list[Node], source: TensorType
) -> ops.Rearrange | None:
    move, result = moves[0].operation, rewriter.types[step.name]
    if not isinstance(move, ops.Rearrange) or source.size != result.size:
        return None
    if not all(
        isinstance(x.operation, ops.Rearrange) and vars(x.operation) == vars(move) for x in moves
    ):
        return None
    if moves[0].operands[0] not in rewriter.nodes and len(result.shape) > 1:
        return None  # an input has no stage to join, and only a flatten is sure to vanish
    keeps_channels = _only_reshapes(move, source) and source.channels == result.channels
    return move if keeps_channels or all(map(is_uniform, constants_of(step.operation))) else None


def _absorb_rearrange(rewriter: Rewriter, node: Node, move: ops.Rearrange, name: str) -> None:
    """A reshape or a dense layer of `move(name)` reads `name` itself."""
    source, moved = rewriter.types[name], rewriter.types[node.operands[0]]
    match node.operation:
        case ops.Rearrange(shape) as second if _only_reshapes(second, moved):
            if _only_reshapes(move, source) and source == TensorType(FLOAT32, shape):
                rewriter.alias(node.name, name)
            else:
                rewriter.define(node.name, replace(move, shape=shape), name)
        case ops.Conv(weights, None) as dense if source.size == moved.size:
            order = move.sources().reshape(-1)

            def unmoved(filters: Array) -> Array:
                rows = np.moveaxis(filters, -1, 1).reshape(len(filters), -1)[:, np.argsort(order)]
                return np.moveaxis(rows.reshape(len(rows), -1, *source.extent), 1, -1)

            if np.bincount(order).max() == 1:  # it is a permutation
                dense = replace(dense, weights=weights.rearranged(unmoved))
                rewriter.define(node.name, dense, name)


def _only_reshapes(move: ops.Rearrange, source: TensorType) -> bool:
    expected = 1
    for length, stride in zip(reversed(move.lengths), reversed(move.strides), strict=True):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return expected == source.size and not move.offset


def pad_widths(operation: ops.Resample, source: TensorType) -> Pair | None:
    """How much it adds before and after, if it only pads rows or columns with a constant."""
    if operation.weights is not None or operation.axis == 0 or operation.positions.shape[1] != 1:
        return None
    positions, length = operation.positions[:, 0], source.shape[operation.axis]
    before = int((positions != OUTSIDE).argmax())
    after = len(positions) - before - length
    if after < 0:
        return None
    padded = np.pad(np.arange(length), (before, after), constant_values=OUTSIDE)
    return (before, after) if np.array_equal(positions, padded) else None
