"""`RNN`, `GRU` and `LSTM`, unrolled: each step is a dense layer and element-wise operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import budget
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.arithmetic import activate
from popcnn.formats.onnx.variables import FLOAT, Value, Variable, retyped

_Function = Callable[[Value], Value]
# The operators that may be activations, with how many of alpha and beta each takes.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), 1),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), 2),
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each state is (batch, size)."""

    call: Call
    direction: int
    size: int
    functions: Sequence[_Function]

    def parameter(self, index: int, start: int, stop: int) -> Value | None:
        """Its part of an input, for the gates from `start` up to `stop`."""
        if (values := self.call.optional(index)) is None:
            return None
        own = apply("Gather", values, np.int64(self.direction))
        return apply("Slice", own, [start * self.size], [stop * self.size], [0])

    def recur(self, state: Value, start: int, stop: int) -> Value:
        """What a state adds to these gates. The biases of both kinds are in one input."""
        gates = _KINDS[self.call.op_type].gates
        weights, bias = (
            self.parameter(2, start, stop),
            self.parameter(3, gates + start, gates + stop),
        )
        return apply("Gemm", state, weights, bias, transB=1)

    def gates(self, sums: Value) -> list[Value]:
        starts = range(0, sums.shape[1], self.size)
        return [apply("Slice", sums, [start], [start + self.size], [1]) for start in starts]

    def activate(self, function: int, x: Value) -> Value:
        limit = self.call.attribute("clip", None)
        return self.functions[function](x if limit is None else apply("Clip", x, -limit, limit))


def _plain_step(cell: _Cell, fed: Value, hidden: Value) -> list[Value]:
    return [cell.activate(0, apply("Add", cell.recur(hidden, 0, 1), fed))]


def _gru_step(cell: _Cell, fed: Value, hidden: Value) -> list[Value]:
    resets_last = cell.call.attribute("linear_before_reset", 0)
    inputs, sums = cell.gates(fed), cell.gates(cell.recur(hidden, 0, 3 if resets_last else 2))
    update, reset = (cell.activate(0, apply("Add", sums[at], inputs[at])) for at in (0, 1))
    if resets_last:
        recalled = apply("Mul", reset, sums[2])
    else:
        recalled = cell.recur(apply("Mul", reset, hidden), 2, 3)
    new = cell.activate(1, apply("Add", recalled, inputs[2]))
    return [apply("Add", apply("Mul", apply("Sub", 1, update), new), apply("Mul", update, hidden))]


def _lstm_step(cell: _Cell, fed: Value, hidden: Value, memory: Value) -> list[Value]:
    sums = cell.gates(apply("Add", cell.recur(hidden, 0, 4), fed))

    def gate(number: int, seen: Value) -> Value:
        total, peephole = sums[number], cell.parameter(7, number, number + 1)
        total = total if peephole is None else apply("Add", total, apply("Mul", seen, peephole))
        return cell.activate(0, total)

    admit = gate(0, memory)
    keep = apply("Sub", 1, admit) if cell.call.attribute("input_forget", 0) else gate(2, memory)
    memory = apply(
        "Add", apply("Mul", keep, memory), apply("Mul", admit, cell.activate(1, sums[3]))
    )
    return [apply("Mul", gate(1, memory), cell.functions[2](memory)), memory]


@dataclass(frozen=True)
class _Kind:
    step: Callable[..., list[Value]]
    gates: int
    states: int
    activations: tuple[str, ...]


_KINDS = {
    "RNN": _Kind(_plain_step, 1, 1, ("Tanh",)),
    "GRU": _Kind(_gru_step, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": _Kind(_lstm_step, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
}


@operator(*_KINDS)
def _recur(call: Call) -> list[Value]:
    kind, x, recurrent = _KINDS[call.op_type], call.value(0), call.value(2)
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    size = call.attribute("hidden_size", recurrent.shape[-1])
    rows = (len(backwards), kind.gates * size)
    if x.ndim != 3 or (call.value(1).shape, recurrent.shape) != (
        (*rows, x.shape[2]),
        (*rows, size),
    ):
        raise ModelError(
            f"its weights {call.value(1).shape} and {recurrent.shape} do not suit its input "
            f"{x.shape}, its direction and its hidden_size"
        )
    is_batch_first = call.attribute("layout", 0)
    x = x if is_batch_first else x.transpose((1, 0, 2))
    batch, steps, _ = x.shape
    limits.RECURRENT_STEPS.require(steps * len(backwards))
    budget().weights.add(steps * recurrent.size * FLOAT.itemsize)  # each step holds a copy
    functions, each = [*_functions(call, kind, len(backwards))], len(kind.activations)
    outputs, finals = [], []
    for number, is_backwards in enumerate(backwards):
        cell = _Cell(call, number, size, functions[number * each :])
        firsts = [_first_state(cell, 5 + state, batch) for state in range(kind.states)]
        hidden, states = _unrolled(cell, x, firsts, is_backwards)
        outputs.append(hidden)
        finals.append(states)
    by_step = [hidden for step in zip(*outputs, strict=True) for hidden in step]
    y = apply("Concat", *by_step, axis=1).reshape((batch, steps, len(backwards), size))
    lasts = [
        apply("Concat", *own, axis=1).reshape((batch, len(backwards), size))
        for own in zip(*finals, strict=True)
    ]
    if not is_batch_first:
        y, lasts = y.transpose((1, 2, 0, 3)), [last.transpose((1, 0, 2)) for last in lasts]
    return [retyped(result, x.dtype) for result in (y, *lasts)]


def _unrolled(
    cell: _Cell, x: Value, states: list[Value], is_backwards: bool
) -> tuple[list[Value], list[Value]]:
    """Each step's output, and the last states. Past its length, a sequence gives 0 and waits."""
    kind, (batch, steps, _) = _KINDS[cell.call.op_type], x.shape
    weights, bias = cell.parameter(1, 0, kind.gates), cell.parameter(3, 0, kind.gates)
    fed = apply("MatMul", x, apply("Transpose", weights))
    fed = fed if bias is None else apply("Add", fed, bias)
    lengths, outputs = cell.call.optional(4), {}
    for step in range(steps)[:: -1 if is_backwards else 1]:
        own = apply("Gather", fed, np.int64(step), axis=1)
        # Stored before the dense layer runs, it can be added in that layer's stage.
        new = kind.step(cell, own.in_order() if isinstance(own, Variable) else own, *states)
        outputs[step] = new[0]
        if lengths is not None and not (isinstance(lengths, np.ndarray) and step < lengths.min()):
            runs = apply("Greater", lengths.reshape((batch, 1)), step)
            outputs[step] = apply("Where", runs, new[0], np.float32(0))
            new = [apply("Where", runs, *pair) for pair in zip(new, states, strict=True)]
        states = new
    if lengths is not None and not (isinstance(lengths, np.ndarray) and lengths.all()):
        has_run = apply("Greater", lengths.reshape((batch, 1)), 0)
        states = [apply("Where", has_run, state, np.float32(0)) for state in states]
    return [outputs[step] for step in range(steps)], states


def _first_state(cell: _Cell, index: int, batch: int) -> Value:
    if (given := cell.call.optional(index)) is None:
        return np.zeros((batch, cell.size), cell.call.value(0).dtype)
    axis = 1 if cell.call.attribute("layout", 0) else 0
    return apply("Gather", given, np.int64(cell.direction), axis=axis)


def _functions(call: Call, kind: _Kind, directions: int) -> Iterator[_Function]:
    """An activation that takes an alpha or a beta takes the next one that is left."""
    names = call.attribute("activations", None) or kind.activations * directions
    if len(names) < len(kind.activations) * directions:
        raise ModelError(f"it needs {len(kind.activations) * directions} activations, not {names}")
    known = {name.lower(): name for name in _ACTIVATIONS}
    waiting = {key: [*call.attribute(f"activation_{key}", [])] for key in ("alpha", "beta")}
    for written in names:
        if (name := known.get(written.lower())) is None:
            raise ModelError(
                f"its activation is {written!r}, and popcnn knows {', '.join(_ACTIVATIONS)}"
            )
        keys = ("alpha", "beta")[: _ACTIVATIONS[name]]
        yield functools.partial(
            activate, name, **{key: waiting[key].pop(0) for key in keys if waiting[key]}
        )
