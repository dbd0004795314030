"""For each operation, the function that writes it as ONNX nodes.

An element-wise operation without a function of its own is written from its expression.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from popcnn.formats.onnx.export.writer import OPSET, Value, Writer
from popcnn.formats.onnx.operators.arithmetic import ACTIVATIONS
from popcnn.formats.onnx.patterns.detection import cell_constants
from popcnn.graph import expressions
from popcnn.graph import operations as ops
from popcnn.graph.expressions import Expression
from popcnn.graph.graph import Graph
from popcnn.graph.operations.heads import BOX_FIELDS
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8, Array
from popcnn.graph.window import Window

_ACTIVATIONS = {name: op for op, name in ACTIVATIONS.items() if onnx.defs.has(op, OPSET)}
# Each is x times these functions of x, applied in turn: the form that runtimes and `load` fuse.
_SELF_GATED = {"swish": ("Sigmoid",), "mish": ("Softplus", "Tanh")}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}
# The operator for each primitive of an expression.
PRIMITIVE_OPERATORS = {
    **_ACTIVATIONS,
    **_COMPARISONS,
    "negate": "Neg",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "fast_divide": "Div",
    "fast_exp": "Exp",
    "power": "Pow",
    "minimum": "Min",
    "at_most": "Min",
    "maximum": "Max",
    "at_least": "Max",
    "where": "Where",
}
_UNSIGNED_ZERO = 128
# A longer row is one reduction, which sums in the runtime's own order.
_MOST_SEPARATE_TAPS = 16
_BEFORE_THE_START = np.iinfo(np.int64).min  # as a Slice's end, where -1 would mean the last


@functools.singledispatch
def emit(op: ops.Operation, w: Writer, *operands: Value) -> Value:
    """Writes the nodes of the writer's current layer, and gives its result."""
    raise NotImplementedError(f"{type(op).__name__} has no ONNX form")


# Element-wise operations


@emit.register
def _from_expression(op: ops.Elementwise, w: Writer, *operands: Value) -> Value:
    def as_tensor(x: Value | Array | float) -> Value:
        if isinstance(x, Value):
            return x
        return w.along_axis(x) if isinstance(x, np.ndarray) else w.constant(x)

    def write(part: Expression, results: list[Any]) -> Any:
        match part.primitive, results:
            case "operand", _:
                return w.cast(operands[part.value])
            case "constant", _:
                return part.value  # it is written only if a node reads it
            case "where", [test, float(1), float(0)]:
                return w.cast(test)
        dtype = np.bool_ if part.primitive in _COMPARISONS else np.float32
        return w.node(PRIMITIVE_OPERATORS[part.primitive], *map(as_tensor, results), dtype=dtype)

    shape = w.result.shape
    operands = tuple(  # a gate, with one value a channel, needs the result's rank to broadcast
        x if len(source.shape) == len(shape) else w.reshape(x, [shape[0], *[1] * (len(shape) - 1)])
        for x, source in zip(operands, w.operands, strict=True)
    )
    expression = op.expression
    y = as_tensor(expressions.fold(expression, write))
    if expression.operands:
        return y
    # A lone constant or gate has met no node that broadcasts it.
    return w.node("Expand", y, w.node("Shape", operands[0], dtype=np.int64), dtype=y.dtype)


@emit.register
def _activation(op: ops.Activation, w: Writer, x: Value) -> Value:
    if op.function in _ACTIVATIONS:
        return w.node(_ACTIVATIONS[op.function], x)
    if op.function not in _SELF_GATED:
        return _from_expression(op, w, x)
    gate = x
    for operator in _SELF_GATED[op.function]:
        gate = w.node(operator, gate)
    return w.node("Mul", x, gate)


@emit.register
def _clip(op: ops.Clip, w: Writer, x: Value) -> Value:
    if op.low is not None and op.high is not None:
        return w.node("Clip", x, w.constant(op.low), w.constant(op.high))
    if op.low == 0:
        return w.node("Relu", x)
    # A Clip's missing limit is the largest float, which would make infinity finite.
    operator, limit = ("Min", op.high) if op.low is None else ("Max", op.low)
    return w.node(operator, x, w.constant(np.array(limit)))


@emit.register
def _leaky(op: ops.Leaky, w: Writer, x: Value) -> Value:
    if (op.slopes == op.slopes[0]).all():
        return w.node("LeakyRelu", x, alpha=float(op.slopes[0]))
    return w.node("PRelu", x, w.along_axis(op.slopes, role="slopes"))


@emit.register
def _affine(op: ops.Affine, w: Writer, x: Value) -> Value:
    # With the scale second, ONNX Runtime folds it into a Conv's filters, which rounds differently.
    scaled = w.node("Mul", w.along_axis(op.scale, role="scale"), w.cast(x))
    return w.node("Add", scaled, w.along_axis(op.bias, role="bias"))


@emit.register
def _normalize(op: ops.Normalize, w: Writer, x: Value) -> Value:
    centred = w.node("Sub", w.cast(x), w.along_axis(op.mean, role="mean"))
    return w.node("Mul", centred, w.along_axis(op.scale, role="scale"))


@emit.register
def _threshold(op: ops.Threshold, w: Writer, x: Value) -> Value:
    """Not ONNX's Sign, which gives 0 for 0."""
    levels, bound = op.levels, w.operands[0].bound
    if w.operands[0].format.is_int32:
        least = np.ceil(levels.astype(np.float64)).clip(-bound, bound + 1)
        # Halfway between two sums, the last bits of a runtime's convolution cannot matter.
        is_narrow = 2 * bound < EXACT_IN_FLOAT32
        levels = (least - 0.5).astype(np.float32) if is_narrow else least.astype(np.int32)
    x = w.cast(x, levels.dtype.type)
    reached = w.compare("GreaterOrEqual", x, w.along_axis(levels, role="levels"))
    return w.node("Where", reached, w.constant(1), w.constant(-1))


@emit.register
def _add(op: ops.Add, w: Writer, x: Value, shortcut: Value) -> Value:
    dtype = np.int32 if w.result.bound > EXACT_IN_FLOAT32 else np.float32
    x, shortcut = w.cast(x, dtype), w.cast(shortcut, dtype)
    if w.operands[1].channels > op.channels:
        shortcut = w.channels(shortcut, 0, op.channels)
    if w.result.channels == op.channels:
        return w.node("Add", x, shortcut)
    total = w.node("Add", w.channels(x, 0, op.channels), shortcut)
    return w.node("Concat", total, w.channels(x, op.channels, w.result.channels), axis=1)


@emit.register
def _truncate(op: ops.Truncate, w: Writer, x: Value) -> Value:
    number = w.node("Where", w.compare("Equal", x, x), x, w.constant(0))
    return w.cast(w.node("Clip", number, w.constant(-op.bound), w.constant(op.bound)), np.int32)


@emit.register
def _quantize(op: ops.Quantize, w: Writer, x: Value) -> Value:
    # QuantizeLinear divides by its scale, which rounds differently from this product.
    steps = w.node("Mul", x, w.constant(op.factor, role="factor"))
    if op.high < UINT8.high:
        steps = w.node("Min", steps, w.constant(op.high - op.zero))
    return w.node("QuantizeLinear", steps, w.constant(1), w.constant(op.zero, np.uint8, "zero"))


@emit.register
def _as_float(op: ops.AsFloat, w: Writer, x: Value) -> Value:
    return w.cast(x)


# Convolutions and pools


@emit.register
def _conv(op: ops.Conv, w: Writer, x: Value) -> Value:
    if op.weights.format == FLOAT32:
        return _float_conv(w, op, x)
    is_int8 = op.weights.format != BINARY and w.operands[0].format.is_unsigned
    return (_int8_conv if is_int8 else _binary_conv)(w, op, x)


def _binary_conv(w: Writer, op: ops.Conv, x: Value) -> Value:
    x, window = w.cast(x), op.window
    if op.zero:
        x = w.node("Sub", x, w.constant(op.zero))
    if op.pad_value and window and window.is_padded:
        pads = w.constant([0, 0, *window.pad_before, 0, 0, *window.pad_after], np.int64)
        x = w.node("Pad", x, pads, w.constant(op.pad_value))
        window = replace(window, pad_before=(0, 0), pad_after=(0, 0))
    weights = w.cast(w.constant(onnx_filters(op.weights.values(), window), np.int8, "weights"))
    sums = _conv_or_gemm(w, x, [weights], window, op.groups)
    # Round changes no exact sum. It keeps a runtime from folding later floats into the filters,
    # and mends the last bits where one convolves by Winograd's method or an FFT.
    is_exposed = w.result.format.is_int32 and not _only_thresholded_or_scaled(w.graph, w.layer)
    return w.node("Round", sums) if is_exposed else sums


def _only_thresholded_or_scaled(graph: Graph, sums: str) -> bool:
    """Whether the sums, after any pools and additions, go only to layers that need no Round."""
    integers = {sums}
    for node in graph.nodes:
        if integers.isdisjoint(node.operands):
            continue
        if graph.types[node.name].format.is_int32:
            integers.add(node.name)
        elif not isinstance(node.operation, ops.Threshold | ops.Affine | ops.Normalize):
            return False
    return integers.isdisjoint(graph.outputs)


def _float_conv(w: Writer, op: ops.Conv, x: Value) -> Value:
    weights = w.constant(onnx_filters(op.weights.values(), op.window), role="weights")
    return _conv_or_gemm(w, x, [weights, w.constant(op.bias, role="bias")], op.window, op.groups)


def _int8_conv(w: Writer, op: ops.Conv, x: Value) -> Value:
    # With signed weights, ONNX Runtime's AVX2 kernels saturate pairs of products at 16 bits.
    unsigned = onnx_filters(op.weights.values(), op.window).view(np.uint8) ^ _UNSIGNED_ZERO
    weights = w.constant(unsigned if op.window else unsigned.T, np.uint8, "weights")
    zeros = [w.constant(zero, np.uint8, "zero") for zero in (op.zero, _UNSIGNED_ZERO)]
    if op.window is None:
        return w.node("MatMulInteger", _rows(w, x), weights, *zeros, dtype=np.int32)
    geometry = filter_geometry(op.window, op.groups)
    return w.node("ConvInteger", x, weights, *zeros, dtype=np.int32, **geometry)


def _conv_or_gemm(
    w: Writer, x: Value, parameters: list[Value], window: Window | None, groups: int
) -> Value:
    if window is None:
        return w.node("Gemm", _rows(w, x), *parameters, transB=1)
    return w.node("Conv", x, *parameters, **filter_geometry(window, groups))


def onnx_filters(weights: Array, window: Window | None) -> Array:
    """(out, in, height, width); or for a dense layer, rows in the order that Flatten gives."""
    filters = np.moveaxis(weights, -1, 1)
    return filters if window else filters.reshape(len(filters), -1)


def _rows(w: Writer, x: Value) -> Value:
    return x if len(w.operands[0].shape) == 1 else w.node("Flatten", x, axis=1)


@emit.register
def _max_pool(op: ops.MaxPool, w: Writer, x: Value) -> Value:
    if w.result.format.is_int32:  # MaxPool takes no int32
        x = w.cast(x, np.float32 if w.result.bound <= EXACT_IN_FLOAT32 else np.float64)
    return w.node("MaxPool", x, **_geometry(_trimmed(w, op.window)))


@emit.register
def _mean_pool(op: ops.MeanPool, w: Writer, x: Value) -> Value:
    window = op.window if op.counts_padding else _trimmed(w, op.window)
    if window.size == w.operands[0].extent and not window.is_padded:
        return w.node("GlobalAveragePool", x)
    return w.node("AveragePool", x, count_include_pad=int(op.counts_padding), **_geometry(window))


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


def _geometry(window: Window) -> dict[str, Any]:
    pads = [*window.pad_before, *window.pad_after]
    return {"kernel_shape": window.size, "strides": window.stride, "pads": pads}


def filter_geometry(window: Window, groups: int) -> dict[str, Any]:
    return {**_geometry(window), "dilations": window.dilation, "group": groups}


# Fixed-point arithmetic, in int64


@emit.register
def _rescale(op: ops.Rescale, w: Writer, x: Value) -> Value:
    x, (least, most) = w.cast(x, np.int64), op.reach(w.operands[0])
    if (op.factors != 1).any():
        x = w.node("Mul", x, w.along_axis(op.factors.astype(np.int64), role="factors"))
    if op.biases.any():
        x = w.node("Add", x, w.along_axis(op.biases, role="biases"))
    x = _floor_divide(w, x, 1 << op.shift)
    if least >> op.shift < op.low:
        x = _saturate(w, x, "Less", op.low)
    if most >> op.shift > op.high:
        x = _saturate(w, x, "Greater", op.high)
    return w.cast(x, w.result.format.dtype.type)


@emit.register
def _integer_mean(op: ops.IntegerMean, w: Writer, x: Value) -> Value:
    x, window = w.cast(x, np.int64), op.window
    for axis in (0, 1):
        starts = np.arange(w.result.extent[axis]) * window.stride[axis]
        taps = w.moved("Gather", x, starts[:, None] + np.arange(window.size[axis]), axis=axis + 2)
        x = w.moved("ReduceSum", taps, [axis + 3], keepdims=0)
    x = w.node("Add", x, w.constant(window.taps // 2, np.int64))
    return w.cast(_floor_divide(w, x, window.taps), w.result.format.dtype.type)


def _floor_divide(w: Writer, x: Value, divisor: int) -> Value:
    """Div goes toward zero, but Mod has the sign of the divisor."""
    if divisor == 1:
        return x
    by = w.constant(divisor, np.int64, "divisor")
    return w.node("Div", w.node("Sub", x, w.node("Mod", x, by)), by)


def _saturate(w: Writer, x: Value, past: str, limit: int) -> Value:
    value = w.constant(limit, np.int64, "limit")
    return w.node("Where", w.compare(past, x, value), value, x)


# Data movement, as the plainest operators that do the same


@emit.register
def _concatenate(op: ops.Concatenate, w: Writer, *parts: Value) -> Value:
    return w.node("Concat", *parts, axis=1)


@emit.register
def _slice_channels(op: ops.Slice, w: Writer, x: Value) -> Value:
    return w.channels(x, op.start, op.stop)


@emit.register
def _upsample(op: ops.Upsample, w: Writer, x: Value) -> Value:
    return w.node(
        "Resize",
        x,
        None,
        w.constant([1, 1, *op.factor], role="scales"),
        dtype=x.dtype,
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@emit.register
def _rearrange(op: ops.Rearrange, w: Writer, x: Value) -> Value:
    return _as_transpose(w, op, x) or _as_slice(w, op, x) or _as_gather(w, op, x)


def _as_transpose(w: Writer, op: ops.Rearrange, x: Value) -> Value | None:
    source = w.operands[0].shape
    axes = [(stride, n) for stride, n in zip(op.strides, op.lengths, strict=True) if n > 1]
    in_memory = sorted(axes, reverse=True)
    view = tuple(n for _, n in in_memory)
    if math.prod(view) != math.prod(source) or any(
        stride != math.prod(view[axis + 1 :]) for axis, (stride, _) in enumerate(in_memory)
    ):
        return None
    if axes != in_memory:
        order = [0, *(1 + in_memory.index(axis) for axis in axes)]
        x = w.node("Transpose", x if view == source else w.reshape(x, view), perm=order)
        source = tuple(n for _, n in axes)
    return x if source == op.shape else w.reshape(x, op.shape)


def _as_slice(w: Writer, op: ops.Rearrange, x: Value) -> Value | None:
    source, sources = w.operands[0].shape, op.sources()
    if len(source) != len(op.shape):
        return None
    starts, lasts = (np.array(np.unravel_index(sources.flat[at], source)) for at in (0, -1))
    steps = (lasts - starts) // np.maximum(np.subtract(op.shape, 1), 1)
    steps[steps == 0] = 1
    ends = lasts + np.sign(steps)
    picked = np.ix_(*map(np.arange, starts, ends, steps))
    if not np.array_equal(np.ravel_multi_index(picked, source), sources):
        return None
    ends[ends < 0] = _BEFORE_THE_START
    return w.moved("Slice", x, starts, ends, 1 + np.arange(len(source)), steps)


def _as_gather(w: Writer, op: ops.Rearrange, x: Value) -> Value:
    sources = w.constant(op.sources(), np.int32, "sources")
    return w.node("Gather", w.node("Flatten", x, axis=1), sources, dtype=x.dtype, axis=1)


@emit.register
def _resample(op: ops.Resample, w: Writer, x: Value) -> Value:
    length, taps = w.operands[0].shape[op.axis], op.positions.shape[1]
    if op.weights is None and taps == 1 and (padded := _as_pad(w, op, x)):
        return padded
    if (op.positions == OUTSIDE).any():
        x = _pad(w, op, x, 0, 1, "constant")
    positions = np.where(op.positions == OUTSIDE, length, op.positions)
    if taps > _MOST_SEPARATE_TAPS:
        return _reduce_rows(w, op, w.moved("Gather", x, positions, axis=op.axis + 1))
    terms = [w.moved("Gather", x, column, axis=op.axis + 1) for column in positions.T]
    if op.weights is not None:
        terms = [
            w.node("Mul", term, w.along_axis(column, op.axis, "weights"))
            for term, column in zip(terms, op.weights.T, strict=True)
        ]
    return functools.reduce(
        functools.partial(w.node, "Max" if op.weights is None else "Add"), terms
    )


def _as_pad(w: Writer, op: ops.Resample, x: Value) -> Value | None:
    line, positions = np.arange(w.operands[0].shape[op.axis]), op.positions[:, 0]
    for before in map(int, np.flatnonzero(positions == 0)):
        after = len(positions) - len(line) - before
        if after < 0:
            break
        for mode, padded in _paddings(line, before, after).items():
            if np.array_equal(padded, positions):
                return _pad(w, op, x, before, after, mode)
    return None


def _paddings(line: Array, before: int, after: int) -> dict[str, Array]:
    paddings = {
        "constant": np.pad(line, (before, after), constant_values=OUTSIDE),
        "edge": np.pad(line, (before, after), "edge"),
    }
    if max(before, after) < len(line):  # runtimes reflect only once
        paddings["reflect"] = np.pad(line, (before, after), "reflect")
    return paddings


def _pad(w: Writer, op: ops.Resample, x: Value, before: int, after: int, mode: str) -> Value:
    pads = np.zeros((2, 1 + len(w.result.shape)), np.int64)
    pads[:, 1 + op.axis] = before, after
    fill = [w.constant(op.fill, role="fill")] if mode == "constant" else []
    return w.node("Pad", x, w.constant(pads.ravel(), np.int64), *fill, dtype=x.dtype, mode=mode)


def _reduce_rows(w: Writer, op: ops.Resample, rows: Value) -> Value:
    taps = [op.axis + 2]
    if op.weights is None and w.opset > OPSET:
        return w.moved("ReduceMax", rows, taps, keepdims=0)
    if op.weights is None:
        return w.node("ReduceMax", rows, axes=taps, keepdims=0)
    trailing = [1] * (len(w.result.shape) - 1 - op.axis)
    weights = w.constant(op.weights.reshape(*op.weights.shape, *trailing), role="weights")
    return w.moved("ReduceSum", w.node("Mul", rows, weights), taps, keepdims=0)


# Softmax, ranks and box decoding


@emit.register
def _softmax(op: ops.Softmax, w: Writer, x: Value) -> Value:
    return w.node("Softmax", x, axis=1)


@emit.register
def _top_k(op: ops.TopK, w: Writer, x: Value) -> Value:
    lowest = w.constant(-np.inf)  # ONNX gives NaN no rank
    ranked = w.node("Where", w.compare("Greater", x, lowest), x, lowest)
    inputs = (ranked, w.constant([op.count], np.int64))
    values, numbers = w.node_with_outputs("TopK", inputs, (np.float32, np.int64), axis=1)
    return numbers if op.numbers else values


@emit.register
def _decode_boxes(op: ops.DecodeBoxes, w: Writer, x: Value) -> Value:
    height, width, _, fields = w.result.shape
    rows = w.reshape(w.node("Transpose", x, perm=[0, 2, 3, 1]), w.result.shape)
    lengths = w.constant([2, 2, 1, fields - BOX_FIELDS], np.int64)
    centre, size, objectness, classes = w.node_with_outputs(
        "Split", (rows, lengths), [np.float32] * 4, axis=4
    )
    anchors = op.anchors
    if op.squared:
        size, anchors = w.node("Mul", size, size), 4 * anchors
    else:
        centre, objectness = w.node("Sigmoid", centre), w.node("Sigmoid", objectness)
        size = w.node("Exp", size)
    if op.class_scores == "sigmoid":
        classes = w.node("Sigmoid", classes)
    elif op.class_scores == "softmax":
        classes = w.node("Softmax", classes, axis=4)

    step, cells = cell_constants(height, width, op.scale_xy)
    centre = w.node("Mul", centre, w.constant(step))
    centre = w.node("Add", centre, w.constant(cells, role="cells"))
    size = w.node("Mul", size, w.constant(anchors, role="anchors"))
    return w.node("Concat", centre, size, objectness, classes, axis=4)
