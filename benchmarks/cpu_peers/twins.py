"""A binary network's float32 and int8 twins in ONNX: the same shapes, with bias and ReLU."""

from __future__ import annotations

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.cpu_peers.onnx_export import geometry
from benchmarks.networks import Arrays, SeededNetwork
from popcnn.formats.sbnn.architecture import Layer
from popcnn.graph.window import Window

# Activations stay near 1, so one step size serves every int8 tensor.
_STEP = np.float32(1 / 16)
_WEIGHT_LEVEL = 32  # small enough that AVX2's 16-bit pair sums never saturate


def twin(network: SeededNetwork, int8: bool) -> bytes:
    """The int8 twin is in the QDQ form, which both peers fuse into integer kernels."""
    graph = _Twin(int8)
    x, saved = graph.quantised("x", signed=True), None
    for layer, arrays in network:
        is_last = arrays.thresholds is None
        x = graph.product(x, layer, arrays)
        if layer.shortcut:
            x = graph.add_shortcut(x, saved, layer)
        if not is_last:
            x = graph.quantised(graph.node("Relu", x))
        if layer.saves_shortcut:
            saved = (x, layer.channels)
        if layer.pool:
            x = graph.quantised(graph.max_pool(x, layer.pool))
    return graph.model(network.input_shape, x).SerializeToString()


class _Twin:
    def __init__(self, int8: bool) -> None:
        self._int8 = int8
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._names = (f"t{number}" for number in itertools.count())

    def node(self, kind: str, *operands: str | np.ndarray | np.generic, **attributes) -> str:
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self._nodes.append(helper.make_node(kind, inputs, [next(self._names)], **attributes))
        return self._nodes[-1].output[0]

    def quantised(self, x: str, signed: bool = False) -> str:
        if not self._int8:
            return x
        zero = np.uint8(128 if signed else 0)
        return self.node(
            "DequantizeLinear", self.node("QuantizeLinear", x, _STEP, zero), _STEP, zero
        )

    def product(self, x: str, layer: Layer, arrays: Arrays) -> str:
        # He's scale, or less where a shortcut adds to the sums.
        size = np.float32(((0.5 if layer.shortcut else 2) / layer.fan_in) ** 0.5)
        steps = np.random.default_rng(0).integers(-200, 200, layer.channels, np.int32)
        step = size / _WEIGHT_LEVEL
        if self._int8:
            levels = arrays.weights * np.int8(_WEIGHT_LEVEL)
            weights = self.node("DequantizeLinear", levels, step, np.int8(0))
            bias = self.node("DequantizeLinear", steps, step * _STEP, np.int32(0))
        else:
            weights, bias = arrays.weights * size, steps.astype(np.float32) * step * _STEP
        if layer.window:
            return self.node("Conv", x, weights, bias, **geometry(layer.window))
        if len(layer.input_shape) == 3:
            x = self.quantised(self.node("Flatten", x), signed=arrays.reads_input)
        return self.node("Gemm", x, weights, bias, transB=1)

    def add_shortcut(self, x: str, saved: tuple[str, int], layer: Layer) -> str:
        shortcut, channels = saved
        if layer.shortcut.pool:
            shortcut = self.quantised(self.max_pool(shortcut, layer.shortcut.pool))
        if channels < layer.channels:
            pads = np.array([0, 0, 0, 0, 0, layer.channels - channels, 0, 0])
            shortcut = self.quantised(self.node("Pad", shortcut, pads))
        return self.node("Add", self.quantised(x, signed=True), shortcut)

    def max_pool(self, x: str, window: Window) -> str:
        return self.node("MaxPool", x, **geometry(window))

    def model(self, input_shape: tuple[int, ...], output: str) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *input_shape])
        y = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", "classes"])
        graph = helper.make_graph(self._nodes, "twin", [x], [y], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _constant(self, array: np.ndarray | np.generic) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(array), next(self._names)))
        return self._constants[-1].name
