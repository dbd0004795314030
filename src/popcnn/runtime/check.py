"""`popcnn check`: compares an engine with the NumPy reference, layer by layer.

It also holds what `check_source` shares with it: how one layer is compared.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from popcnn.graph.graph import Node
from popcnn.graph.operations import Activation, MeanPool, Quantize, Threshold, is_conv
from popcnn.graph.operations.base import along_channels
from popcnn.graph.tensor import BINARY, FLOAT32, Array, Format
from popcnn.runtime.devices import precision_named
from popcnn.runtime.engine import Engine
from popcnn.runtime.model import Model, network_of
from popcnn.runtime.random_inputs import Levels, random_floats, random_pixels

# Shares of a layer's largest value. Float sums depend on their order, fp16 has 11 bits, bf16 8.
FLOAT_TOLERANCE, FP16_TOLERANCE, BF16_TOLERANCE = 1e-4, 1e-2, 4e-2


def tolerance_for(precision: str) -> float:
    narrow = {"fp16": FP16_TOLERANCE, "bf16": BF16_TOLERANCE}
    return narrow.get(precision_named(precision), FLOAT_TOLERANCE)


class Report(NamedTuple):
    agrees: bool
    record: dict[str, object]  # for programs
    lines: list[str]  # for people


class Comparison(ABC):
    """Include any number of batches, then ask for the report."""

    def __init__(self, model: Model, engine: Engine, tolerance: float) -> None:
        self.model, self.engine, self.tolerance = model, engine, tolerance
        self.network = network_of(model)
        self.inputs = 0  # how many were compared
        self.input_levels: Sequence[Levels | None] | None = None  # if not the declared types'

    def include_random(self, batch: int) -> None:
        """Random floats; and as many pixels, if the model takes them."""
        self.include(random_floats(self.model, batch, self.input_levels))
        if self.model.preprocessing:
            self.include(random_pixels(self.model, batch))

    @abstractmethod
    def include(self, inputs: Sequence[Array]) -> None:
        """Compares one batch, which has an array for each of the model's inputs."""

    @abstractmethod
    def report(self) -> Report: ...


class ReferenceComparison(Comparison):
    """Bits and integers must be equal; floats, within a share of their layer's largest value."""

    def __init__(self, model: Model, engine: Engine, tolerance: float) -> None:
        super().__init__(model, engine, tolerance)
        self.float_error = 0.0  # the largest share that was tolerated
        self.difference: Difference | None = None
        self._reference = model.compile("reference")

    def include(self, inputs: Sequence[Array]) -> None:
        if self.difference is None:
            self.difference = self._first_difference(inputs)
            self.inputs += len(inputs[0])

    def report(self) -> Report:
        device, difference = self.engine.summary().device, self.difference
        record: dict[str, object] = {
            "device": device,
            "inputs": self.inputs,
            "difference": asdict(difference) if difference else None,
            "float_error": self.float_error,
            "tolerance": self.tolerance,
        }
        if difference:
            lines = [f"{device} differs from the reference. {difference}"]
            if difference.within_rounding:
                lines.append(
                    "An integer mean and a scale that is a power of two make the sums of pixels "
                    "exact"
                )
            return Report(False, record, lines)
        lines = [f"{device} agrees with the reference at every layer, on {self.inputs:,} input(s)"]
        if self.float_error:
            lines.append(
                f"Floats differ by at most {self.float_error:.2g} of their layer's largest "
                f"value, and {self.tolerance:g} is allowed"
            )
        return Report(True, record, lines)

    def _first_difference(self, inputs: Sequence[Array]) -> Difference | None:
        graph, engine = self.network.graph, self.engine
        outputs, traced = as_tuple(engine(*inputs)), engine.trace(*inputs)
        results = [traced, dict(zip(graph.outputs, outputs, strict=True))]
        if self.network.interface:  # the same kernels, without the source's shapes and types
            results[1] = engine.trace(*inputs, layers=graph.outputs)
        # Tracing a stage's sums takes it off its fastest path, so its binary and int8 results
        # are also traced without them.
        if narrow := [x for x in graph.producers if _is_narrow(graph.types[x].format)]:
            results.append(engine.trace(*inputs, layers=narrow))
        expected = self._expected(inputs, traced)
        for node in graph.nodes:
            name = node.name
            for actual in (result[name] for result in results if name in result):
                wanted = expected[name]
                if found := compare_layer(name, actual, wanted, self.tolerance, node, expected):
                    return found
                if graph.types[name].format == FLOAT32 and (size := largest_finite(wanted)):
                    self.float_error = max(self.float_error, largest_gap(actual, wanted) / size)
        return None

    def _expected(self, inputs: Sequence[Array], traced: Mapping[str, Array]) -> dict[str, Array]:
        """In a network with float layers, each layer gets the engine's own values as operands.

        Otherwise the last bit of a float could change a quantizer's level, and with it every
        layer that follows.
        """
        graph = self.network.graph
        if not any(
            isinstance(node.operation, Activation | MeanPool) or is_conv(node.operation, FLOAT32)
            for node in graph.nodes
        ):
            return self._reference.trace(*inputs)
        first = [node.name for node in graph.nodes if graph.inputs.keys() & node.operands]
        expected = self._reference.trace(*inputs, layers=first)
        for node in (node for node in graph.nodes if node.name not in first):
            operands, result = [traced[x] for x in node.operands], graph.types[node.name]
            with np.errstate(all="ignore"):
                values = node.operation.evaluate(operands, result)
                expected[node.name] = np.asarray(values, result.format.dtype)
        return expected


@dataclass(frozen=True)
class Difference:
    layer: str
    count: int
    total: int
    largest: float | None  # None if it is not finite
    margin: float | None  # of a quantizer: the farthest that a wrong value lies from a threshold
    within_rounding: bool  # whether the order of a float sum can explain that margin

    def __str__(self) -> str:
        text = (
            f"The first layer that differs is {self.layer!r}: "
            f"{self.count:,} of {self.total:,} values"
        )
        if self.margin is not None:
            text += f", whose inputs lie within {self.margin:.3g} of their thresholds"
        elif self.largest is not None:
            text += f", by up to {self.largest:.3g}"
        if self.within_rounding:
            text += ". The order of a float sum can cause that"
        return text


def compare_layer(
    layer: str,
    actual: Array,
    wanted: Array,
    tolerance: float,
    origin: Node,
    tensors: Mapping[str, Array],
) -> Difference | None:
    """If the `origin` of the layer's values is a quantizer, its operand gives the margin."""
    allowed = tolerance * largest_finite(wanted) if actual.dtype.kind == "f" else 0
    wrong = ~np.isclose(actual, wanted, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    largest = finite_or_none(np.abs(actual[wrong].astype(np.float64) - wanted[wrong]).max())
    margin, operand = None, tensors.get(origin.operands[0])
    if operand is not None and isinstance(origin.operation, Threshold | Quantize):
        margin = finite_or_none(_distances(origin.operation, operand)[wrong].max())
    rounding = (
        operand is not None
        and margin is not None
        and operand.dtype.kind == "f"
        and margin <= tolerance * largest_finite(operand)
    )
    return Difference(layer, int(wrong.sum()), wrong.size, largest, margin, rounding)


def _is_narrow(format: Format) -> bool:
    return format == BINARY or format.is_unsigned


def _distances(operation: Threshold | Quantize, operand: Array) -> Array:
    """From each value to the nearest threshold between two levels."""
    values = operand.astype(np.float64)
    if isinstance(operation, Threshold):
        return np.asarray(np.abs(values - along_channels(operation.levels, values)))
    return np.abs(values * operation.factor % 1 - 0.5) / operation.factor


def largest_finite(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def largest_gap(a: Array, b: Array) -> float:
    with np.errstate(invalid="ignore"):  # infinity less infinity
        return largest_finite(a - b)


def finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def as_tuple(outputs: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
