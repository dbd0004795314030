"""SBNN networks: an architecture in TOML, and weights as flat text.

A layer's result has the layer's name, such as `conv3`. The values inside it are, in order:

    conv3.sums       the convolution's result
    conv3.total      with the shortcut added
    conv1.shortcut   the first layer's sums as integers, if it saves them
    conv3.pooled     what it saved, pooled for a later layer
    conv3.bits       the threshold's result, if a pool follows
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from popcnn.errors import naming
from popcnn.formats import Progress
from popcnn.formats.sbnn.architecture import Architecture, Layer, Output, read_architecture
from popcnn.formats.sbnn.weights import Parameters, read_parameters
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.network import Network
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.graph.weights import Weights

# The six networks of the SBNN paper (Li et al., SC'19).
NAMED_NETWORKS = {
    path.stem: path for path in sorted(Path(__file__).with_name("networks").glob("*.toml"))
}


def read_sbnn(toml: Path, weights: Path, progress: Progress | None = None) -> Network:
    architecture = read_architecture(toml)
    parameters = read_parameters(architecture.layers, weights, progress)
    with naming(toml):
        return assemble(architecture, parameters)


def assemble(architecture: Architecture, parameters: Sequence[Parameters]) -> Network:
    nodes: dict[str, Node] = {}

    def add(name: str, operation: ops.Operation, *operands: str) -> str:
        nodes.setdefault(name, Node(name, operation, operands))
        return name

    x = saved = "input"
    for layer, own in zip(architecture.layers, parameters, strict=True):
        name, first, filters = layer.name, layer is architecture.layers[0], own.filters
        if first and layer.window is None:
            x = add("input.bits", ops.Threshold(np.zeros(layer.input_shape[0], np.float32)), x)
            # The network's input is flattened as it lies in memory, in C, H, W order.
            count, height, width, depth = filters.shape
            signs = filters.positive().reshape(count, depth, height, width)
            filters = Weights.of(signs.transpose(0, 2, 3, 1))
        x = add(f"{name}.sums", ops.Conv(filters, layer.window), x)
        if shortcut := layer.shortcut:
            added = saved
            if shortcut.pool:
                added = add(f"{shortcut.source}.pooled", ops.MaxPool(shortcut.pool), saved)
            x = add(f"{name}.total", ops.Add(shortcut.channels), x, added)
        if layer.saves_shortcut:
            saved = add(f"{name}.shortcut", ops.Truncate(), x) if first else x
        x = add(f"{name}.bits" if layer.pool else name, _activation(layer, own), x)
        if layer.pool:
            x = add(name, ops.MaxPool(layer.pool), x)
    inputs = {"input": TensorType(FLOAT32, architecture.input_shape)}
    graph = Graph(inputs, tuple(nodes.values()), (x,))
    return Network(graph, architecture.preprocessing, architecture.labels)


def _activation(layer: Layer, own: Parameters) -> ops.Operation:
    if not isinstance(layer.options, Output):
        return ops.Threshold(own.vectors["thresholds"])
    if layer.options.scale_bias:
        return ops.Affine(own.vectors["scales"], own.vectors["biases"])
    return ops.Affine(np.ones(layer.channels, np.float32), np.zeros(layer.channels, np.float32))
