"""How large each tensor's values can be. Passes use it; it rewrites nothing."""

from __future__ import annotations

import math

import numpy as np

from popcnn.graph.graph import Graph
from popcnn.graph.operations import (
    Add,
    Affine,
    AsFloat,
    Clip,
    Combine,
    Concatenate,
    Conv,
    Curve,
    Dense,
    FloatProduct,
    Leaky,
    MaxPool,
    MeanPool,
    Multiply,
    Normalize,
    Operation,
    Rearrange,
    Resample,
    Select,
    Slice,
    TopK,
    Upsample,
    WithConstant,
)
from popcnn.graph.tensor import LARGEST_FLOAT, Array, Kind

_ROUNDING_ALLOWANCE = 1.01
_LARGEST_SUM = 2**30 - 1  # that a threshold takes


def magnitudes(graph: Graph) -> dict[str, float]:
    """No value is larger in magnitude. Where the bound is infinite, values may be NaN as well."""
    bounds: dict[str, float] = {}
    for name, tensor in graph.types.items():
        node = graph.producers.get(name)
        if tensor.kind is not Kind.FLOAT:
            bounds[name] = {Kind.BITS: 1, Kind.PIXELS: 255, Kind.BYTES: 255}.get(
                tensor.kind, tensor.bound
            )
        elif node is None or math.inf in (operands := [bounds[x] for x in node.operands]):
            bounds[name] = math.inf
        else:
            pixels = graph.types[node.operands[0]].kind is Kind.PIXELS
            bound = _float_bound(node.operation, operands, pixels) * _ROUNDING_ALLOWANCE
            bounds[name] = bound if bound <= LARGEST_FLOAT else math.inf
    return bounds


def byte_sums_fit(weights: Array) -> bool:
    """Whether kernels can hold the sums of these integer filters over any bytes."""
    return bool(np.abs(weights).sum((1, 2, 3), np.int64).max() * 255 <= _LARGEST_SUM)


def _float_bound(operation: Operation, operands: list[float], pixels: bool) -> float:
    match operation:
        case Normalize() if pixels:
            return operation.pixel_magnitude
        case Normalize(mean, scale):
            # The difference is rounded to float32 too, and may overflow before it is scaled.
            difference = operands[0] + float(np.abs(mean).max())
            return (
                difference * float(np.abs(scale).max()) if difference <= LARGEST_FLOAT else math.inf
            )
        case Affine(scale, bias):
            return operands[0] * float(np.abs(scale).max()) + float(np.abs(bias).max())
        case Conv(weights) | Dense(weights):
            return operands[0] * math.prod(weights.shape[1:])
        case FloatProduct(weights, bias):
            heaviest = np.abs(weights).sum((1, 2, 3), np.float64).max()
            return operands[0] * float(heaviest) + float(np.abs(bias).max())
        case Leaky(slopes):
            return operands[0] * max(float(np.abs(slopes).max()), 1)
        case Add() | AsFloat() | MaxPool():
            return sum(operands)
        case MeanPool(window):  # its sum may overflow where its mean would not
            return operands[0] if operands[0] * window.taps <= LARGEST_FLOAT / 2 else math.inf
        case Concatenate() | Rearrange() | Select() | Slice() | TopK() | Upsample():
            return max(operands)
        case Resample(_, _, weights, fill) if math.isfinite(fill):
            gain = 1 if weights is None else float(np.abs(weights).sum(1, np.float64).max())
            return max(operands[0], abs(fill)) * gain
        case WithConstant("divide", values, False) if values.all():
            return operands[0] / float(np.abs(values).min())
        case WithConstant(function, values) if np.isfinite(values).all():
            return _arithmetic_bound(function, operands[0], float(np.abs(values).max()))
        case Combine(function):
            return _arithmetic_bound(function, *operands)
        case Multiply():
            return math.prod(operands)
        case Curve("sigmoid" | "tanh" | "erf" | "sign"):
            return 1
        case Curve("swish" | "mish" | "softplus" | "abs" | "floor" | "ceil" | "round"):
            return operands[0] + 1
        case Clip(low, high):
            return max(operands[0], abs(low or 0), abs(high or 0))
    return math.inf


def _arithmetic_bound(function: str, first: float, second: float) -> float:
    match function:
        case "add" | "subtract":
            return first + second
        case "multiply":
            return first * second
        case "minimum" | "maximum" | "second":
            return max(first, second)
        case "less" | "less_equal" | "equal":
            return 1
    return math.inf
