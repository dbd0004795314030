"""The binary network itself, on OpenVINO's `BinaryConvolution`. It gives popcnn's logits."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset1 as op

from benchmarks.networks import Arrays, SeededNetwork
from popcnn.formats.sbnn.architecture import Layer
from popcnn.graph.window import Window

# `FakeQuantize` tests `>`. Sums are multiples of 1/64, so this much lower is the same as `>=`.
_BELOW = 1 / 256


def binary_network(network: SeededNetwork, batch: int) -> ov.Model:
    source = op.parameter([batch, *network.input_shape], np.float32)
    x, saved = source, None
    for layer, arrays in network:
        if layer.window is None and len(layer.input_shape) == 3:
            x = op.reshape(x, np.array([batch, -1, 1, 1]), False)
        if layer.window is None and arrays.reads_input:
            x = _sign(x, np.zeros(layer.fan_in))
        elif layer.window is None and len(layer.input_shape) == 3:
            x = _sign(x, np.full(layer.fan_in, 0.5))  # a reshape cannot carry packed bits
        x = _product(x, layer, arrays)
        if layer.shortcut:
            x = op.add(x, _shortcut(saved, layer))
        if layer.saves_shortcut:
            saved = _truncate(x) if arrays.reads_input else x
        if arrays.thresholds is None:
            x = op.add(op.multiply(x, _per_channel(arrays.scales)), _per_channel(arrays.biases))
            break
        # Its pools do not take bits, and pooling the sums first gives the same ones.
        x = _sign(_max_pool(x, layer.pool) if layer.pool else x, arrays.thresholds)
    return ov.Model([op.reshape(x, np.array([batch, -1]), False)], [source])


def binary_layers(network: SeededNetwork) -> list[Layer]:
    return [layer for layer, arrays in network if not (arrays.reads_input and layer.window)]


def is_supported(network: SeededNetwork) -> bool:
    """The weights are packed with no gaps, which gives right answers only for whole bytes a tap."""
    depths = [x.input_shape[0] if x.window else x.fan_in for x in binary_layers(network)]
    return all(depth % 8 == 0 for depth in depths)


def _product(x: ov.Node, layer: Layer, arrays: Arrays) -> ov.Node:
    window = layer.window or Window((1, 1))
    weights = arrays.weights.reshape(layer.channels, -1, *window.size)
    geometry = (list(window.stride), list(window.pad_before), list(window.pad_after), [1, 1])
    if layer.window and arrays.reads_input:
        return op.convolution(x, op.constant(weights.astype(np.float32)), *geometry)
    packed = ov.Tensor(ov.Type.u1, ov.Shape(weights.shape))
    packed.data.view(np.uint8)[:] = np.packbits(weights > 0, axis=None, bitorder="little")
    return op.binary_convolution(x, ov.op.Constant(packed), *geometry, "xnor-popcount", 0.0)


def _sign(x: ov.Node, thresholds: np.ndarray) -> ov.Node:
    """1 for +1 and 0 for -1, which is what `BinaryConvolution` reads."""
    level = _per_channel(thresholds - _BELOW)
    return op.fake_quantize(x, level, level, _per_channel([0]), _per_channel([1]), 2)


def _shortcut(saved: ov.Node, layer: Layer) -> ov.Node:
    x = _max_pool(saved, layer.shortcut.pool) if layer.shortcut.pool else saved
    missing = layer.channels - layer.shortcut.channels
    if not missing:
        return x
    return op.pad(x, np.zeros(4, np.int64), np.array([0, missing, 0, 0]), "constant")


def _truncate(x: ov.Node) -> ov.Node:
    return op.multiply(op.sign(x), op.floor(op.absolute(x)))


def _max_pool(x: ov.Node, window: Window) -> ov.Node:
    pads = (list(window.pad_before), list(window.pad_after))
    return op.max_pool(x, list(window.stride), *pads, list(window.size))


def _per_channel(values) -> ov.Node:
    return op.constant(np.asarray(values, np.float32).reshape(1, -1, 1, 1))
