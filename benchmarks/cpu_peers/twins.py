"""A binary network's float32 twin in ONNX: the same shapes, with bias and ReLU."""

from __future__ import annotations

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.cpu_peers.onnx_export import geometry
from benchmarks.networks import Arrays, SeededNetwork
from popcnn.formats.sbnn.architecture import Layer
from popcnn.graph.window import Window


def twin(network: SeededNetwork) -> bytes:
    graph = _Twin()
    x, saved = "x", None
    for layer, arrays in network:
        x = graph.product(x, layer, arrays)
        if layer.shortcut:
            x = graph.add_shortcut(x, saved, layer)
        if arrays.thresholds is not None:
            x = graph.node("Relu", x)
        if layer.saves_shortcut:
            saved = (x, layer.channels)
        if layer.pool:
            x = graph.max_pool(x, layer.pool)
    return graph.model(network.input_shape, x).SerializeToString()


class _Twin:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._names = (f"t{number}" for number in itertools.count())

    def node(self, kind: str, *operands: str | np.ndarray, **attributes) -> str:
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self._nodes.append(helper.make_node(kind, inputs, [next(self._names)], **attributes))
        return self._nodes[-1].output[0]

    def product(self, x: str, layer: Layer, arrays: Arrays) -> str:
        # He's scale, or less where a shortcut adds to the sums.
        size = np.float32(((0.5 if layer.shortcut else 2) / layer.fan_in) ** 0.5)
        weights = arrays.weights * size
        bias = np.random.default_rng(0).uniform(-0.4, 0.4, layer.channels).astype(np.float32) * size
        if layer.window:
            return self.node("Conv", x, weights, bias, **geometry(layer.window))
        if len(layer.input_shape) == 3:
            x = self.node("Flatten", x)
        return self.node("Gemm", x, weights, bias, transB=1)

    def add_shortcut(self, x: str, saved: tuple[str, int], layer: Layer) -> str:
        shortcut, channels = saved
        if layer.shortcut.pool:
            shortcut = self.max_pool(shortcut, layer.shortcut.pool)
        if channels < layer.channels:
            pads = np.array([0, 0, 0, 0, 0, layer.channels - channels, 0, 0])
            shortcut = self.node("Pad", shortcut, pads, mode="constant")  # pnnx needs the mode
        return self.node("Add", x, shortcut)

    def max_pool(self, x: str, window: Window) -> str:
        return self.node("MaxPool", x, **geometry(window))

    def model(self, input_shape: tuple[int, ...], output: str) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *input_shape])
        y = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", "classes"])
        graph = helper.make_graph(self._nodes, "twin", [x], [y], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _constant(self, array: np.ndarray) -> str:
        self._constants.append(numpy_helper.from_array(array, next(self._names)))
        return self._constants[-1].name
