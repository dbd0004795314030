"""Replaces the floats between two roundings to bytes with integer arithmetic.

A quantised layer arrives as floats. Its weights are whole numbers, and their scales follow it:

    x = Normalize(bytes);  y = Quantize(Clip(Affine(Conv(x, weights))))

The pass notes which float tensors are a linear function of integer tensors, and gives convolutions,
pools and data movement those integers. A `Quantize` of such a tensor becomes a `Rescale`:

    y = Rescale(Conv(bytes, int8 weights))

The floats then have no reader, and drop out. All other steps, such as a sigmoid, stay in float32.
A result differs from that of the floats only where they lie on the edge between two bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations.integers import MAX_BIAS
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import FLOAT32, INT8, LARGEST_INTEGER, UINT8, Array
from popcnn.graph.weights import Weights
from popcnn.transforms.recognize.convolutions import absorb_pads
from popcnn.transforms.tables import collapsed, is_uniform, per_channel

_FACTOR_BITS, _TOTAL_BITS = 30, 60  # of a `Rescale` of sums
_LONGEST_SHIFT = 52  # which leaves a byte's range within `_TOTAL_BITS`
_SHORTCUT_BITS = 21  # as in XNNPACK: two bytes times such factors add up in 32 bits
_FINEST_MEAN = 256  # parts of a step
_SAME_STEP = 1e-6
_UNLIMITED = (-math.inf, math.inf)


class Term(NamedTuple):
    """`(integers - zero) * scale`."""

    integers: str
    scale: Array  # float64: one, or one a channel
    zero: int = 0


@dataclass(frozen=True, eq=False)
class Linear:
    """Floats that are a sum of one or two terms and a bias, within two limits."""

    terms: tuple[Term, ...]
    bias: Array | float = 0.0
    limits: tuple[float, float] = _UNLIMITED

    def scaled(self, scale: Array | float, bias: Array | float = 0.0) -> Linear:
        terms = tuple(term._replace(scale=term.scale * scale) for term in self.terms)
        return Linear(terms, self.bias * np.float64(scale) + bias)


def to_fixed_point(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    lowering = _Lowering(rewriter)
    with np.errstate(all="ignore"):
        for node in rewriter.visit():
            lowering.visit(node)
    return rewriter.finish()


class _Lowering:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._forms: dict[str, Linear] = {}
        self._bytes: dict[str, Term] = {}  # the floats that are only bytes, widened

    def visit(self, node: Node) -> None:
        name, operation, x = node.name, node.operation, self._forms.get(node.operands[0])
        if ops.is_conv(operation, FLOAT32):
            self._convolve(node, operation)
        elif isinstance(operation, ops.Normalize):
            self._note_widening(node, operation)
        elif isinstance(operation, ops.DATA_MOVEMENT):
            self._move(node)
        elif isinstance(operation, ops.MeanPool):
            self._average(node, operation)
        elif isinstance(operation, ops.Add | ops.Combine):
            self._add(node, getattr(operation, "function", "add"))
        elif x and isinstance(operation, ops.Quantize):
            self._quantize(node, operation, x)
        elif x and x.limits == _UNLIMITED and isinstance(operation, ops.Affine):
            self._forms[name] = x.scaled(operation.scale, operation.bias)
        elif x and x.limits == _UNLIMITED and isinstance(operation, ops.Clip):
            self._forms[name] = replace(x, limits=operation.limits)

    def _note_widening(self, node: Node, widen: ops.Normalize) -> None:
        (source,), step, zero = node.operands, float(widen.scale[0]), int(widen.mean[0])
        is_grid = is_uniform(widen.scale) and (widen.mean == zero).all() and 0 <= zero <= UINT8.high
        if self._rewriter.types[source].format == UINT8 and is_grid and step > 0:
            self._bytes[node.name] = term = Term(source, np.array([step]), zero)
            self._forms[node.name] = Linear((term,))

    def _unpadded(self, name: str, layer: Any) -> tuple[str, Any]:
        """The floats before a pad with 0 and its rounding, and the layer that pads them itself."""
        rewriter, padded, after = self._rewriter, name, self._bytes.get(name)
        if after and isinstance(rewriter.operation(after.integers), ops.Quantize):
            (padded,) = rewriter.nodes[after.integers].operands
        source, wider, fill = absorb_pads(rewriter, padded, layer)
        is_same = not after or _are_alike(after, self._bytes.get(source))
        return (source, wider) if is_same and not fill else (name, layer)

    def _convolve(self, node: Node, conv: ops.Conv) -> None:
        rewriter, whole = self._rewriter, conv.weights.values()
        if conv.bias.any() or np.abs(whole).max() > UINT8.high or (whole % 1).any():
            return
        floats, conv = self._unpadded(node.operands[0], conv)
        x, channels = self._bytes.get(floats), len(whole)
        # Weights with a zero point of their own need a ninth bit, and so a second convolution.
        parts = [whole.clip(INT8.low, INT8.high)]
        while (rest := whole - sum(parts)).any():
            parts.append(rest.clip(INT8.low, INT8.high))
        first, *others = (
            ops.Conv(
                Weights.of(part.astype(np.int8)), conv.window, conv.groups, zero=x.zero if x else 0
            )
            for part in parts
        )
        if x is None:
            if not others:
                rewriter.define(node.name, first, floats)
            return
        sums = rewriter.add(f"{node.name}.sums", first, x.integers)
        for other in others:
            more = rewriter.add(f"{node.name}.rest", other, x.integers)
            sums = rewriter.add(f"{node.name}.total", ops.Add(channels), sums, more)
        scaling = ops.Affine(per_channel(x.scale, channels), per_channel(0, channels))
        rewriter.define(node.name, scaling, sums)
        self._forms[node.name] = Linear((Term(sums, x.scale),))

    def _move(self, node: Node) -> None:
        rewriter, move, operands = self._rewriter, node.operation, node.operands
        if isinstance(move, ops.MaxPool):  # if no value is below 0, padding with 0 changes nothing
            source, wider = self._unpadded(operands[0], move)
            if (x := self._bytes.get(source)) and not x.zero and wider.window.always_overlaps:
                move, operands = wider, (source,)
        x = self._bytes.get(operands[0])
        if not (x and all(_are_alike(x, self._bytes.get(name)) for name in operands)):
            return
        sources = (self._bytes[name].integers for name in operands)
        moved = rewriter.add(f"{node.name}.bytes", move, *sources)
        widen = ops.Normalize.of(x.zero, x.scale, rewriter.types[moved].channels)
        self._note_widening(rewriter.nodes[rewriter.define(node.name, widen, moved)], widen)

    def _average(self, node: Node, pool: ops.MeanPool) -> None:
        """The mean of bytes times the number of taps is their exact sum."""
        x, parts = self._bytes.get(node.operands[0]), min(pool.window.taps, _FINEST_MEAN)
        if x and not pool.window.is_padded:
            finer = self._rewriter.add(f"{node.name}.finer", _times(parts, x.zero), x.integers)
            mean = self._rewriter.add(f"{node.name}.mean", ops.IntegerMean(pool.window), finer)
            self._forms[node.name] = Linear((Term(mean, x.scale / parts),))

    def _add(self, node: Node, function: str) -> None:
        x, y = map(self._bytes.get, node.operands)
        is_alike = len({self._rewriter.types[name] for name in node.operands}) == 1
        if x and y and is_alike and (sign := {"add": 1, "subtract": -1}.get(function)):
            self._forms[node.name] = Linear((x, y._replace(scale=sign * y.scale)))

    def _quantize(self, node: Node, quantize: ops.Quantize, x: Linear) -> None:
        rewriter, (floats,) = self._rewriter, node.operands
        result = Term(node.name, np.array([1 / quantize.factor]), quantize.zero)
        if _are_alike(result, same := self._bytes.get(floats)) and same:
            move = rewriter.nodes[same.integers]
            if move.name not in rewriter.original.types and rewriter.original.only_reader(floats):
                rewriter.define(node.name, move.operation, *move.operands)  # it keeps its name
            else:
                rewriter.redirect(node.name, same.integers)
            return

        (source, _, zero), is_sum = x.terms[0], len(x.terms) > 1
        scales = [collapsed(term.scale * quantize.factor) for term in x.terms]
        bias = collapsed(np.atleast_1d(x.bias * quantize.factor + quantize.zero + 0.5))
        largest = max(np.abs(scale).max() for scale in scales)
        bits = min(_FACTOR_BITS, _TOTAL_BITS - rewriter.types[source].bound.bit_length())
        shift = min((_SHORTCUT_BITS if is_sum else bits) - math.frexp(largest)[1], _LONGEST_SHIFT)
        if shift < 1 or not np.isfinite([largest, *bias]).all():
            return
        factors = [np.rint(scale * 2.0**shift).astype(np.int32) for scale in scales]
        if is_sum:
            parts = [
                rewriter.add(f"{node.name}.part", _times(own, term.zero), term.integers)
                for term, own in zip(x.terms, factors, strict=True)
            ]
            add = ops.Add(rewriter.types[source].channels)
            source = rewriter.add(f"{node.name}.sum", add, *parts)
            factors, zero = [np.ones(1, np.int32)], 0
        biases = np.rint(bias * 2.0**shift - factors[0] * float(zero)).clip(-MAX_BIAS, MAX_BIAS)
        limits = np.rint(np.multiply(x.limits, quantize.factor)) + quantize.zero
        low, high = map(int, limits.clip(0, UINT8.high))
        rescale = ops.Rescale(factors[0], biases.astype(np.int64), shift, low, high, True)
        rewriter.define(node.name, rescale, source)


def _are_alike(first: Term, second: Term | None) -> bool:
    """Whether their bytes stand for the same floats."""
    if second is None or first.zero != second.zero:
        return False
    return math.isclose(first.scale[0], second.scale[0], rel_tol=_SAME_STEP)


def _times(factors: Array | int, zero: int) -> ops.Rescale:
    """`(x - zero) * factors`."""
    table = np.array(factors, np.int32, ndmin=1)
    return ops.Rescale(table, table.astype(np.int64) * -zero, 0, -LARGEST_INTEGER, LARGEST_INTEGER)
