"""Finds the first layer at which an engine leaves the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn import Engine, Model
from popcnn.graph.graph import Node
from popcnn.graph.operations import Threshold
from popcnn.graph.tensor import Array, Kind

# Float sums depend on their order. This share of a layer's largest value allows for that.
FLOAT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    layer: str
    count: int
    total: int
    largest: float | None  # None if it is not finite
    margin: float | None  # of a sign: how far from its threshold the farthest flipped value lies
    within_rounding: bool  # whether the order of a float sum can explain that margin


def first_difference(model: Model, engine: Engine, inputs: Sequence[Array]) -> Difference | None:
    graph = model._network.graph
    expected = model.compile("reference").trace(*inputs)
    outputs = engine(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = [engine.trace(*inputs), dict(zip(graph.outputs, outputs, strict=True))]
    # Asking for sums takes a stage off its fastest path, so the bits are also traced alone.
    if bits := [name for name in graph.producers if graph.types[name].kind is Kind.BITS]:
        results.append(engine.trace(*inputs, layers=bits))
    for node in graph.nodes:
        for actual in (result[node.name] for result in results if node.name in result):
            wanted = expected[node.name]
            tolerance = _tolerance(wanted) if graph.types[node.name].kind is Kind.FLOAT else 0
            wrong = ~np.isclose(actual, wanted, rtol=0, atol=tolerance, equal_nan=True)
            if wrong.any():
                largest = _finite(np.abs(actual[wrong].astype(np.float64) - wanted[wrong]).max())
                margin, rounding = _margin(node, expected, wrong)
                count = int(wrong.sum())
                return Difference(node.name, count, wrong.size, largest, margin, rounding)
    return None


def _margin(node: Node, expected: Mapping[str, Array], wrong: Array) -> tuple[float | None, bool]:
    operand = expected.get(node.operands[0])
    if operand is None or not isinstance(node.operation, Threshold):
        return None, False
    distances = np.abs(np.moveaxis(operand, 1, -1).astype(np.float64) - node.operation.levels)
    margin = distances[np.moveaxis(wrong, 1, -1)].max()
    return _finite(margin), operand.dtype.kind == "f" and bool(margin <= _tolerance(operand))


def _tolerance(values: Array) -> float:
    return FLOAT_TOLERANCE * float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
