"""Where the order of rounding must stay the source's."""

from __future__ import annotations

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import BINARY, FLOAT32
from popcnn.transforms.recognize.steps import COMPARISONS, ROUNDINGS

_SHORT_FRACTION = 2**8  # a product of integer sums with a scale of so few digits is exact


def sensitive_tensors(graph: Graph) -> set[str]:
    """Those that the source defines to the bit, and that a sign or a quantiser then decides on.

    Such values often lie exactly on an edge. After a float sum, whose order no format fixes, they
    do so only by chance.
    """
    blurred: set[str] = set()
    for node in graph.nodes:
        if graph.types[node.name].format == FLOAT32 and (
            _sums_floats(graph, node) or blurred.intersection(node.operands)
        ):
            blurred.add(node.name)
    sensitive: set[str] = set()
    for node in reversed(graph.nodes):
        if _decides(node.operation) or node.name in sensitive:
            floats = (x for x in node.operands if graph.types[x].format == FLOAT32)
            sensitive.update(set(floats) - blurred)
    return sensitive


def _sums_floats(graph: Graph, node: Node) -> bool:
    """Whether the source's sum rounds. Its weights' scale is in the `Affine` behind the sums."""
    summed = graph.producers.get(node.operands[0])
    if isinstance(node.operation, ops.Affine) and summed:
        is_sum = ops.is_conv(summed.operation, BINARY)
        if is_sum or graph.types[summed.name].format.is_int32:
            return bool((np.frexp(node.operation.scale)[0] * _SHORT_FRACTION % 1).any())
    return isinstance(node.operation, ops.Softmax) or ops.is_conv(node.operation, FLOAT32)


def _decides(operation: ops.Operation) -> bool:
    match operation:
        case ops.Activation(function):
            return function in (*ROUNDINGS, "sign")
        case ops.WithConstant(function) | ops.Combine(function):
            return function in COMPARISONS
    return isinstance(
        operation, ops.Threshold | ops.Quantize | ops.Truncate | ops.TopK | ops.Select
    )
