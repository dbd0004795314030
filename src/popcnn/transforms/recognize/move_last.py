"""Reshapes and pads go behind the element-wise steps that follow them.

The steps then join the stage before. The reshape meets its inverse or a dense layer, and the pad a
window, so that neither costs a stage.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Add, Conv, Rearrange, Resample
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.transforms.optimize.constants import constants_of, with_constants
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.padding import margins
from popcnn.transforms.recognize.steps import is_step, is_uniform, spread, tabulate


def move_last(graph: Graph) -> Graph:
    draft = Draft(graph)
    for node in draft.visit():
        first = draft.nodes.get(node.operands[0])
        if is_step(node, draft.types):
            _step_first(draft, node)
        elif first and isinstance(first.operation, Rearrange):
            _take_in(draft, node, first.operation, first.operands[0])
    return draft.finish()


def _step_first(draft: Draft, step: Node) -> None:
    moves = [draft.nodes[name] for name in step.operands if name in draft.nodes]
    sources = [move.operands[0] for move in moves]
    if len(moves) < len(step.operands) or len({draft.types[name] for name in sources}) > 1:
        return
    source = draft.types[sources[0]]
    move = _pad_after(step, moves, source) or _rearrange_after(draft, step, moves, source)
    if move is None:
        return
    operation = step.operation
    if source.channels != draft.types[step.name].channels:
        operation = with_constants(operation, lambda values: spread(values[0], source.channels))
        operation = Add(source.channels) if isinstance(operation, Add) else operation
    early = draft.add(f"{step.name}.early", operation, *sources)
    _step_first(draft, draft.nodes[early])
    draft.define(step.name, move, early)


def _pad_after(step: Node, moves: list[Node], source: TensorType) -> Resample | None:
    pads = [move.operation for move in moves if isinstance(move.operation, Resample)]
    places = {(pad.axis, margins(pad, source)) for pad in pads}
    if len(pads) < len(moves) or len(places) > 1 or margins(pads[0], source) is None:
        return None
    fill = tabulate(step.operation, *(np.full((1, 1), pad.fill, np.float32) for pad in pads))
    if not (is_uniform(fill) and np.isfinite(fill).all()):
        return None
    return replace(pads[0], fill=float(fill[0, 0]))


def _rearrange_after(
    draft: Draft, step: Node, moves: list[Node], source: TensorType
) -> Rearrange | None:
    move, result = moves[0].operation, draft.types[step.name]
    if not isinstance(move, Rearrange) or source.size != result.size:
        return None
    if not all(
        isinstance(x.operation, Rearrange) and vars(x.operation) == vars(move) for x in moves
    ):
        return None
    if moves[0].operands[0] not in draft.nodes and len(result.shape) > 1:
        return None  # an input has no stage to join, and only a flatten is sure to vanish
    keeps_channels = _only_reshapes(move, source) and source.channels == result.channels
    return move if keeps_channels or all(map(is_uniform, constants_of(step.operation))) else None


def _take_in(draft: Draft, node: Node, move: Rearrange, name: str) -> None:
    source, moved = draft.types[name], draft.types[node.operands[0]]
    match node.operation:
        case Rearrange(shape) as second if _only_reshapes(second, moved):
            if _only_reshapes(move, source) and source == TensorType(FLOAT32, shape):
                draft.alias(node.name, name)
            else:
                draft.define(node.name, replace(move, shape=shape), name)
        case Conv(weights, None) as dense if source.size == moved.size:
            order = move.sources().reshape(-1)

            def unmoved(filters: Array) -> Array:
                rows = np.moveaxis(filters, -1, 1).reshape(len(filters), -1)[:, np.argsort(order)]
                return np.moveaxis(rows.reshape(len(rows), -1, *source.extent), 1, -1)

            if np.bincount(order).max() == 1:
                draft.define(node.name, replace(dense, weights=weights.rearranged(unmoved)), name)


def _only_reshapes(move: Rearrange, source: TensorType) -> bool:
    expected = 1
    for length, stride in zip(reversed(move.lengths), reversed(move.strides), strict=True):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return expected == source.size and not move.offset
