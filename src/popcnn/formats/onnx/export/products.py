"""Convolutions, dense layers and pools."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.formats.onnx.export.writer import EXACT_IN_FLOAT32, Value, Writer
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, Array
from popcnn.graph.window import Window

_UNSIGNED_ZERO = 128


def conv(w: Writer, op: ops.Conv, x: Value) -> Value:
    return {BINARY: _binary_conv, INT8: _int8_conv, FLOAT32: _float_conv}[op.weights.format](
        w, op, x
    )


def _binary_conv(w: Writer, op: ops.Conv, x: Value) -> Value:
    x, window = w.cast(x), op.window
    if op.zero:
        x = w.node("Sub", x, w.constant(op.zero))
    if op.pad_value and window and any(window.pad_before + window.pad_after):
        pads = w.constant([0, 0, *window.pad_before, 0, 0, *window.pad_after], np.int64)
        x = w.node("Pad", x, pads, w.constant(op.pad_value))
        window = replace(window, pad_before=(0, 0), pad_after=(0, 0))
    return _signed_sums(w, x, op.weights.values(), window, op.groups)


def _float_conv(w: Writer, op: ops.Conv, x: Value) -> Value:
    weights = w.constant(_filters(op.weights.values(), op.window), role="weights")
    return _product(w, x, [weights, w.constant(op.bias, role="bias")], op.window, op.groups)


def _int8_conv(w: Writer, op: ops.Conv, x: Value) -> Value:
    # With signed weights, ONNX Runtime's AVX2 kernels saturate pairs of products at 16 bits.
    unsigned = _filters(op.weights.values(), op.window).view(np.uint8) ^ _UNSIGNED_ZERO
    weights = w.constant(unsigned if op.window else unsigned.T, np.uint8, "weights")
    zeros = [w.constant(zero, np.uint8, "zero") for zero in (op.zero, _UNSIGNED_ZERO)]
    if op.window is None:
        return w.node("MatMulInteger", _rows(w, x), weights, *zeros, dtype=np.int32)
    geometry = _filter_geometry(op.window, op.groups)
    return w.node("ConvInteger", x, weights, *zeros, dtype=np.int32, **geometry)


def max_pool(w: Writer, op: ops.MaxPool, x: Value) -> Value:
    if w.result.format.is_int32:  # MaxPool takes no int32
        x = w.cast(x, np.float32 if w.result.bound <= EXACT_IN_FLOAT32 else np.float64)
    return w.node("MaxPool", x, **_geometry(_trimmed(w, op.window)))


def mean_pool(w: Writer, op: ops.MeanPool, x: Value) -> Value:
    window = op.window if op.counts_padding else _trimmed(w, op.window)
    if window.size == w.operands[0].extent and not any(window.pad_before + window.pad_after):
        return w.node("GlobalAveragePool", x)
    return w.node("AveragePool", x, count_include_pad=int(op.counts_padding), **_geometry(window))


def _signed_sums(w: Writer, x: Value, signs: Array, window: Window | None, groups: int) -> Value:
    weights = w.cast(w.constant(_filters(signs, window), np.int8, "weights"))
    sums = _product(w, x, [weights], window, groups)
    # Round changes no exact sum. It keeps a runtime from folding later floats into the product,
    # and mends the last bits where one convolves by Winograd's method or an FFT.
    is_exposed = w.result.format.is_int32 and not _only_signed_or_scaled(w.graph, w.layer)
    return w.node("Round", sums) if is_exposed else sums


def _only_signed_or_scaled(graph: Graph, sums: str) -> bool:
    """Whether the sums, pooled or added or as they are, end in layers that need no Round."""
    integers = {sums}
    for node in graph.nodes:
        if integers.isdisjoint(node.operands):
            continue
        if graph.types[node.name].format.is_int32:
            integers.add(node.name)
        elif not isinstance(node.operation, ops.Threshold | ops.Affine | ops.Normalize):
            return False
    return integers.isdisjoint(graph.outputs)


def _product(
    w: Writer, x: Value, parameters: list[Value], window: Window | None, groups: int
) -> Value:
    if window is None:
        return w.node("Gemm", _rows(w, x), *parameters, transB=1)
    return w.node("Conv", x, *parameters, **_filter_geometry(window, groups))


def _filters(weights: Array, window: Window | None) -> Array:
    """(out, in, height, width); or for a dense layer, rows in the order that Flatten gives."""
    filters = np.moveaxis(weights, -1, 1)
    return filters if window else filters.reshape(len(filters), -1)


def _rows(w: Writer, x: Value) -> Value:
    return x if len(w.operands[0].shape) == 1 else w.node("Flatten", x, axis=1)


def _geometry(window: Window) -> dict[str, Any]:
    pads = [*window.pad_before, *window.pad_after]
    return {"kernel_shape": window.size, "strides": window.stride, "pads": pads}


def _filter_geometry(window: Window, groups: int) -> dict[str, Any]:
    return {**_geometry(window), "dilations": window.dilation, "group": groups}


def _trimmed(w: Writer, window: Window) -> Window:
    """The same pool, less the taps that only ever meet padding: runtimes visit them all."""
    lengths, counts = np.array(w.operands[0].extent), np.array(w.result.extent)
    before = np.maximum(window.pad_before - (counts - 1) * window.stride, 0)
    after = np.maximum(np.subtract(window.size, window.pad_before) - lengths, 0)
    kept = window.size - before - after
    # No window reaches more padding than this, and ONNX Runtime refuses more.
    reached = np.minimum(window.pad_after - after, kept - 1)
    size, pad_before, pad_after = (
        (int(pair[0]), int(pair[1])) for pair in (kept, window.pad_before - before, reached)
    )
    return Window(size, window.stride, pad_before, pad_after)
