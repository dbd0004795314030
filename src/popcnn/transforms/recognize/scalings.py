"""Two passes that shorten runs of per-channel steps, such as a scale, a batch norm and a shift.

Merging two scalings changes their rounding. That is harmless, unless a quantizer then decides on
the result and ties are likely. There, only the merges that keep every bit are made.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.expressions import Expression, fold
from popcnn.graph.graph import Graph, Node
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8, Array
from popcnn.graph.weights import Weights
from popcnn.transforms.recognize.canonicalize import is_elementwise
from popcnn.transforms.tables import along_inputs, is_uniform, sums_of_constant, tabulate

_Term = tuple[str, Array]  # "add", "multiply" or "divide", by a value for each channel

_DISCONTINUOUS = ("less", "less_equal", "equal", "sign", "floor", "round")  # of the primitives
_SHORT_FRACTION = 2**8  # integer sums times a scale with so few binary digits are exact


def merge_scalings(graph: Graph) -> Graph:
    """Writes each run of scalings and clips with the fewest operations."""
    rewriter, bit_exact = Rewriter(graph), _bit_exact_tensors(graph)
    runs: dict[str, list[Node]] = {}  # those that go on, by their last tensor
    for node in rewriter.visit():
        if not _is_scaling_or_clip(node.operation):
            continue
        run = runs.pop(node.operands[0], [])
        run.append(node)
        reader = graph.only_reader(node.name)
        if reader and _is_scaling_or_clip(reader.operation):
            runs[node.name] = run
        else:
            following = reader.operation if reader else None
            _shorten(rewriter, run, following, may_round=node.name not in bit_exact)
    return rewriter.finish()


def _is_scaling_or_clip(operation: ops.Operation) -> bool:
    return isinstance(operation, ops.Clip) or _terms_of(operation) is not None


def _shorten(
    rewriter: Rewriter, run: list[Node], reader: ops.Operation | None, may_round: bool
) -> None:
    source = run[0].operands[0]
    tensor, segments = rewriter.types[source], _segments_of([node.operation for node in run])
    # A threshold takes in any steps when the model is compiled. So before one, merging pays only
    # if float filters can then take in the result.
    pays = ops.is_conv(rewriter.operation(source), FLOAT32) or not isinstance(reader, ops.Threshold)
    if may_round and pays and len(run) > 1:
        segments = [segment.merged(tensor.channels) for segment in segments]
    if isinstance(reader, ops.Quantize):
        segments[-1].clip = _clip_needed_before(reader, segments[-1].clip)
    steps = [operation for segment in segments for operation in segment.operations()]
    takes_integers = steps and isinstance(steps[0], ops.Affine | ops.Normalize)
    if tensor.format != FLOAT32 and not takes_integers:
        steps.insert(0, ops.AsFloat())
    if len(steps) < len(run):
        rewriter.define_chain(run[-1].name, steps, source)


def _clip_needed_before(quantize: ops.Quantize, clip: ops.Clip | None) -> ops.Clip | None:
    """Without the limits at which uint8 saturates anyway."""
    if clip is None or quantize.factor != 1:
        return clip
    low, high = clip.low, clip.high
    low = None if low is None or np.rint(low) + quantize.zero <= UINT8.low else low
    high = None if high is None or np.rint(high) + quantize.zero >= quantize.high else high
    return None if low is None and high is None else ops.Clip(low, high)


def fold_scalings_into_filters(graph: Graph) -> Graph:
    """Folds a scaling into the float convolution beside it, and a shift of a sum into a bias."""
    rewriter, bit_exact = Rewriter(graph), _bit_exact_tensors(graph)
    for node in rewriter.visit():
        before = rewriter.nodes.get(node.operands[0])
        if before and graph.only_reader(before.name) and node.name not in bit_exact:
            _fold_pair(rewriter, before, node)
    return rewriter.finish()


def _fold_pair(rewriter: Rewriter, before: Node, node: Node) -> None:
    channels = rewriter.types[before.name].channels

    def define(conv: ops.Conv, factors: Array, bias: Array) -> None:
        filters, bias = conv.weights.values() * factors.astype(np.float32), bias.astype(np.float32)
        if np.isfinite(filters).all() and np.isfinite(bias).all():
            scaled = replace(conv, weights=Weights.of(filters), bias=bias)
            rewriter.define(node.name, scaled, *before.operands)

    if (terms := _terms_of(node.operation)) is not None:
        scale, shift = _scale_and_bias(terms, channels)
        if ops.is_conv(conv := before.operation, FLOAT32):
            define(conv, scale[:, None, None, None], conv.bias * scale + shift)
        elif isinstance(before.operation, ops.Add) and (scale == 1).all():
            _shift_an_operand(rewriter, node.name, before, shift)
    elif (
        # An input's normalisation would be a stage of its own.
        ops.is_conv(conv := node.operation, FLOAT32)
        and before.operands[0] in rewriter.original.inputs
        and (terms := _terms_of(before.operation)) is not None
    ):
        scale, shift = _scale_and_bias(terms, channels)
        if not (shift.any() and conv.window and conv.window.is_padded):  # padding is not shifted
            filters = conv.weights.values()
            bias = conv.bias + sums_of_constant(filters, shift, conv.groups)
            define(conv, along_inputs(filters, scale, conv.groups), bias)


def _shift_an_operand(rewriter: Rewriter, name: str, total: Node, shift: Array) -> None:
    """`(a + b) + shift` becomes `(a + shift) + b`, if `a` has a bias and no other reader."""
    graph = rewriter.original
    if not is_elementwise(total, rewriter.types):
        return
    for place, operand in enumerate(total.operands):
        step = rewriter.operation(operand)
        is_private = operand in graph.types and graph.only_reader(operand)
        if is_private and (isinstance(step, ops.Affine) or ops.is_conv(step, FLOAT32)):
            shifted = replace(step, bias=(step.bias + shift).astype(np.float32))
            operands, sources = list(total.operands), rewriter.nodes[operand].operands
            operands[place] = rewriter.add(f"{operand}.shifted", shifted, *sources)
            rewriter.define(name, total.operation, *operands)
            return


def _bit_exact_tensors(graph: Graph) -> set[str]:
    """Those that the source defines to the bit, and that a sign or a quantizer then decides on.

    Such values often lie exactly on a threshold. After a float sum, whose order no format fixes,
    they do so only by chance.
    """
    inexact: set[str] = set()
    for node in graph.nodes:
        if graph.types[node.name].format == FLOAT32 and (
            _is_float_sum(graph, node) or inexact.intersection(node.operands)
        ):
            inexact.add(node.name)
    bit_exact: set[str] = set()
    for node in reversed(graph.nodes):
        if node.name in bit_exact or _is_discontinuous(node.operation):
            floats = (x for x in node.operands if graph.types[x].format == FLOAT32)
            bit_exact.update(x for x in floats if x not in inexact)
    return bit_exact


def _is_float_sum(graph: Graph, node: Node) -> bool:
    """Whether the source's sum rounds. A lowered layer's scale is in the `Affine` on its sums."""
    summed = graph.producers.get(node.operands[0])
    if isinstance(node.operation, ops.Affine) and summed:
        is_sum = ops.is_conv(summed.operation, BINARY)
        if is_sum or graph.types[summed.name].format.is_int32:
            return bool((np.frexp(node.operation.scale)[0] * _SHORT_FRACTION % 1).any())
    return isinstance(node.operation, ops.Softmax) or ops.is_conv(node.operation, FLOAT32)


def _is_discontinuous(operation: ops.Operation) -> bool:
    if isinstance(operation, ops.Leaky):
        return False  # it may compare, but its two pieces meet
    if isinstance(operation, ops.Elementwise):
        expression = operation.expression
        return fold(expression, lambda part, inner: any(inner) or part.primitive in _DISCONTINUOUS)
    picks = ops.TopK | ops.Gather | ops.Scatter | ops.Suppress
    return isinstance(operation, ops.Threshold | ops.Quantize | ops.Truncate | picks)


@dataclass
class _Segment:
    """A part of a run: terms, and then perhaps a clip."""

    terms: list[_Term] = field(default_factory=list)
    clip: ops.Clip | None = None

    def append(self, term: _Term) -> None:
        """A power of two rounds nothing, so as a factor it passes sums and joins another factor."""
        (function, values), terms = term, self.terms

        def can_scale_last(wanted: str) -> bool:
            return terms[-1][0] == wanted and bool(np.isfinite(terms[-1][1] * values).all())

        passed: list[_Term] = []
        if function == "multiply" and terms:
            is_exact = _are_powers_of_two(values)
            while is_exact and len(terms) > 1 and can_scale_last("add"):
                passed.append(("add", terms.pop()[1] * values))
            if can_scale_last("multiply") and (is_exact or _are_powers_of_two(terms[-1][1])):
                term = ("multiply", terms.pop()[1] * values)
        terms += _without_identities([term, *reversed(passed)])

    def merged(self, channels: int) -> _Segment:
        """With one factor and one sum, which round differently. If they overflow, it stays."""
        scale, bias = (x.astype(np.float32) for x in _scale_and_bias(self.terms, channels))
        if not (np.isfinite(scale).all() and np.isfinite(bias).all()):
            return self
        return _Segment(_without_identities([("multiply", scale), ("add", bias)]), self.clip)

    def operations(self) -> list[ops.Operation]:
        """These round exactly as the terms do."""
        result: list[ops.Operation] = []
        terms = list(self.terms)
        while terms:
            function, values = terms.pop(0)
            following = terms[0][0] if terms else None
            if function == "divide":
                result.append(ops.WithConstant(function, values))
            elif function == "multiply":
                bias = terms.pop(0)[1] if following == "add" else np.full_like(values, -0.0)
                result.append(ops.Affine(values, bias))
            elif following == "multiply":
                result.append(ops.Normalize(-values, terms.pop(0)[1]))
            else:
                result.append(ops.Affine(np.ones_like(values), values))
        return [*result, self.clip] if self.clip else result


def _segments_of(run: list[ops.Operation]) -> list[_Segment]:
    """The same results to the bit, with terms moved before clips and joined where they can be."""
    segments = [_Segment()]
    for operation in run:
        if isinstance(operation, ops.Clip):
            earlier = segments[-1].clip
            segments[-1].clip = _clip_after(earlier, operation) if earlier else operation
        for function, values in _terms_of(operation) or []:
            last, rises = segments[-1], function == "add" or (values > 0).all()
            step = ops.WithConstant(function, values)
            if last.clip and rises and (moved := _clip_after(last.clip, step)):
                last.clip = moved
            elif last.clip:
                segments.append(_Segment())
            segments[-1].append((function, values))
    return segments


def _clip_after(clip: ops.Clip, step: ops.Operation) -> ops.Clip | None:
    """The clip whose limits have passed through a rising step, if all channels can share one."""
    limits = tabulate(step, np.array(clip.limits, np.float32)[:, None])
    low, high = map(float, limits[:, 0])
    overflows = low == np.inf or high == -np.inf or (low, high) == (-np.inf, np.inf)
    return None if overflows or not is_uniform(limits) else ops.Clip.between(low, high)


def _terms_of(operation: ops.Operation) -> list[_Term] | None:
    """Its steps in order, if it only adds, multiplies and divides by finite constants."""
    if not isinstance(operation, ops.Elementwise) or operation.arity != 1:
        return None
    terms: list[_Term] = []
    part = operation.expression
    while part.primitive != "operand":
        match part.operands:
            case inner, Expression("constant", _, np.ndarray() as c) if np.isfinite(c).all():
                function, part = part.primitive, inner
            case _:
                return None
        if function == "subtract":
            terms.append(("add", -c))
        elif function == "divide" and _are_powers_of_two(c):
            terms.append(("multiply", 1 / c))
        elif function in ("add", "multiply") or (function == "divide" and c.all()):
            terms.append((function, c))
        else:
            return None
    return _without_identities(terms[::-1])


def _scale_and_bias(terms: list[_Term], channels: int) -> tuple[Array, Array]:
    """In float64, those that do what the terms do."""
    scale, bias = np.ones(channels), np.zeros(channels)
    for function, values in terms:
        if function == "add":
            bias = bias + values
        elif function == "multiply":
            scale, bias = scale * values, bias * values
        else:
            scale, bias = scale / values, bias / values
    return scale, bias


def _without_identities(terms: list[_Term]) -> list[_Term]:
    return [term for term in terms if (term[1] != (0 if term[0] == "add" else 1)).any()]


def _are_powers_of_two(values: Array) -> bool:
    """Of moderate size, so that scaling by them is exact."""
    fractions, exponents = np.frexp(values)
    return bool(((np.abs(fractions) == 0.5) & (np.abs(exponents) <= 24)).all())
