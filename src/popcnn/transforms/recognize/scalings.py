"""A run of per-channel sums, products, quotients and clips, and the fewest operations for it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.tensor import Array
from popcnn.transforms.recognize.steps import is_uniform, tabulate

_Term = tuple[str, Array]  # "add", "multiply" or "divide", by a value for each channel


@dataclass
class Segment:
    """Terms, then perhaps a clip."""

    terms: list[_Term] = field(default_factory=list)
    clip: ops.Clip | None = None

    def line(self, channels: int) -> tuple[Array, Array]:
        """The scale and bias, in float64, that do what the terms do."""
        scale, bias = np.ones(channels), np.zeros(channels)
        for function, values in self.terms:
            if function == "add":
                bias = bias + values
            elif function == "multiply":
                scale, bias = scale * values, bias * values
            else:
                scale, bias = scale / values, bias / values
        return scale, bias

    def merged(self, channels: int) -> Segment:
        """With one product and one sum, which round differently. One that would overflow stays."""
        scale, bias = (values.astype(np.float32) for values in self.line(channels))
        if not (np.isfinite(scale).all() and np.isfinite(bias).all()):
            return self
        return Segment(_without_identities([("multiply", scale), ("add", bias)]), self.clip)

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


def terms_of(operation: ops.Operation) -> list[_Term] | None:
    match operation:
        case ops.Affine(scale, bias):
            return _without_identities([("multiply", scale), ("add", bias)])
        case ops.Normalize(mean, scale):
            return _without_identities([("add", -mean), ("multiply", scale)])
        case ops.WithConstant("divide", values, False) if (
            np.isfinite(values) & (values != 0)
        ).all():
            exact = _are_powers_of_two(values)
            return _without_identities([("multiply", 1 / values) if exact else ("divide", values)])
    return None


def segments_of(run: list[ops.Operation]) -> list[Segment]:
    """The same results to the bit, with terms ahead of clips and joined where they can be."""
    segments = [Segment()]
    for operation in run:
        if isinstance(operation, ops.Clip):
            segments[-1].clip = _both(segments[-1].clip, operation)
        for term in terms_of(operation) or []:
            last = segments[-1]
            if last.clip and (moved := _clip_after(last.clip, term)):
                last.clip = moved
            elif last.clip:
                segments.append(Segment())
            segments[-1].terms = _without_identities(_joined(segments[-1].terms, term))
    return segments


def _without_identities(terms: list[_Term]) -> list[_Term]:
    return [term for term in terms if (term[1] != (0 if term[0] == "add" else 1)).any()]


def _are_powers_of_two(values: Array) -> bool:
    """Of moderate size, so that scaling by them is exact."""
    fractions, exponents = np.frexp(values)
    return bool(((np.abs(fractions) == 0.5) & (np.abs(exponents) <= 24)).all())


def _joined(terms: list[_Term], term: _Term) -> list[_Term]:
    """A product with a power of two rounds nothing, so it joins an earlier product."""
    function, values = term
    if function == "multiply" and terms:
        last, earlier = terms[-1]
        product = earlier * values
        if np.isfinite(product).all():
            if last == "multiply" and any(map(_are_powers_of_two, (earlier, values))):
                return [*terms[:-1], (last, product)]
            if last == "add" and len(terms) > 1 and _are_powers_of_two(values):
                return [*_joined(terms[:-1], term), (last, product)]
    return [*terms, term]


def _limits(clip: ops.Clip) -> Array:
    low, high = clip.low, clip.high
    return np.array([[-np.inf if low is None else low], [np.inf if high is None else high]], "f")


def _clip_to(limits: Array) -> ops.Clip | None:
    low, high = map(float, limits[:, 0])
    if low == np.inf or high == -np.inf or (low, high) == (-np.inf, np.inf):
        return None
    return ops.Clip(None if low == -np.inf else low, None if high == np.inf else high)


def _both(first: ops.Clip | None, second: ops.Clip) -> ops.Clip | None:
    return _clip_to(tabulate(second, _limits(first))) if first else second


def _clip_after(clip: ops.Clip, term: _Term) -> ops.Clip | None:
    """The clip that does the same behind a rising term, if all channels can share one."""
    function, values = term
    limits = tabulate(ops.WithConstant(function, values), _limits(clip))
    rises = function == "add" or (values > 0).all()
    return _clip_to(limits) if rises and is_uniform(limits) else None
