"""Gives +-1 filters to the int8 or float kernels, where a device's binary ones cannot take them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Affine, AsFloat, Conv, Operation, Quantize, Truncate
from popcnn.graph.operations.products import SignsAsBytes, SignsAsFloats
from popcnn.graph.tensor import Kind

# Whether a device runs this grouped or dilated convolution of bits on its binary kernels.
RunsBinary = Callable[[Conv], bool]


def widen_signs(graph: Graph, runs_binary: RunsBinary) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        conv = node.operation
        if not isinstance(conv, Conv) or (conv.groups == 1 and conv.window.dilation == (1, 1)):
            nodes.append(node)
        elif (kind := graph.types[node.operands[0]].kind) is not Kind.BITS:
            weights = conv.weights.values().astype(np.float32)
            product = SignsAsFloats(weights, np.zeros(len(weights), "f"), conv.window, conv.groups)
            nodes += _chain(graph, node, [product] if kind is Kind.FLOAT else [AsFloat(), product])
        else:
            nodes += [node] if runs_binary(conv) else _chain(graph, node, _on_bytes(conv))
    return replace(graph, nodes=tuple(nodes))


def _on_bytes(conv: Conv) -> list[Operation]:
    """Bits become bytes 0 and 2. The padding is the zero point, so that is `1 + pad_value`."""
    weights = conv.weights.values().astype(np.int8)
    product = SignsAsBytes(weights, 1 + conv.pad_value, conv.window, conv.groups)
    steps: list[Operation] = [AsFloat(), Quantize(1.0, 1), product]
    if conv.pad_value:
        totals = conv.pad_value * weights.sum(axis=(1, 2, 3), dtype=np.float32)
        steps += [Affine(np.ones_like(totals), totals), Truncate(weights[0].size)]
    return steps


def _chain(graph: Graph, node: Node, steps: list[Operation]) -> list[Node]:
    inner = [graph.unused_name(f"{node.name}.{number}") for number in range(len(steps) - 1)]
    names = [*node.operands, *inner, node.name]
    return [Node(names[i + 1], step, (names[i],)) for i, step in enumerate(steps)]
