"""Which values a tensor can take, from the monotone steps that lead to it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from popcnn.graph.monotone import is_monotone, least_passing
from popcnn.graph.operations import Conv, MaxPool, Operation
from popcnn.graph.tensor import BINARY, FLOAT32, Array
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.padding import is_padded
from popcnn.transforms.recognize.stairs import Stair
from popcnn.transforms.recognize.steps import next_up, tabulate


@dataclass(frozen=True, eq=False)
class Ancestry:
    """Each of a tensor's values is `steps` of one of the values of `root` in the same channel."""

    root: str
    steps: tuple[Operation, ...]
    integers: range | None  # all that the root can hold, unless it holds floats
    pooled: bool  # whether that value may lie at another place

    def results(self, table: Array) -> Array:
        table = table.astype(np.float32)
        for step in self.steps:
            table = tabulate(step, table)
        return table

    def limits(self) -> tuple[Array, Array]:
        """Each channel's least and greatest value."""
        ends = (self.integers[0], self.integers[-1]) if self.integers else (-math.inf, math.inf)
        results = self.results(np.array(ends)[:, None])
        unknown = np.isnan(results).any(axis=0)
        return (
            np.where(unknown, -np.inf, results.min(axis=0)),
            np.where(unknown, np.inf, results.max(axis=0)),
        )

    def crossings(self, edges: Array) -> tuple[Array, Array]:
        """Whether each channel rises, and how many root integers fall short of each edge."""
        assert self.integers
        first, last, stride = self.integers[0], self.integers[-1], self.integers.step
        ends = self.results(np.array([[first], [last]]))
        rises = ends[1] >= ends[0]

        def passes(ranks: Array) -> Array:
            roots = np.where(rises, first + ranks * stride, last - ranks * stride)
            return np.asarray(self.results(roots) >= edges)

        low = np.zeros(np.broadcast_shapes(edges.shape, rises.shape), np.int64)
        return rises, least_passing(passes, low, low + len(self.integers) - 1)


def ancestry(draft: Draft, name: str) -> Ancestry:
    steps: list[Operation] = []
    pooled = False
    while draft.types[name].format == FLOAT32 and (node := draft.nodes.get(name)):
        if isinstance(node.operation, MaxPool):
            pooled = True
        elif is_monotone(node.operation):
            steps.insert(0, node.operation)
        else:
            break
        name = node.operands[0]
    return Ancestry(name, tuple(steps), _integers(draft, name), pooled)


def without_unreachable_levels(draft: Draft, stair: Stair) -> Stair:
    """A staircase of three levels loses one that no channel reaches, as a sign may lose its 0."""
    if len(stair.values) != 3:
        return stair
    origin = ancestry(draft, stair.source)
    if origin.integers:
        _, counts = origin.crossings(stair.edges)
        if (counts[0] == counts[1]).all():
            return stair.joining(1, 2)
    low, high = origin.limits()
    if (low >= stair.edges[0]).all():
        return stair.joining(0, 1)
    if (next_up(high) <= stair.edges[1]).all():
        return stair.joining(2, 1)
    return stair


def _integers(draft: Draft, name: str) -> range | None:
    tensor = draft.types[name]
    if not tensor.format.is_integer:
        return None
    step, conv = tensor.format.step, draft.operation(name)
    # A sum of n bits has the parity of n. Zeros in the padding change n by whole taps.
    if isinstance(conv, Conv) and draft.types[draft.nodes[name].operands[0]].format == BINARY:
        keeps_parity = (
            conv.pad_value or not is_padded(conv.window) or conv.weights.shape[-1] % 2 == 0
        )
        step = 2 if keeps_parity else 1
    return range(tensor.format.low, tensor.format.high + 1, step)
