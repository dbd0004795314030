"""One use of an ONNX operator, and the table of the functions that translate operators.

To add one, write a function from a `Call` to its results in a module of this package, and mark it
with `@operator("Name")`. The same function serves variables and constants. Plain arithmetic on
constants runs in NumPy, in their own types, since shapes need all 64 bits of an integer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import budget
from popcnn.formats.onnx.constants import as_constant, as_variable, by_evaluator
from popcnn.formats.onnx.variables import Value, Variable
from popcnn.graph.tensor import Array

_APPLIED_OPSET = 21
_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class Call:
    """A node, with the values of its inputs."""

    op_type: str
    inputs: tuple[Value | None, ...]
    attributes: Mapping[str, Any]
    opset: int  # of the default domain
    domain: str = ""
    output_count: int = 1
    read_outputs: frozenset[int] = frozenset({0})  # those that the graph goes on to use

    @property
    def is_constant(self) -> bool:
        return not any(isinstance(x, Variable) for x in self.inputs)

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def value(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise ModelError(f"it lacks input {index}")
        return value

    def values(self, count: int | None = None) -> list[Value]:
        """All its inputs, of which there must be `count` if that is given."""
        if count and len(self.inputs) > count:
            raise ValueError(f"it takes {count} inputs, not {len(self.inputs)}")
        return [self.value(index) for index in range(count or len(self.inputs))]

    def variable(self, index: int = 0) -> Variable:
        """If all inputs are constants, one stands in as a variable, and `results` computes it."""
        if isinstance(value := self.value(index), Variable):
            return value
        if not self.is_constant:
            raise ModelError(
                f"its input {index} is a constant while a later one is computed at run time. "
                f"popcnn needs weights and settings to be the constants"
            )
        return as_variable(value)

    def constant(self, index: int, default: Any = _REQUIRED) -> Array:
        if self.optional(index) is None and default is not _REQUIRED:
            return np.asarray(default)
        if isinstance(value := self.value(index), Variable):
            raise ModelError(
                f"its input {index} is computed at run time, but popcnn needs a constant there. "
                f"Export the model with that value as an initialiser"
            )
        return value

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self.attributes and default is _REQUIRED:
            raise ModelError(f"it lacks the attribute {name!r}")
        return self.attributes.get(name, default)

    def choice(self, name: str, *known: str) -> str:
        """An attribute that is one of `known`, and by default the first."""
        if (found := self.attribute(name, known[0])) not in known:
            raise ModelError(f"its {name} is {found!r}, and popcnn knows {', '.join(known)}")
        return str(found)

    def setting(self, index: int, name: str, default: Any = _REQUIRED) -> Any:
        """A flat list that is an input in later opsets, and an attribute in earlier ones."""
        if self.optional(index) is not None:
            return self.constant(index).ravel().tolist()
        found = self.attribute(name, default)
        return found if found is None else np.ravel(found).tolist()

    def axis(self, default: Any = _REQUIRED) -> int:
        return axes_of([self.attribute("axis", default)], self.value(0).ndim)[0]

    def results(self) -> Sequence[Value]:
        if self.is_constant:
            budget().folding.add(sum(x.size for x in self.inputs if x is not None))
        results = OPERATORS.get((self.domain, self.op_type), by_evaluator)(self)
        values = results if isinstance(results, Sequence) else [results]
        if self.is_constant:
            values = [as_constant(x) if isinstance(x, Variable) else x for x in values]
        return [x if isinstance(x, Variable) else np.asarray(x) for x in values]


Translate = Callable[[Call], Value | Sequence[Value]]
OPERATORS: dict[tuple[str, str], Translate] = {}  # by domain and name


def operator(*op_types: str, domains: Sequence[str] = ("",)) -> Callable[[Translate], Translate]:
    def register(translate: Translate) -> Translate:
        for key in itertools.product(domains, op_types):
            assert key not in OPERATORS, f"{key} has two translations"
            OPERATORS[key] = translate
        return translate

    return register


def apply(op_type: str, *inputs: Any, **attributes: Any) -> Value:
    """The first result of a plain operator, as opset 21 defines it.

    A Python number takes the type of the first input that has one, and a list becomes int64.
    """
    typed = (x.dtype for x in inputs if isinstance(x, Variable | np.ndarray | np.generic))
    number_type = next(typed, np.dtype(np.float32))

    def as_value(x: Any) -> Value | None:
        if x is None or isinstance(x, Variable):
            return x
        if isinstance(x, np.ndarray | np.generic):
            return np.asarray(x)
        return np.asarray(x, np.int64 if isinstance(x, Sequence) else number_type)

    return Call(op_type, tuple(map(as_value, inputs)), attributes, _APPLIED_OPSET).results()[0]


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    """Counted from the front."""
    if not all(-rank <= axis < rank for axis in axes) or len({a % rank for a in axes}) < len(axes):
        raise ModelError(f"its axes {list(axes)} do not suit a tensor with {rank} axes")
    return [axis % rank for axis in axes]
