"""How an ONNX model's output is judged against that of its source's runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from onnx import GraphProto, NodeProto, numpy_helper

from popcnn.cli.comparison import HALF_TOLERANCE, finite_or_none, largest_finite
from popcnn.graph.tensor import Array

_SCALED_QUANTISERS = ("DequantizeLinear", "IntQuant", "Quant")  # the second input is the step
_GIVERS_OF_BYTES = ("QGemm", "QLinear", "QuantizeLinear")  # the starts of operators' names
# ONNX Runtime approximates these to an absolute error, however small their values are.
_APPROXIMATED, _APPROXIMATION_ERROR = ("Sigmoid", "Tanh"), 5e-7
_KEEPERS_OF_VALUES = (
    *("Cast", "DepthToSpace", "Flatten", "Identity", "MaxPool", "Relu", "Reshape", "Slice"),
    *("SpaceToDepth", "Squeeze", "Transpose", "Unsqueeze"),
)


@dataclass
class OutputErrors:
    """How far one output lies from the source's, over all inputs so far."""

    # A last bit of a float can tip a quantiser, and later layers spread that.
    MOST_PAST_A_STEP: ClassVar[float] = 0.01

    name: str
    tolerance: float  # a share of `largest`
    step: float | None  # of a quantised output
    least_allowed: float
    error: float = 0.0
    largest: float = 0.0
    values: int = 0
    past_a_step: int = 0

    @property
    def allowed(self) -> float:
        return max(self.tolerance * self.largest, self.least_allowed)

    @property
    def agrees(self) -> bool:
        if self.step is None:
            return self.error <= self.allowed
        return self.past_a_step <= self.MOST_PAST_A_STEP * self.values

    def include(self, actual: Array, wanted: Array) -> float:
        """Gives the largest error among these values."""
        same = (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))
        errors = np.abs(actual[~same].astype(np.float64) - wanted[~same])
        errors[np.isnan(errors)] = np.inf
        error = float(errors.max(initial=0))
        self.error = max(self.error, error)
        self.largest = max(self.largest, largest_finite(wanted.astype(np.float64)))
        self.values += wanted.size
        if self.step is not None:
            self.past_a_step += int((errors > 1.001 * self.step).sum())  # steps are rounded too
        return error

    def as_dict(self) -> dict[str, object]:
        return {
            "name": self.name,
            "agrees": self.agrees,
            "largest_error": finite_or_none(self.error),
            "largest_value": self.largest,
            "step": self.step,
            "share_past_a_step": None if self.step is None else self.past_a_step / self.values,
        }


def errors_of(graph: GraphProto, output: str, dtype: str, tolerance: float) -> OutputErrors:
    """The operator that makes an output's values decides how they are judged."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(output)
    while node is not None and node.op_type in _KEEPERS_OF_VALUES:
        node = producers.get(node.input[0])
    operator = node.op_type if node else ""
    step = 1.0 if operator.startswith(_GIVERS_OF_BYTES) else None
    if node and operator in _SCALED_QUANTISERS:
        step = _largest_scale(graph, producers, node.input[1])
    least_allowed = _APPROXIMATION_ERROR if operator in _APPROXIMATED else 0
    return OutputErrors(output, _tolerance_for(dtype, tolerance), step, least_allowed)


def _largest_scale(
    graph: GraphProto, producers: Mapping[str, NodeProto], scale: str
) -> float | None:
    stored = [tensor for tensor in graph.initializer if tensor.name == scale]
    if scale in producers and producers[scale].op_type == "Constant":
        stored = [field.t for field in producers[scale].attribute if field.name == "value"]
    return float(np.abs(numpy_helper.to_array(stored[0])).max()) if stored else None


def _tolerance_for(dtype: str, tolerance: float) -> float:
    if dtype == "float16":  # the source computes in halves
        return max(tolerance, HALF_TOLERANCE)
    return tolerance if "float" in dtype else 0
