"""Finds the first layer at which an engine leaves the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn import Engine, Model
from popcnn.backends.reference import evaluate
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Activation, MeanPool, Quantize, Threshold, is_conv
from popcnn.graph.operations.base import along_channels
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8, Array
from popcnn.runtime.model import network_of

# Shares of a layer's largest value. Float sums depend on their order, and a half has 11 bits.
FLOAT_TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2


@dataclass(frozen=True)
class Difference:
    layer: str
    count: int
    total: int
    largest: float | None  # None if it is not finite
    margin: float | None  # of a sign or a byte: how far from a step the farthest flipped value lies
    within_rounding: bool  # whether the order of a float sum can explain that margin


class Comparison:
    """Bits, bytes and integers must be equal; floats, within a share of their largest value."""

    def __init__(self, model: Model, engine: Engine, tolerance: float) -> None:
        self.tolerance = tolerance
        self.inputs = 0
        self.float_error = 0.0  # the largest share that was tolerated
        self.difference: Difference | None = None
        self._graph, self._engine = network_of(model).graph, engine
        self._interface = network_of(model).interface
        self._reference = model.compile("reference")

    def include(self, inputs: Sequence[Array]) -> None:
        if self.difference is None:
            self.difference = self._first_difference(inputs)
            self.inputs += len(inputs[0])

    def _first_difference(self, inputs: Sequence[Array]) -> Difference | None:
        graph, engine = self._graph, self._engine
        outputs, traced = engine(*inputs), engine.trace(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        results = [traced, dict(zip(graph.outputs, outputs, strict=True))]
        if self._interface:  # the same kernels, without the source's shapes and types
            results[1] = engine.trace(*inputs, layers=graph.outputs)
        # Asking for sums takes a stage off its fastest path, so bits and bytes also go alone.
        if narrow := [x for x in graph.producers if graph.types[x].format in (BINARY, UINT8)]:
            results.append(engine.trace(*inputs, layers=narrow))
        expected = self._expected(inputs, traced)
        for node in graph.nodes:
            for actual in (result[node.name] for result in results if node.name in result):
                if difference := self._compare(node, actual, expected):
                    return difference
        return None

    def _expected(self, inputs: Sequence[Array], traced: Mapping[str, Array]) -> dict[str, Array]:
        """Where there are float layers, each is given the device's own values to work on.

        Otherwise one last bit of a float would move a byte, and with it every layer that follows.
        """
        graph = self._graph
        if not any(
            isinstance(node.operation, Activation | MeanPool) or is_conv(node.operation, FLOAT32)
            for node in graph.nodes
        ):
            return self._reference.trace(*inputs)
        first = [node.name for node in graph.nodes if graph.inputs.keys() & node.operands]
        expected = self._reference.trace(*inputs, layers=first)
        for node in (node for node in graph.nodes if node.name not in first):
            alone = Graph({x: graph.types[x] for x in node.operands}, (node,), (node.name,))
            (expected[node.name],) = evaluate(alone, [traced[x] for x in alone.inputs])
        return expected

    def _compare(
        self, node: Node, actual: Array, expected: Mapping[str, Array]
    ) -> Difference | None:
        wanted = expected[node.name]
        difference = compare_layer(node.name, actual, wanted, self.tolerance, node, expected)
        is_float = self._graph.types[node.name].format == FLOAT32
        if not difference and is_float and (size := largest_finite(wanted)):
            with np.errstate(invalid="ignore"):
                self.float_error = max(self.float_error, largest_finite(actual - wanted) / size)
        return difference


def compare_layer(
    layer: str,
    actual: Array,
    wanted: Array,
    tolerance: float,
    step: Node,
    tensors: Mapping[str, Array],
) -> Difference | None:
    """If `step` is the sign or quantiser behind the layer, its operand gives the margin."""
    allowed = tolerance * largest_finite(wanted) if actual.dtype.kind == "f" else 0
    wrong = ~np.isclose(actual, wanted, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    largest = finite_or_none(np.abs(actual[wrong].astype(np.float64) - wanted[wrong]).max())
    margin, operand = None, tensors.get(step.operands[0])
    if operand is not None and isinstance(step.operation, Threshold | Quantize):
        margin = finite_or_none(_distances(step.operation, operand)[wrong].max())
    rounding = (
        operand is not None
        and margin is not None
        and operand.dtype.kind == "f"
        and margin <= tolerance * largest_finite(operand)
    )
    return Difference(layer, int(wrong.sum()), wrong.size, largest, margin, rounding)


def _distances(operation: Threshold | Quantize, operand: Array) -> Array:
    """From each value to the nearest at which the result steps."""
    values = operand.astype(np.float64)
    if isinstance(operation, Threshold):
        return np.asarray(np.abs(values - along_channels(operation.levels, values)))
    return np.abs(values * operation.factor % 1 - 0.5) / operation.factor


def largest_finite(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
