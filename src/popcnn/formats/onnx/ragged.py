"""Tensors with an axis whose length depends on the data, as after `NonZero` or `NonMaxSuppression`.

Such a *ragged* axis gets its greatest length. A run-time count says how many of its first entries
are real, and the rest hold anything. That gives the right answer through operators that treat each
entry alone. Any other use is refused, and an output's spare entries are filled.

To see where a node puts that axis, it is translated a second time, on *twins* of its inputs whose
ragged axes are longer. A constant that follows from a ragged shape has a twin too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.operators import Call, apply, axes_of
from popcnn.formats.onnx.operators.arithmetic import ELEMENTWISE
from popcnn.formats.onnx.variables import Tensor, Value, Variable, retyped, storable
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import FLOAT32, Array, TensorType

# For each source: the ragged axis of its result. On the other, the last index is negative if spare.
_SOURCES = {"NonZero": 1, "NonMaxSuppression": 0}
_GATHERS = ("Gather", "GatherElements", "GatherND")
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# If the result of one of these is still ragged, each real entry came from real ones.
_ENTRY_BY_ENTRY = {
    *(*ELEMENTWISE, *_GATHERS, *_RESHAPES),
    *(
        "Concat",
        "Expand",
        "Identity",
        "Pad",
        "Slice",
        "Split",
        "Tile",
        "Transpose",
        "Gemm",
        "MatMul",
    ),
    *("ArgMax", "ArgMin", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
}
_MEASURES = ("Shape", "Size")
_TAKE_SHAPES = ("Expand", "Pad", "Reshape", "Slice", "Tile")  # as their later inputs
_PICK_FROM_SHAPES = ("Gather", "Shape", "Slice", "Split")


@dataclass(frozen=True)
class _Length:
    count: Value  # a scalar
    most: int


@dataclass(frozen=True)
class _Dependent:
    """A value that depends on a length. Its twin is what it would be if `most` were one more."""

    value: Value
    twin: Value
    length: _Length

    @property
    def axis(self) -> int | None:
        pairs = enumerate(zip(self.value.shape, self.twin.shape, strict=True))
        return next((axis for axis, (own, other) in pairs if own != other), None)

    @property
    def count(self) -> Value:
        """Of real entries. After a reshape, each of the length's own may have become several."""
        assert self.axis is not None
        return apply("Mul", self.length.count, self.value.shape[self.axis] // self.length.most)

    @property
    def tells_length(self) -> bool:
        """Whether it is a constant whose values depend on the length, and not only its shape."""
        if not isinstance(self.value, np.ndarray):
            return False
        start = np.asarray(self.twin)[tuple(map(slice, self.value.shape))]
        return self.axis is None or not np.array_equal(start, self.value)

    def filled(self, fill: float) -> Value:
        assert self.axis is not None
        length, later = self.value.shape[self.axis], self.value.ndim - 1 - self.axis
        require_table_size(length)
        numbers = np.arange(length, dtype=np.float32).reshape(length, *[1] * later)
        return apply("Where", apply("Less", numbers, self.count), self.value, np.float32(fill))


class RaggedValues:
    """Follows such values through a graph, by their names."""

    def __init__(self) -> None:
        self._known: dict[str, _Dependent] = {}

    def results(self, call: Call, reads: Sequence[str], gives: Sequence[str]) -> Sequence[Value]:
        found = {at: self._known[name] for at, name in enumerate(reads) if name in self._known}
        if call.op_type in _SOURCES and not call.is_constant:
            (result,) = _without_spares(call, found).results()
            if isinstance(result, Variable):
                self._known[gives[0]] = _started(result, _SOURCES[call.op_type])
            return [result]
        if not found:
            return call.results()
        _require_entry_by_entry(call, found)
        inputs = (found[at].twin if at in found else x for at, x in enumerate(call.inputs))
        longer = replace(call, inputs=tuple(inputs))
        if call.op_type == "Pad":
            _require_padding_at_end(found, call, longer)
            call = _filled(call, 0, found[0], (call.setting(2, "value", 0.0) or [0.0])[0])
        results = call.results()
        for name, result, twin in zip(gives, results, longer.results(), strict=False):
            if dependent := _continued(call, found, result, twin):
                self._known[name] = dependent
        return results

    def as_output(self, name: str, value: Value) -> Value:
        if (dependent := self._known.get(name)) is None:
            return value
        if dependent.tells_length:
            raise _refusal(f"its output {name!r} follows from")
        return dependent.filled(_spare_value(value))

    def rename(self, old: Sequence[str], new: Sequence[str]) -> None:
        self._known |= {
            b: self._known[a] for a, b in zip(old, new, strict=False) if a in self._known
        }

    def require_fixed(self, name: str) -> None:
        if name in self._known:
            raise _refusal("it depends on")


def with_spare_entries(y: Array, shape: Sequence[int]) -> Array:
    """Another runtime's output as popcnn gives it, if an axis is shorter than in `shape`."""
    missing = [(0, max(full - own, 0)) for full, own in zip(shape, y.shape, strict=False)]
    is_ragged = y.ndim == len(shape) and np.any(missing)
    return np.pad(y, missing, constant_values=_spare_value(y)) if is_ragged else y


def _spare_value(y: Value) -> int:
    return OUTSIDE if y.dtype.kind == "i" else 0


def _started(result: Variable, axis: int) -> _Dependent:
    other = 1 - axis
    last = result.pick(other, range(result.shape[other] - 1, result.shape[other]))
    count = apply("ReduceSum", retyped(apply("GreaterOrEqual", last, 0)), keepdims=0)
    return _along(result, axis, count)


def _along(x: Value, axis: int, count: Value) -> _Dependent:
    shape = [length + (at == axis) for at, length in enumerate(x.shape)]
    twin = Variable.of(Tensor(TensorType(FLOAT32, storable(shape)), 1), shape, x.dtype)
    return _Dependent(x, twin, _Length(count, x.shape[axis]))


def _without_spares(call: Call, found: dict[int, _Dependent]) -> Call:
    """A source's own ragged input gets spare entries that it passes over."""
    if not found:
        return call
    axes = {at: x.axis for at, x in found.items() if not x.tells_length}
    if len(axes) == len(found):
        if call.op_type == "NonZero":
            return _filled(call, 0, found[0], 0)
        if axes == {0: 1, 1: 2}:  # the boxes of a suppression, and their scores
            return _filled(call, 1, found[1], np.nan)
    raise _refusal("it works across")


def _filled(call: Call, index: int, x: _Dependent, fill: float) -> Call:
    return replace(call, inputs=(*call.inputs[:index], x.filled(fill), *call.inputs[index + 1 :]))


def _require_padding_at_end(found: dict[int, _Dependent], *calls: Call) -> None:
    for call in calls:
        rank, is_constant = call.value(0).ndim, call.attribute("mode", "constant") == "constant"
        axes = axes_of(call.setting(3, "axes", range(rank)), rank)
        before = dict(zip(axes, call.setting(1, "pads"), strict=False))
        if 0 not in found or 2 in found or before.get(found[0].axis or 0) or not is_constant:
            raise _refusal("it works across")


def _require_entry_by_entry(call: Call, found: dict[int, _Dependent]) -> None:
    if call.op_type in _MEASURES or _is_on_lengths(call, found):
        return
    if call.op_type not in _ENTRY_BY_ENTRY:
        raise _refusal("it works across")
    if any(x.tells_length for at, x in found.items() if not (at and call.op_type in _TAKE_SHAPES)):
        raise _refusal("it computes with")


def _is_on_lengths(call: Call, found: dict[int, _Dependent]) -> bool:
    """Whether it is arithmetic on shapes."""
    return call.is_constant and all(x.tells_length for x in found.values())


def _continued(
    call: Call, found: dict[int, _Dependent], result: Value, twin: Value
) -> _Dependent | None:
    """None if the result no longer depends on a length."""
    ragged = [x for x in found.values() if not x.tells_length]
    source = found.get(1) if call.op_type in _GATHERS else None
    source = source or next(iter([*ragged, *found.values()]))
    y = _Dependent(result, twin, source.length)
    if call.op_type in _MEASURES or (_is_on_lengths(call, found) and result.shape == twin.shape):
        is_same = np.array_equal(np.asarray(result), np.asarray(twin))
        return None if is_same and call.op_type in _PICK_FROM_SHAPES else y
    if call.op_type == "Slice" and list(found) == [0] and _slices_from_start(call, source):
        assert source.axis is not None
        return _along(result, source.axis, apply("Min", source.count, result.shape[source.axis]))
    if call.op_type == "Pad" and result.shape == twin.shape:
        return None
    growth = [other - own for own, other in zip(result.shape, twin.shape, strict=False)]
    if result.ndim != twin.ndim or np.count_nonzero(growth) != 1 or y.axis is None:
        raise _refusal("it works across")
    if result.shape[y.axis] != growth[y.axis] * y.length.most or not _keeps_order(call, found, y):
        raise _refusal("it works across")
    return y


def _slices_from_start(call: Call, x: _Dependent) -> bool:
    """Whether it takes the first entries of the ragged axis. Other slices of that are refused."""
    starts, ends = call.setting(1, "starts"), call.setting(2, "ends")
    axes = axes_of(call.setting(3, "axes", range(len(starts))), x.value.ndim)
    if x.axis not in axes:
        return False
    at = axes.index(x.axis)
    if starts[at] or ends[at] < 1 or call.setting(4, "steps", [1] * len(starts))[at] != 1:
        raise _refusal("it works across")
    return True


def _keeps_order(call: Call, found: dict[int, _Dependent], y: _Dependent) -> bool:
    """Whether the real entries still come first."""
    if call.op_type in _RESHAPES and (x := found.get(0)):
        return math.prod(x.value.shape[: x.axis]) == math.prod(y.value.shape[: y.axis])
    if call.op_type in ("Pad", "Slice"):  # by amounts that are fixed
        return list(found) == [0]
    if call.op_type == "Concat":
        return call.axis() != y.axis
    if call.op_type == "Tile":
        return 0 not in found or call.value(0).shape[y.axis or 0] == y.value.shape[y.axis or 0]
    return True


def _refusal(verb: str) -> ModelError:
    return ModelError(
        f"{verb} a length that is only known at run time, from a NonZero or a NonMaxSuppression. "
        f"popcnn can only gather such entries, compute on each alone, keep the first few, and pad "
        f"them to a fixed length. Export the model without its post-processing"
    )
