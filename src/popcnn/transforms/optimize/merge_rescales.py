from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Rescale
from popcnn.graph.operations.integers import MAX_BIAS, MAX_SHIFT
from popcnn.graph.tensor import LARGEST_INTEGER


def merge_rescales(graph: Graph) -> Graph:
    """Makes one step of an integer rescaling and the ReLUs and roundings that follow it."""
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        before = nodes.get(node.operands[0])
        if (
            before
            and graph.only_reader(before.name)
            and isinstance(before.operation, Rescale)
            and isinstance(node.operation, Rescale)
            and (both := _merged(before.operation, node.operation))
        ):
            node = Node(node.name, both, nodes.pop(before.name).operands)
        nodes[node.name] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _merged(first: Rescale, second: Rescale) -> Rescale | None:
    """A rising step takes the limits before it along, and `(v >> k) + b` is `v + (b << k) >> k`."""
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
    return Rescale(*tables, shift, low, high, second.gives_bytes)
