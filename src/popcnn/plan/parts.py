"""Concatenations, slices and upsamplings cost no stage: they are lists of parts.

The stage that computes a value also stores it into each tensor that it is a part of.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from popcnn import limits
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import AsFloat, Concatenate, Rearrange, Slice, Upsample
from popcnn.graph.rewriter import Rewriter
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


def without_last_reshapes(graph: Graph) -> Graph:
    """The caller's array holds a tensor's values in the same order, whatever its shape."""

    def stored(name: str) -> str:
        node = graph.producers[name]
        source = node.operands[0]
        match node.operation:
            case Rearrange(lengths=(length,), strides=(1,)) if length == graph.types[source].size:
                if source in graph.producers and not parts_of(node, graph.types, {}):
                    return source
        return name

    outputs = tuple(map(stored, graph.outputs))
    return graph if outputs == graph.outputs else replace(graph, outputs=outputs)


def copy_inputs_into_parts(graph: Graph) -> Graph:
    """A part is stored by the stage that computes it, and no stage computes an input."""
    rewriter = Rewriter(graph)
    copy_of = functools.cache(lambda name: rewriter.add(f"{name}.copy", AsFloat(), name))
    for node in rewriter.visit():
        if graph.inputs.keys() & node.operands and parts_of(node, graph.types, {}):
            operands = (copy_of(x) if x in graph.inputs else x for x in node.operands)
            rewriter.define(node.name, node.operation, *operands)
    return rewriter.finish()
