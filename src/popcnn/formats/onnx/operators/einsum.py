"""`Einsum`, as transposes, sums and matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from popcnn.errors import ModelError
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.variables import Value, Variable

Labels = Sequence[str]  # letters; or numbers, for the axes of an ellipsis, counted from the back
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True)
class _Term:
    """An operand, with a label for each axis."""

    x: Value
    labels: Labels

    def lengths(self, labels: Labels) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Labels) -> Value:
        return self.x.transpose([self.labels.index(label) for label in labels])

    def summed_to(self, kept: set[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        sums = apply("ReduceSum", self.x, axes, keepdims=0) if axes else self.x
        return _Term(sums, [label for label in self.labels if label in kept])


@operator("Einsum")
def _einsum(call: Call) -> Value:
    operands = call.values()
    given, wanted = _parse(call.attribute("equation"), [x.ndim for x in operands])
    lengths: dict[str, int] = {}
    for x, labels in zip(operands, given, strict=True):
        for label, length in zip(labels, x.shape, strict=True):
            if length != 1 and lengths.setdefault(label, length) != length:
                shapes = " and ".join(str(x.shape) for x in operands)
                raise ModelError(f"its equation does not suit the shapes {shapes}")
    total, *waiting = map(_simplified, operands, given)
    while waiting:
        term, *waiting = waiting
        total = _product(total, term, {*wanted, *(x for later in waiting for x in later.labels)})
    y = total.summed_to(set(wanted)).arranged([label for label in wanted if label in lengths])
    return y.reshape([lengths.get(label, 1) for label in wanted])


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    fault = ModelError(f"its equation {equation!r} does not suit inputs with {list(ranks)} axes")

    def labels_of(text: str, rank: int | None, hidden: int = 0) -> Labels:
        if not (found := _TERM.fullmatch(text)):
            raise fault
        front, dots, back = found.groups()
        hidden = hidden if rank is None else rank - len(front + back)
        if hidden < 0 or (hidden and not dots and rank is not None):
            raise fault
        return [*front, *map(str, range(hidden if dots else 0, 0, -1)), *back]

    if len(texts := left.split(",")) != len(ranks):
        raise fault
    given = list(map(labels_of, texts, ranks))
    counts = Counter(label for labels in given for label in labels)
    lone = "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    wanted = labels_of(right if arrow else f"...{lone}", None, sum(map(str.isdigit, counts)))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
        raise fault
    return given, wanted


def _simplified(x: Value, labels: Labels) -> _Term:
    """Without axes of length 1, which broadcast, and with a diagonal for each repeated label."""
    labels = [label for label, length in zip(labels, x.shape, strict=True) if length != 1]
    x = x.reshape([length for length in x.shape if length != 1])
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        same = [axis for axis, other in enumerate(labels) if other == label]
        others = [axis for axis in range(x.ndim) if axis not in same]
        length, shape = x.shape[same[0]], [x.shape[axis] for axis in others]
        x = x.transpose([*others, *same]).reshape([*shape, length ** len(same)])
        step = sum(length**power for power in range(len(same)))
        x = apply("Slice", x, [0], [x.shape[-1]], [-1], [step])
        labels = [*(labels[axis] for axis in others), label]
    return _Term(x, labels)


def _product(left: _Term, right: _Term, kept: set[str]) -> _Term:
    if isinstance(right.x, Variable) and not isinstance(left.x, Variable):
        left, right = right, left
    left, right = left.summed_to({*kept, *right.labels}), right.summed_to({*kept, *left.labels})
    stack = [label for label in left.labels if label in right.labels and label in kept]
    inner = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    # The rows keep their own axes, so that a map stays where it is stored.
    outer, depth = left.lengths([*stack, *rows]), math.prod(left.lengths(inner))
    first = left.arranged([*stack, *rows, *inner]).reshape([*outer, 1, depth])
    shape = [*left.lengths(stack), *[1] * len(rows), depth, math.prod(right.lengths(columns))]
    y = apply("MatMul", first, right.arranged([*stack, *inner, *columns]).reshape(shape))
    return _Term(y.reshape([*outer, *right.lengths(columns)]), [*stack, *rows, *columns])
