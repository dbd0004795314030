"""How large each tensor's values can be. It tells a pass whether NaN or an overflow can occur."""

from __future__ import annotations

import math

import numpy as np

from popcnn.graph import expressions
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import LARGEST_FLOAT, UINT8, Array, TensorType

_ROUNDING_ALLOWANCE = 1.01
_PIECES = np.linspace(-32, 32, 513)
_LARGEST_SUM = 2**30 - 1  # that a threshold takes


def magnitudes(graph: Graph) -> dict[str, float]:
    """No value is larger in magnitude. Where the bound is infinite, values may be NaN as well."""
    bounds: dict[str, float] = {}
    for name, tensor in graph.types.items():
        node = graph.producers.get(name)
        if tensor.format.is_integer:
            bounds[name] = tensor.bound
        elif node is None or math.inf in (operands := [bounds[x] for x in node.operands]):
            bounds[name] = math.inf
        else:
            source = graph.types[node.operands[0]]
            bound = _float_bound(node.operation, operands, source) * _ROUNDING_ALLOWANCE
            bounds[name] = bound if bound <= LARGEST_FLOAT else math.inf
    return bounds


def int8_sums_fit(weights: Array) -> bool:
    """Whether kernels can hold the sums of these integer filters over any uint8 input."""
    return bool(np.abs(weights).sum((1, 2, 3), np.int64).max() * UINT8.high <= _LARGEST_SUM)


def _float_bound(operation: ops.Operation, operands: list[float], source: TensorType) -> float:
    match operation:
        case ops.Elementwise():
            least = source.format.low if source.format.is_integer else -operands[0]
            # Interval arithmetic is loose where an operand appears twice, so it gets short pieces.
            inner = _PIECES if isinstance(operation, ops.Activation) else ()
            ends = np.r_[least, np.clip(inner, least, operands[0]), operands[0]][:, None]
            others = [(np.array(-bound), np.array(bound)) for bound in operands[1:]]
            low, high = expressions.value_range(
                operation.expression, [(ends[:-1], ends[1:]), *others]
            )
            return float(np.maximum(-low, high).max())
        case ops.Conv(weights, bias=bias):
            return operands[0] * weights.largest_total() + float(np.abs(bias).max(initial=0))
        case ops.Add() | ops.AsFloat() | ops.MaxPool():
            return sum(operands)
        case ops.MeanPool(window):  # its sum may overflow where its mean would not
            return operands[0] if operands[0] * window.taps <= LARGEST_FLOAT / 2 else math.inf
        case ops.Concatenate() | ops.Rearrange() | ops.Slice() | ops.TopK() | ops.Upsample():
            return max(operands)
        case ops.Resample(_, _, weights, fill) if math.isfinite(fill):
            gain = 1 if weights is None else float(np.abs(weights).sum(1, np.float64).max())
            return max(operands[0], abs(fill)) * gain
    return math.inf
