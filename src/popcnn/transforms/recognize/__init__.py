"""Finds the binary, few-bit and int8 layers in a graph of plain float arithmetic.

An ONNX file or a PyTorch module does not say that a layer is binary. It holds float32 operations
whose values happen to be few:

    y = conv(where(x >= 0, 1.0, -1.0), weights)      # every weight is +alpha or -alpha

Recognition turns that into operations on narrow formats, which give the same answers:

    y.bits = Threshold(x)                            # binary
    y.sums = Conv(y.bits, signs of the weights)      # integers
    y      = Affine(y.sums, alpha, bias)             # float32 again

People write a sign or a quantizer in dozens of ways, so there is no pattern for each. The graph's
own arithmetic is run on a small table of the values that a tensor can take, and whatever gives two
values is a sign. The work has three parts:

1. `canonicalize.py` removes differences of spelling, such as the straight-through estimator.
2. `lower_to_integers`, below, walks the graph and does the recognition itself:
   - A comparison or a rounding starts a `Quantizer` (`quantizers.py`): a table of thresholds on one
     float tensor, with the value between each two. Each element-wise step after it updates the
     table, and the graph is not yet changed.
   - When something else reads the tensor, it gets `Levels` (`levels.py`): new nodes that compute it
     as binary or unsigned, and the float value that each level stands for.
   - A convolution that reads levels, with weights that are integers times a scale, then sums
     integers (`grids.py`, `convolutions.py`). The float nodes that nothing reads any more drop out.
3. The rest saves time and space: quantizers move before max pools, `scalings.py` and `fitting.py`
   merge the steps that are left, and quantised weights on float input are stored as codes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.errors import ModelError, listed, warn_about_model
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import BINARY, FLOAT32, Array
from popcnn.transforms.ranges import MonotoneChain
from popcnn.transforms.recognize import convolutions, quantizers
from popcnn.transforms.recognize.canonicalize import canonicalize, constant_value, is_elementwise
from popcnn.transforms.recognize.fitting import fit_quantizers_to_sums
from popcnn.transforms.recognize.grids import code_float_weights
from popcnn.transforms.recognize.levels import (
    Levels,
    levels_after_move,
    levels_from_floats,
    levels_from_source,
)
from popcnn.transforms.recognize.quantizers import MaskedAssignments, Quantizer
from popcnn.transforms.recognize.scalings import fold_scalings_into_filters, merge_scalings
from popcnn.transforms.tables import collapsed, tabulate
from popcnn.transforms.thresholds import quantize_before_pools

_ROUNDINGS = ("round", "floor", "ceil")


def recognize(graph: Graph, zero_sign: int | None = None) -> Graph:
    """A graph with the same outputs, up to float rounding, that computes in narrow formats.

    `zero_sign` is what a bare sign gives for 0 in place of 0, so that one bit holds it.
    """
    if zero_sign not in (None, 1, -1):
        raise ModelError(f"zero_sign is +1 or -1, not {zero_sign!r}")
    with np.errstate(all="ignore"):  # a rule whose constants overflow sees that, and gives up
        graph = canonicalize(graph)
        graph = lower_to_integers(graph, zero_sign)
        graph = quantize_before_pools(graph)
        graph = merge_scalings(graph)
        graph = fit_quantizers_to_sums(graph)
        graph = fold_scalings_into_filters(graph)
        return code_float_weights(graph)


def lower_to_integers(graph: Graph, zero_sign: int | None) -> Graph:
    rewriter = Rewriter(graph)
    lowering = _Lowering(rewriter, zero_sign)
    for node in rewriter.visit():
        lowering.visit(node)
    for name in graph.outputs:
        lowering.levels_of(name)
    if lowering.not_binary:
        _warn_of_zeros(lowering.not_binary)
    return rewriter.finish()


class _Lowering:
    """What is known of each float tensor so far: a constant, a quantizer, levels, or nothing."""

    def __init__(self, rewriter: Rewriter, zero_sign: int | None) -> None:
        self.not_binary: dict[str, str] = {}  # convolutions, with the bare signs that they read
        self._rewriter, self._zero_sign = rewriter, zero_sign
        self._constants: dict[str, Array] = {}
        self._quantizers: dict[str, Quantizer] = {}
        self._levels: dict[str, Levels | None] = {}  # None where it was tried in vain
        self._assignments = MaskedAssignments(self._quantizers, self._constants)

    def visit(self, node: Node) -> None:
        if is_elementwise(node, self._rewriter.types):
            self._visit_step(node)
            return
        operands = [levels for name in node.operands if (levels := self.levels_of(name))]
        if ops.is_conv(node.operation, FLOAT32):
            self._visit_conv(node, node.operation)
        elif len(operands) == len(node.operands):
            self._record(node.name, levels_after_move(self._rewriter, node, operands))

    def levels_of(self, name: str) -> Levels | None:
        """A quantizer gets its levels when it is first read by something that is no part of it."""
        quantizer = None if name in self._levels else self._quantizers.get(name)
        if quantizer and not quantizer.unbounded and len(quantizer.thresholds):
            self._add_levels(name, quantizer)
        return self._levels.get(name)

    def _visit_step(self, node: Node) -> None:
        name, step = node.name, node.operation
        if (constant := constant_value(step)) is not None:
            self._constants[name] = collapsed(constant)[None]
        elif not (varying := [x for x in node.operands if x not in self._constants]):
            self._constants[name] = tabulate(step, *(self._constants[x] for x in node.operands))
        elif quantizer := self._continued_quantizer(node, varying):
            self._quantizers[name] = quantizer
        elif levels := self._continued_levels(node, varying):
            self._record(name, levels)
        elif quantizer := self._assignments.quantizer_of(node) or self._new_quantizer(node):
            self._quantizers[name] = quantizer

    def _continued_quantizer(self, node: Node, varying: list[str]) -> Quantizer | None:
        # A second rounding starts afresh: on the first one's source, its thresholds may be uneven.
        step = node.operation
        rounds = isinstance(step, ops.Activation) and step.function in _ROUNDINGS
        if rounds or not all(x in self._quantizers for x in varying):
            return None
        known = {x: self._quantizers[x] for x in varying}
        sources = {quantizer.source for quantizer in known.values()}
        for name, quantizer in known.items():
            match self._rewriter.nodes.get(quantizer.source):
                case Node(_, ops.Activation("abs"), (signed,)) if signed in sources:
                    known[name] = quantizers.of_magnitude(quantizer, signed) or quantizer
        operands = [known.get(x) or self._constants[x] for x in node.operands]
        return quantizers.after_step(step, operands)

    def _continued_levels(self, node: Node, varying: list[str]) -> Levels | None:
        """A step on one tensor of levels only changes what they stand for."""
        known = {name: levels for name in varying if (levels := self.levels_of(name))}
        if len(known) < len(set(varying)) or len({x.name for x in known.values()}) > 1:
            return None
        tables = (known[x].values if x in known else self._constants[x] for x in node.operands)
        levels = replace(known[varying[0]], values=collapsed(tabulate(node.operation, *tables)))
        return levels if levels.is_evenly_spaced else None

    def _new_quantizer(self, node: Node) -> Quantizer | None:
        source = node.operands[0]
        match node.operation:
            case ops.WithConstant(function) as comparison if function in quantizers.COMPARISONS:
                return quantizers.of_comparison(source, comparison)
            case ops.Activation("sign"):
                return quantizers.of_sign(source)
            case ops.Activation(function) if function in _ROUNDINGS:
                if function != "round":  # floor(x) is round(floor(x))
                    source = self._rewriter.add(f"{node.name}.whole", node.operation, source)
                low, high = MonotoneChain.ending_at(source, self._rewriter).limits()
                return quantizers.of_rounding(source, float(np.min(low)), float(np.max(high)))
        return None

    def _add_levels(self, name: str, quantizer: Quantizer) -> None:
        rewriter = self._rewriter
        quantizer = quantizers.without_unreachable_levels(rewriter, quantizer)
        overrides_zero = self._zero_sign is not None and quantizer.is_bare_sign
        if overrides_zero:
            quantizer = quantizer.merging(1, into=2 if self._zero_sign == 1 else 0)
        is_constant = not len(quantizer.thresholds)
        levels = None if is_constant else levels_from_source(rewriter, name, quantizer)
        if levels is None:
            self._levels[name] = levels_from_floats(rewriter, name, quantizer)
        elif overrides_zero:
            self._record(name, levels, even_if_inexact=True)  # the old floats still give 0
        elif rewriter.nodes[name].operands == (quantizer.source,):
            self._levels[name] = levels  # its floats take one step as they are
        else:
            self._record(name, levels)

    def _record(self, name: str, levels: Levels | None, even_if_inexact: bool = False) -> None:
        """Whoever reads the floats now gets them from the levels, unless they would differ."""
        self._levels[name] = levels
        if levels is None:
            return
        tensor = self._rewriter.types[levels.name]
        if even_if_inexact or levels.dequantizes_exactly(tensor):
            self._rewriter.define_chain(name, levels.dequantizer(tensor), levels.name)

    def _visit_conv(self, node: Node, conv: ops.Conv) -> None:
        rewriter, name = self._rewriter, node.name
        source, padded, fill = convolutions.absorb_pads(rewriter, node.operands[0], conv)
        levels = self.levels_of(source)
        weights = levels and convolutions.lower_on_levels(rewriter, name, padded, levels, fill)
        if levels and weights:
            if levels.bare_sign and weights == BINARY:
                self.not_binary[name] = levels.bare_sign
        elif fill == 0:
            convolutions.lower_on_floats(rewriter, name, padded, source)
        else:  # floats can only be padded with 0, so the pads stay
            convolutions.lower_on_floats(rewriter, name, conv, node.operands[0])


def _warn_of_zeros(signs: dict[str, str]) -> None:
    named = [f"{conv!r} (after {sign!r})" for conv, sign in signs.items()]
    warn_about_model(
        f"a Sign that can give 0, which one bit cannot hold, keeps these layers on wider kernels: "
        f"{listed(named)}. Their answers are exact. To run them binary, "
        f"say what the sign of 0 is with zero_sign=+1 or zero_sign=-1 (--zero-sign)"
    )
