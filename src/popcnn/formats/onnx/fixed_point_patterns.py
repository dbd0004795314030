"""Finds the int64 arithmetic that `export` writes for a model from integer training."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from popcnn.formats.onnx.patterns import Matcher, Pattern, replacement
from popcnn.graph.tensor import Array

# These also have translations that keep integers as integers.
_ON_INTEGERS = ("Add", "Cast", "ConvInteger", "MatMulInteger", "MaxPool")
_GIVERS_OF_INTEGERS = ("ConvInteger", "MatMulInteger", "QuantizeLinear")

_WIDENED = Pattern("Cast", "x", to=TensorProto.INT64)
_QUANTIZED = Pattern("QuantizeLinear", Pattern("Mul", "x", "factor"), "scale", "zero")
# A rescaling's steps, from last to first. Any of them may be absent.
_STEPS = {
    "high": Pattern("Where", Pattern("Greater", "x", "constant"), "constant", "x"),
    "low": Pattern("Where", Pattern("Less", "x", "constant"), "constant", "x"),
    "divisor": Pattern("Div", Pattern("Sub", "x", Pattern("Mod", "x", "constant")), "constant"),
    "biases": Pattern("Add", "x", "constant"),
    "factors": Pattern("Mul", "x", "constant"),
}
_SCALARS = {"high", "low", "divisor"}
_ROW_SUMS = Pattern("ReduceSum", Pattern("Gather", _WIDENED, "rows", axis=2), "down", keepdims=0)
_SUMS = Pattern("ReduceSum", Pattern("Gather", _ROW_SUMS, "columns", axis=3), "across", keepdims=0)


def fixed_point_layers(graph: onnx.GraphProto, matcher: Matcher) -> dict[str, onnx.NodeProto]:
    """A node for each layer that may work on integers; none if the graph has no such arithmetic."""
    groups = {name: node for name in matcher.producers for node in _int64_group(matcher, name)}
    if not any(_rescales_quantised_values(matcher, node) for node in groups.values()):
        return {}
    # A cast to int64 is exact where no arithmetic follows it.
    read = {name for node in graph.node for name in node.input}
    names = (
        name for name in matcher.producers if name in read or not matcher.match(name, _WIDENED)
    )
    singles = {name: node for name in names for node in _single(matcher, name)}
    return singles | groups


def _rescales_quantised_values(matcher: Matcher, node: onnx.NodeProto) -> bool:
    source = matcher.producers.get(node.input[0])
    has_steps = node.op_type == "IntegerMean" or any(x.name in _SCALARS for x in node.attribute)
    return has_steps and source is not None and source.op_type in _GIVERS_OF_INTEGERS


def _single(matcher: Matcher, name: str) -> Iterator[onnx.NodeProto]:
    node = matcher.producers[name]
    if node.op_type in _ON_INTEGERS:
        twin = replacement(node.op_type, list(node.input), name)
        twin.attribute.extend(node.attribute)
        yield twin
    elif found := matcher.match(name, _QUANTIZED):
        factor, scale = (matcher.constant(found[key], np.float32) for key in ("factor", "scale"))
        zero = matcher.constant(found["zero"], np.uint8)
        if factor is None or scale is None or zero is None or factor.ndim + scale.ndim + zero.ndim:
            return
        if scale == 1 and factor > 0:
            yield replacement("Quantize", [found["x"]], name, factor=float(factor), zero=int(zero))


def _int64_group(matcher: Matcher, name: str) -> Iterator[onnx.NodeProto]:
    """The rescaling or the mean that lies between a cast to int64 and this cast back."""
    as_bytes = matcher.match(name, Pattern("Cast", "x", to=TensorProto.UINT8))
    if not (
        narrowed := as_bytes or matcher.match(name, Pattern("Cast", "x", to=TensorProto.INT32))
    ):
        return
    x, steps = _steps_before(matcher, narrowed["x"])
    if widened := matcher.match(x, _WIDENED):
        tables = {key: numpy_helper.from_array(values) for key, values in steps.items()}
        yield replacement("Rescale", [widened["x"]], name, gives_bytes=bool(as_bytes), **tables)
    elif (sums := matcher.match(x, _SUMS)) and _is_mean(matcher, sums, steps):
        inputs = [sums[key] for key in ("x", "rows", "columns")]
        yield replacement("IntegerMean", inputs, name, gives_bytes=bool(as_bytes))


def _steps_before(matcher: Matcher, x: str) -> tuple[str, dict[str, Array]]:
    """The tensor at which the steps that give `x` begin, and each step's constant."""
    steps = {}
    for step, pattern in _STEPS.items():
        found = matcher.match(x, pattern)
        values = matcher.constant(found["constant"], np.int64) if found else None
        if found and values is not None and not (step in _SCALARS and values.ndim):
            x, steps[step] = found["x"], values
    return x, steps


def _is_mean(matcher: Matcher, sums: dict[str, str], steps: dict[str, Array]) -> bool:
    rows, columns, down, across = (
        matcher.constant(sums[key], np.int64) for key in ("rows", "columns", "down", "across")
    )
    if rows is None or columns is None or down is None or across is None:
        return False
    if (rows.ndim, columns.ndim, down.tolist(), across.tolist()) != (2, 2, [3], [4]):
        return False
    taps = rows.shape[1] * columns.shape[1]
    found = {step: values.tolist() for step, values in steps.items()}
    return {"divisor": 1} | found == {"divisor": taps, "biases": taps // 2}
