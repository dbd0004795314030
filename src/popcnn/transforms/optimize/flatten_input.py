from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph.graph import Graph
from popcnn.graph.operations import Conv, Threshold
from popcnn.graph.tensor import TensorType


def flatten_input(graph: Graph) -> Graph:
    """Reads an input that is only binarised for a dense layer as a vector, in memory order.

    As a map, each pixel's one or three bits would take a whole word.
    """
    for name, source in list(graph.inputs.items()):
        sign = graph.only_reader(name)
        dense = graph.only_reader(sign.name) if sign else None
        if not (sign and isinstance(sign.operation, Threshold)):
            continue
        if not (dense and isinstance(dense.operation, Conv) and not dense.operation.window):
            continue
        weights, pixels = dense.operation.weights, source.size // source.channels
        if graph.is_pixels(name):  # channels last, as the weights are
            levels = np.tile(sign.operation.levels, pixels)
        else:
            levels = np.repeat(sign.operation.levels, pixels)
            weights = weights.rearranged(lambda filters: filters.transpose(0, 3, 1, 2))
        flat = replace(weights, shape=(weights.shape[0], 1, 1, source.size))
        operations = {sign.name: Threshold(levels), dense.name: Conv(flat, None)}
        graph = Graph(
            {**graph.inputs, name: TensorType(source.format, (source.size,))},
            tuple(replace(n, operation=operations.get(n.name, n.operation)) for n in graph.nodes),
            graph.outputs,
        )
    return graph
