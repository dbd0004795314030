"""Which values a tensor can take, whatever the network's input.

`magnitudes` gives every tensor one loose bound, which tells a pass whether NaN or an overflow can
occur. A `MonotoneChain` is exact in each channel, but looks back only over monotone steps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from popcnn.graph import expressions
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.monotone import is_monotone, least_passing
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import BINARY, FLOAT32, LARGEST_FLOAT, UINT8, Array, TensorType
from popcnn.transforms.tables import tabulate_steps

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


@dataclass(frozen=True, eq=False)
class MonotoneChain:
    """The monotone steps and max pools that lead to a tensor. They tell which values it can take.

    Each of its values is the result of `steps` for a value of `start` in the same channel.
    """

    start: str
    steps: tuple[ops.Operation, ...]
    integers: range | None  # all that `start` can hold, unless it holds floats
    starts_at_sums: bool  # whether `start` is a layer's sums, with no pool after them

    @classmethod
    def ending_at(cls, name: str, rewriter: Rewriter) -> MonotoneChain:
        steps, is_pooled = [], False
        while rewriter.types[name].format == FLOAT32 and (node := rewriter.nodes.get(name)):
            if isinstance(node.operation, ops.MaxPool):
                is_pooled = True
            elif is_monotone(node.operation) or isinstance(node.operation, ops.MultiThreshold):
                steps.append(node.operation)
            else:
                break
            name = node.operands[0]
        at_sums = rewriter.types[name].format.is_int32 and not is_pooled
        return cls(name, tuple(reversed(steps)), _reachable_integers(rewriter, name), at_sums)

    def limits(self) -> tuple[Array, Array]:
        """Each channel's least and greatest value."""
        ends = (self.integers[0], self.integers[-1]) if self.integers else (-math.inf, math.inf)
        results = tabulate_steps(self.steps, np.array(ends)[:, None])
        unknown = np.isnan(results).any(axis=0)
        return (
            np.where(unknown, -np.inf, results.min(axis=0)),
            np.where(unknown, np.inf, results.max(axis=0)),
        )

    def crossings(self, thresholds: Array) -> tuple[Array, Array]:
        """Whether each channel rises, and how many of `integers` end up below each threshold."""
        assert self.integers
        first, last, stride = self.integers[0], self.integers[-1], self.integers.step
        ends = tabulate_steps(self.steps, np.array([[first], [last]]))
        rises = ends[1] >= ends[0]

        def passes(ranks: Array) -> Array:
            integers = np.where(rises, first + ranks * stride, last - ranks * stride)
            return np.asarray(tabulate_steps(self.steps, integers) >= thresholds)

        low = np.zeros(np.broadcast_shapes(thresholds.shape, rises.shape), np.int64)
        return rises, least_passing(passes, low, low + len(self.integers) - 1)


def _reachable_integers(rewriter: Rewriter, name: str) -> range | None:
    format, conv = rewriter.types[name].format, rewriter.operation(name)
    if not format.is_integer:
        return None
    step = format.step
    if ops.is_conv(conv, BINARY):
        # A sum of n times +-1 has the parity of n. Zeros in the padding change n by whole taps.
        source = rewriter.types[rewriter.nodes[name].operands[0]]
        pads_with_zeros = conv.window and conv.window.is_padded and not conv.pad_value
        if source.format == BINARY and not (pads_with_zeros and conv.weights.shape[-1] % 2):
            step = 2
    return range(format.low, format.high + 1, step)
