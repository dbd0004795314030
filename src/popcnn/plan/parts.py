"""Concatenations, slices and upsamplings cost no stage: they are lists of parts.

The stage that computes a value also stores it into each tensor that it is a part of.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from popcnn import limits
from popcnn.graph.graph import Node
from popcnn.graph.operations import Concatenate, Rearrange, Slice, Upsample
from popcnn.graph.tensor import TensorType
from popcnn.graph.window import Pair


@dataclass(frozen=True)
class Part:
    """`count` channels of a value, from `first` on, are a tensor's from `offset` on.

    Each pixel of the value fills a block of `repeat` pixels.
    """

    value: str
    first: int
    count: int
    offset: int = 0
    repeat: Pair = (1, 1)


def parts_of(
    node: Node, types: Mapping[str, TensorType], known: Mapping[str, list[Part]]
) -> list[Part] | None:
    """The parts of a node's result, given those of earlier nodes; None if it must be computed."""
    operands = [known.get(name, [Part(name, 0, types[name].channels)]) for name in node.operands]
    source = types[node.operands[0]]
    match node.operation:
        case Concatenate():
            limits.JOINED_TENSORS.require(sum(map(len, operands)), f"layer {node.name!r}")
            return list(_joined(operands))
        case Slice(start, stop):
            return list(_sliced(operands[0], start, stop))
        case Upsample((down, across)):
            return [
                replace(part, repeat=(part.repeat[0] * down, part.repeat[1] * across))
                for part in operands[0]
            ]
        case Rearrange(lengths=(_,), strides=(1,), offset=0):
            result = types[node.name]
            if (result.channels, result.extent) == (source.channels, source.extent):
                return operands[0]
    return None


def _joined(operands: list[list[Part]]) -> Iterator[Part]:
    offset = 0
    for parts in operands:
        for part in parts:
            yield replace(part, offset=offset)
            offset += part.count


def _sliced(parts: list[Part], start: int, stop: int) -> Iterator[Part]:
    for part in parts:
        low, high = max(part.offset, start), min(part.offset + part.count, stop)
        if low < high:
            first = part.first + low - part.offset
            yield replace(part, first=first, count=high - low, offset=low - start)
