"""Writes int8 layers in the QDQ form, which other runtimes recognise and run as int8.

    QuantizeLinear -> DequantizeLinear -> Conv -> QuantizeLinear
                        int8 weights and an int32 bias, each behind a DequantizeLinear

popcnn rounds once, after a layer's shortcut and activation. ONNX Runtime has an int8 kernel only
for a convolution whose own result is rounded, so `as_qdq` adds that rounding where it is harmless.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from popcnn.formats.onnx.export.emitters import filter_geometry, onnx_filters
from popcnn.formats.onnx.export.writer import Value, Writer
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node, unused_name
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import FLOAT32, INT8, UINT8, Array, TensorType
from popcnn.graph.weights import Weights
from popcnn.transforms.rounding import ByteGrid
from popcnn.transforms.tables import is_uniform

Emitter = Callable[[Writer, Value], Value]

_LOW_BIT_WEIGHT = 64  # a layer with no weight this large was trained on few bits, and stays exact
_LARGEST_BIAS = 2**30  # in steps of the sums
_LEAST_STEP = 1e-30
_COARSEST = 3  # an added rounding's step, as a multiple of that of the rounding which follows
# Values from a millionth to a million, on which the steps after a layer are tried.
_PER_DOUBLING = 8
_SIZES = 2 ** np.arange(-20, 20, 1 / _PER_DOUBLING, dtype=np.float32)
_PROBES = np.concatenate([-_SIZES[::-1], _SIZES])[:, None]


def as_qdq(graph: Graph) -> tuple[Graph, Mapping[str, Emitter]]:
    """The graph with float convolutions between roundings, and what writes those nodes."""
    # A level of a few bits is too large for a rounded bias to move, so such a model stays exact.
    if any(x.format.is_unsigned and x.format.is_few_bit for x in graph.types.values()):
        return graph, {}
    rewriter = Rewriter(graph)
    layers: dict[str, Emitter] = {}
    for node in rewriter.visit():
        if layer := _Layer.ending_at(node, graph):
            layers |= _define_layer(rewriter, node.name, layer)
    if not layers:
        return graph, {}
    graph, roundings = rewriter.finish(), dict[str, Emitter]()
    for node in graph.nodes:
        if isinstance(op := node.operation, ops.Quantize):
            roundings[node.name] = partial(_quantize, op)
        elif isinstance(op, ops.Normalize) and graph.types[node.operands[0]].format.is_unsigned:
            zero = op.mean[0]
            if (op.mean == zero).all() and zero in range(UINT8.high + 1):
                roundings[node.name] = partial(_dequantize, op)
    return graph, roundings | layers


@dataclass(frozen=True)
class _Layer:
    source: str
    conv: ops.Conv
    scaling: ops.Affine

    @classmethod
    def ending_at(cls, node: Node, graph: Graph) -> _Layer | None:
        sums = graph.producers.get(node.operands[0])
        if not (isinstance(node.operation, ops.Affine) and sums and graph.only_reader(sums.name)):
            return None
        (source, *_), conv = sums.operands, sums.operation
        if not (ops.is_conv(conv, INT8) and graph.types[source].format.is_unsigned):
            return None
        weights = conv.weights.values()
        is_low_bit = max(int(weights.max()), -int(weights.min())) < _LOW_BIT_WEIGHT
        return None if is_low_bit else cls(source, conv, node.operation)

    def times(self, factors: Array) -> _Layer:
        scale, bias = (np.float32(x * factors) for x in (self.scaling.scale, self.scaling.bias))
        return replace(self, scaling=ops.Affine(np.asarray(scale), np.asarray(bias)))


def _define_layer(rewriter: Rewriter, name: str, layer: _Layer) -> dict[str, Emitter]:
    graph, channels = rewriter.original, rewriter.types[name].channels
    reader = graph.only_reader(name)
    if reader and _is_relu(reader.operation):
        reader = graph.only_reader(reader.name)
    if reader and (factors := _channel_factors(reader, graph)) is not None:
        # A ReLU passes positive factors, so the filters can take them in.
        rewriter.redirect(reader.name, reader.operands[0])
        return _define_conv(rewriter, name, layer.times(factors))
    is_rounded = reader and isinstance(reader.operation, ops.Quantize)
    if is_rounded or (grid := _harmless_grid(graph, name)) is None:
        return _define_conv(rewriter, name, layer)

    steps, is_shared = grid.step, is_uniform(grid.step)
    exact = unused_name(f"{name}.exact", graph.types)
    emitters = _define_conv(rewriter, exact, layer if is_shared else layer.times(1 / steps))
    rounding = ops.Quantize(float(1 / steps[0]) if is_shared else 1.0, grid.zero)
    levels = rewriter.add(f"{name}.rounded", rounding, exact)
    dequantizer = ops.Normalize.of(grid.zero, _step_of(rounding) if is_shared else steps, channels)
    rewriter.define(name, dequantizer, levels)
    return emitters


def _define_conv(rewriter: Rewriter, name: str, layer: _Layer) -> dict[str, Emitter]:
    conv, scale, bias = layer.conv, layer.scaling.scale, layer.scaling.bias
    # The bias is in steps of the sums, so a filter that it dwarfs gets a coarser step.
    least = np.maximum(np.abs(bias) / _LARGEST_BIAS, _LEAST_STEP)
    steps = np.copysign(np.maximum(np.abs(scale), least), scale)
    weights = np.rint(conv.weights.values() * (scale / steps)[:, None, None, None])
    # Any step of the input gives the same products. Runtimes expect that of its rounding.
    producer = rewriter.nodes.get(layer.source)
    while producer and isinstance(producer.operation, ops.DATA_MOVEMENT):
        producer = rewriter.nodes.get(producer.operands[0])
    rounding = producer.operation if producer else None
    step = _step_of(rounding) if isinstance(rounding, ops.Quantize) else np.float32(1)

    dequantizer = ops.Normalize.of(conv.zero, step, rewriter.types[layer.source].channels)
    source = rewriter.add(f"{name}.input", dequantizer, layer.source)
    floats = Weights.of((weights * (steps / step)[:, None, None, None]).astype(np.float32))
    rewriter.define(name, ops.Conv(floats, conv.window, conv.groups, bias), source)
    integers = replace(conv, weights=Weights.of(weights.astype(np.int8)))
    return {
        source: partial(_dequantize if conv.window else _dequantize_rows, dequantizer),
        name: partial(_conv, integers, np.rint(bias / steps), steps / step, step),
    }


def _is_relu(operation: ops.Operation) -> bool:
    return isinstance(operation, ops.Clip) and (operation.low, operation.high) == (0, None)


def _channel_factors(node: Node, graph: Graph) -> Array | None:
    """Those of the node that gives each channel its own step before a rounding."""
    op, reader = node.operation, graph.only_reader(node.name)
    if not (isinstance(op, ops.WithConstant) and op.function == "multiply" and reader):
        return None
    return op.values if isinstance(reader.operation, ops.Quantize) and op.values.min() > 0 else None


def _harmless_grid(graph: Graph, name: str) -> ByteGrid | None:
    """With a step for each channel, for all values that later roundings tell apart.

    None if a float reader sees the values, or if the steps would add much noise to those.
    """
    channels = graph.types[name].channels
    low, high, finest = np.zeros(channels), np.zeros(channels), np.full(channels, np.inf)
    for shortcut in (0, UINT8.high):
        tables = _levels_by_probe(graph, name, shortcut)
        if tables is None:
            return None
        for levels in tables:
            changes = np.diff(levels, axis=0) != 0
            if changes[0].any() or changes[-1].any():
                return None
            low = np.minimum(low, np.where(changes, _PROBES[:-1], 0).min(axis=0))
            high = np.maximum(high, np.where(changes, _PROBES[1:], 0).max(axis=0))
            # The least that one level stands for, over any doubling of the probes.
            rises, runs = (abs(x[_PER_DOUBLING:] - x[:-_PER_DOUBLING]) for x in (levels, _PROBES))
            finest = np.minimum(finest, (runs / np.maximum(rises - 1, _LEAST_STEP)).min(axis=0))
    grid = ByteGrid.by_channel(low, high, _SIZES[0])
    return grid if np.sqrt(np.mean((grid.step / finest) ** 2)) <= _COARSEST else None


def _levels_by_probe(graph: Graph, name: str, shortcut: int) -> list[Array] | None:
    """What each rounding after a tensor gives for `_PROBES`, with any shortcuts at that level."""
    tensor = graph.types[name]
    row, probes = TensorType(FLOAT32, tensor.shape[:1]), np.tile(_PROBES, tensor.channels)
    tables, results = {name: probes}, []

    def table_of(operand: str) -> Array | None:
        node = graph.producers.get(operand)
        if operand in tables or node is None:
            return tables.get(operand)
        is_shortcut = isinstance(node.operation, ops.Normalize) and graph.types[operand] == tensor
        if is_shortcut and graph.types[node.operands[0]].format.is_unsigned:
            return node.operation.evaluate([np.full_like(probes, shortcut)], row)
        return None

    for node in graph.nodes:
        if tables.keys().isdisjoint(node.operands):
            continue
        operands = [x for x in map(table_of, node.operands) if x is not None]
        takes_shortcut = isinstance(node.operation, ops.Add) and len(operands) == 2
        is_pointwise = isinstance(node.operation, ops.Elementwise | ops.Quantize)
        if not (takes_shortcut or (is_pointwise and tables.keys() >= set(node.operands))):
            return None
        with np.errstate(all="ignore"):
            result = node.operation.evaluate(operands, row)
        if isinstance(node.operation, ops.Quantize):
            results.append(result)
        else:
            tables[node.name] = result
    return results if results and tables.keys().isdisjoint(graph.outputs) else None


def _step_of(rounding: ops.Quantize) -> np.float32:
    return np.float32(1 / rounding.factor)


def _quantize(op: ops.Quantize, w: Writer, x: Value) -> Value:
    if op.high < UINT8.high:
        x = w.node("Min", x, w.constant((op.high - op.zero) * _step_of(op)))
    step, zero = w.constant(_step_of(op), role="step"), w.constant(op.zero, np.uint8, "zero")
    return w.node("QuantizeLinear", x, step, zero)


def _dequantize(op: ops.Normalize, w: Writer, x: Value) -> Value:
    is_shared = is_uniform(op.scale)
    step = w.constant(op.scale[0] if is_shared else 1, role="step")
    zero = w.constant(op.mean[0], np.uint8, "zero")
    y = w.node("DequantizeLinear", x, step, zero, dtype=step.dtype)
    return y if is_shared else w.node("Mul", y, w.along_axis(op.scale, role="steps"))


def _dequantize_rows(op: ops.Normalize, w: Writer, x: Value) -> Value:
    """A runtime finds no int8 layer if anything lies between this and its Gemm."""
    return _dequantize(op, w, x if len(w.result.shape) == 1 else w.node("Flatten", x, axis=1))


def _conv(
    op: ops.Conv, bias: Array, steps: Array, input_step: np.float32, w: Writer, x: Value
) -> Value:
    def by_filter(values: Value, scales: Array) -> Value:
        zeros = w.constant(np.zeros(len(scales)), values.dtype, "zeros")
        inputs = values, w.constant(scales, role="steps"), zeros
        return w.node("DequantizeLinear", *inputs, dtype=np.float32, axis=0)

    filters = w.constant(onnx_filters(op.weights.values(), op.window), np.int8, "weights")
    biases = w.constant(bias, np.int32, "bias")
    parameters = [by_filter(filters, steps), by_filter(biases, steps * input_step)]
    if op.window is None:
        return w.node("Gemm", x, *parameters, transB=1)
    return w.node("Conv", x, *parameters, **filter_geometry(op.window, op.groups))
