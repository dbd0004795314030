"""`TopK` as a source for the epilogue. A first pass over the tile ranks each pixel's channels.

A channel's key is its value, as an integer of the same order, above the complement of its number.
So no two keys are equal, and the largest comes first.
"""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu.access import Access, Pixel
from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.epilogue import Source
from popcnn.backends.cpu.ir import I32, I64, Index, Value, minimum
from popcnn.backends.cpu.layouts import WORD, number_type
from popcnn.backends.cpu.routines import PixelNotes
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.graph.graph import Node
from popcnn.graph.operations import TopK

_LOW_HALF = 2**32 - 1
_BELOW_ALL_KEYS = -(2**63)


def ranked(
    scope: Scope, access: Access, node: Node, top: TopK, tiling: Tiling, images: Index
) -> Source:
    code, name = scope.code, node.operands[0]
    tensor, element = access.types[name], number_type(access.types[node.name])
    heaps = PixelNotes(scope, tiling, top.count * I64.size)
    with heaps.pixels(images, tensor.extent) as pixel:
        heap = heaps.of(pixel)
        with code.loop(0, top.count) as rank:
            (heap + rank * I64.size).store(code.value(_BELOW_ALL_KEYS, I64))
        with code.loop(0, tensor.channels) as channel:
            key = _key(access.read_one(name, pixel, channel).lane(0), code.value(channel, I64))
            with code.when(key > heap.item(0)):
                _replace_least(heap, top.count, key)
        with code.loop(1, top.count) as done:  # the least goes last, again and again
            left = top.count - done
            least = heap.item(0)
            _replace_least(heap, left, heap.item(left))
            (heap + left * I64.size).store(least)

    def source(pixel: Pixel, word: Word) -> dict[str, Value]:
        lanes = scope.scratch(WORD * element.size)
        with code.loop(0, word.count) as lane:
            channel = (heaps.of(pixel).item(word.channel + lane) & _LOW_HALF) ^ _LOW_HALF
            value = channel.to(element) if top.numbers else access.read_one(name, pixel, channel)
            (lanes + lane * element.size).store(value)
        return {node.name: lanes.load(element * word.count).resize(word.lanes)}

    return source


def _key(x: Value, channel: Value) -> Value:
    bits = x.equals(x).choose(x, -np.inf).view(I32)
    size = bits & 2**31 - 1
    return ((bits < 0).choose(0 - size, size).to(I64) << 32) | (channel ^ _LOW_HALF)


def _replace_least(heap: Value, count: Index, key: Value) -> None:
    """In a binary heap whose root is its least key."""
    code = heap.code
    hole = code.variable(0)
    with code.repeat() as again:
        again.set(0)
        left = hole.get() * 2 + 1
        with code.when(left < count):
            right = code.value(minimum(left + 1, count - 1), I64)
            child = (heap.item(right) < heap.item(left)).choose(right, left)
            with code.when(heap.item(child) < key):
                (heap + hole.get() * I64.size).store(heap.item(child))
                hole.set(child)
                again.set(1)
    (heap + hole.get() * I64.size).store(key)
