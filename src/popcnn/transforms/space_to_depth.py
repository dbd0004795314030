"""A convolution of a space-to-depth is a larger convolution of the map itself, with a stride.

    a b a b
    c d c d    ->  channels a, b, c, d  ->  3x3       is       6x6 with stride 2

YOLOv5's and YOLOX's first layers are written like that. The sums have the same terms.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.rewriter import Rewriter, as_pass
from popcnn.graph.tensor import Array, TensorType
from popcnn.graph.window import Pair, Window

_LARGEST_BLOCK = 4
_MOST_CHANNELS = 4  # with more, the copy costs little, and the smaller window has faster kernels


@as_pass
def fold_space_to_depth(rewriter: Rewriter, node: Node) -> None:
    conv, operand = node.operation, rewriter.nodes.get(node.operands[0])
    if not (isinstance(conv, ops.Conv) and conv.window and operand):
        return
    is_joined = isinstance(operand.operation, ops.Concatenate)
    parts = [rewriter.nodes.get(name) for name in operand.operands] if is_joined else [operand]
    moves = [part.operation for part in parts if part and isinstance(part.operation, ops.Rearrange)]
    sources = {part.operands[0] for part in parts if part}
    window = conv.window
    is_plain = conv.groups == 1 and window.dilation == (1, 1) and window.always_overlaps
    if not is_plain or max(window.stride) > 1 or len(moves) < len(parts) or len(sources) > 1:
        return
    source, result = rewriter.types[name := sources.pop()], rewriter.types[operand.name]
    block = source.extent[0] // result.extent[0]
    if (order := _order_of_channels(moves, source, result, block)) is None:
        return

    def spread(filters: Array) -> Array:
        count, height, width, _ = filters.shape
        blocks = filters[..., order].reshape(count, height, width, -1, block, block)
        return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(count, height * block, width * block, -1)

    def scaled(pair: Pair) -> Pair:
        return pair[0] * block, pair[1] * block

    sides = window.size, window.stride, window.pad_before, window.pad_after
    larger = replace(
        conv, weights=conv.weights.rearranged(spread), window=Window(*map(scaled, sides))
    )
    rewriter.define(node.name, larger, name)


def _order_of_channels(
    moves: list[ops.Rearrange], source: TensorType, result: TensorType, block: int
) -> Array | None:
    """If it is a space-to-depth, its channel for each channel, row and column of a block."""
    if not (1 < block <= _LARGEST_BLOCK and len(source.shape) == len(result.shape) == 3):
        return None
    channels, (height, width) = source.channels, result.extent
    is_whole = source.size == result.size and source.extent == (height * block, width * block)
    if not is_whole or channels > _MOST_CHANNELS:
        return None
    numbers = np.arange(source.size).reshape(channels, height, block, width, block)
    wanted = numbers.transpose(0, 2, 4, 1, 3).reshape(result.shape)
    actual = np.concatenate([move.sources() for move in moves])
    order: Array = np.argsort(actual[:, 0, 0])
    return order if np.array_equal(actual[order], wanted) else None
