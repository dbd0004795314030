"""`popcnn check --against-source`: compares an engine with the runtime of its ONNX file.

The outputs decide whether they agree. If they do not, the layers are compared to find where.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from onnx import GraphProto, numpy_helper

from popcnn.backends.reference import evaluate
from popcnn.errors import ModelError
from popcnn.graph.graph import Node
from popcnn.graph.operations import Affine, AsFloat, Normalize
from popcnn.graph.signature import host_input
from popcnn.graph.tensor import Array
from popcnn.runtime import check
from popcnn.runtime.check import Comparison, Difference, Report
from popcnn.runtime.engine import Engine
from popcnn.runtime.model import Model
from popcnn.runtime.random_inputs import in_declared_shapes
from popcnn.runtime.source_runtimes import open_runtime

# How far rounding moves an output is measured this many times, and allowed with this margin.
_ROUNDING_TRIALS, _ROUNDING_MARGIN = 3, 2
# As a share of the output's largest value. More means that a quantizer changed its level.
_MOST_ROUNDING = 1e-2
# The share of a quantized output's values that may be off by more than one step. The last bit of
# a float can change an earlier quantizer's level, and later layers spread that.
_MOST_PAST_A_STEP = 0.01

_SCALED_QUANTIZERS = ("DequantizeLinear", "IntQuant", "Quant")  # the second input is the step
_INT8_OPERATOR_PREFIXES = ("QGemm", "QLinear", "QuantizeLinear")
# ONNX Runtime approximates these to an absolute error, however small their values are.
_APPROXIMATED, _APPROXIMATION_ERROR = ("Sigmoid", "Tanh"), 5e-7
_VALUE_PRESERVING = (
    *("Cast", "DepthToSpace", "Flatten", "Identity", "MaxPool", "Relu", "Reshape", "Slice"),
    *("SpaceToDepth", "Squeeze", "Transpose", "Unsqueeze"),
)


class SourceComparison(Comparison):
    """`path` is the ONNX file that the model was loaded from."""

    def __init__(self, model: Model, engine: Engine, tolerance: float, path: Path) -> None:
        super().__init__(model, engine, tolerance)
        self._source = source = open_runtime(path, model)
        self.input_levels = source.levels
        self._outputs = [
            _output_errors(source.graph, name, port.dtype, tolerance)
            for name, port in zip(source.outputs, source.interface.outputs, strict=True)
        ]
        first = self.network.graph.types[self.network.graph.outputs[0]]
        is_scores = first.size == first.channels > 1 and bool(self._outputs[0].tolerance)
        self._same_labels = 0 if is_scores else None

    def include(self, inputs: Sequence[Array]) -> None:
        interface = self._source.interface
        inputs = [host_input(x) for x in inputs]
        if all(x.dtype.kind == "f" for x in inputs):
            inputs = [  # the nearest values that each input holds, so that both sides get the same
                levels.nearest(x) if levels else x.astype(port.dtype).astype(np.float32)
                for x, port, levels in zip(
                    inputs, interface.inputs, self._source.levels, strict=False
                )
            ]
        results = check.as_tuple(self.engine(*inputs))
        if not self._are_pixels(inputs):
            inputs = interface.for_graph(interface.as_floats(inputs), self.network.graph)
        count = len(inputs[0])
        for start in range(0, count, self._source.batch):
            part = slice(start, start + self._source.batch)
            rows = [y.reshape(count, -1)[part] for y in results]
            self._include_batch([x[part] for x in inputs], rows)
        self.inputs += count

    def report(self) -> Report:
        self._allow_for_rounding()
        device, source = self.engine.summary().device, self._source.name
        wrong = [output for output in self._outputs if not output.agrees]
        difference = self._first_difference(wrong[0].worst_inputs) if wrong else None
        record: dict[str, object] = {
            "device": device,
            "source": source,
            "inputs": self.inputs,
            "agrees": not wrong,
            "same_labels": self._same_labels,
            "tolerance": self.tolerance,
            "outputs": [output.record() for output in self._outputs],
            "difference": asdict(difference) if difference else None,
        }
        verb = "differs from" if wrong else "agrees with"
        lines = [f"{device} {verb} {source} on {self.inputs:,} input(s)"]
        for output in self._outputs:
            lines.append(f"Output {output.name!r}: {output.description()}")
            if moved := output.rounding:
                lines.append(
                    f"In the source itself, the last bits of the weights move it by {moved:.3g}"
                )
        if self._same_labels is not None:
            lines.append(f"The label is the same for {self._same_labels:,} of {self.inputs:,}")
        if difference:
            lines.append(str(difference))
        return Report(not wrong, record, lines)

    def _include_batch(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        source = self._source
        theirs = source.run(self._as_floats(inputs))
        for output, actual in zip(self._outputs, results, strict=True):
            wanted = theirs[output.name]
            if wanted.size != source.batch * actual[0].size:
                raise ModelError(
                    f"output {output.name!r} has the shape {wanted.shape} in {source.name}, "
                    f"but {actual[0].size:,} values an input in popcnn. Please report this"
                )
            wanted = wanted.reshape(source.batch, -1)[: len(actual)]
            output.include(inputs, actual, wanted)
            if self._same_labels is not None and output is self._outputs[0]:
                self._same_labels += int((actual.argmax(axis=1) == wanted.argmax(axis=1)).sum())

    def _allow_for_rounding(self) -> None:
        """A deep network, or one that cancels large values, amplifies float32's rounding.

        No two runtimes then agree within a fixed tolerance. So a float output that is past it may
        differ by as much as the source's own does when the last bits of the weights change.
        """
        outputs = [y for y in self._outputs if y.tolerance and y.step is None and not y.agrees]
        inputs = {y.name: self._as_floats(y.worst_inputs) for y in outputs}
        wanted = {name: self._source.run(x)[name] for name, x in inputs.items()}
        for seed in range(_ROUNDING_TRIALS if outputs else 0):
            perturbed = self._source.perturbed(seed)
            for output in outputs:
                found = perturbed.run(inputs[output.name])[output.name]
                moved = check.largest_gap(found, wanted[output.name])
                if output.allowed < _ROUNDING_MARGIN * moved <= _MOST_ROUNDING * output.largest:
                    output.rounding = moved

    def _first_difference(self, inputs: Sequence[Array]) -> Difference | None:
        """Among the layers that have the name and the shape of one of the source's tensors."""
        floats = self._as_floats(inputs)
        if not self._are_pixels(inputs):
            inputs = in_declared_shapes(inputs, self._source.interface)
        theirs, ours = self._source.run(floats, every_tensor=True), self.engine.trace(*inputs)
        tensors = dict(zip(self.network.graph.inputs, floats, strict=True)) | ours
        for name, actual in ours.items():
            origin = self._origin_of(name)
            differences = [
                check.compare_layer(name, actual, wanted, self.tolerance, origin, tensors)
                for wanted in (self._views(theirs[name], actual) if name in theirs else [])
            ]
            if differences and all(differences):
                return min(filter(None, differences), key=lambda difference: difference.count)
        return None

    def _views(self, tensor: Array, actual: Array) -> list[Array]:
        """The ways in which a layer could hold the source's tensor, whose axes it may reorder."""
        if tensor.dtype == np.int8 and actual.dtype == np.uint8:
            tensor = tensor.view(np.uint8) ^ 128  # its zero point is that much higher
        shape = (self._source.batch, *actual.shape[1:])
        long_axes = [length for length in shape if length > 1]
        if sorted(tensor.squeeze().shape) != sorted(long_axes):
            return []
        views = map(tensor.squeeze().transpose, itertools.permutations(range(len(long_axes))))
        return [x.reshape(shape)[: len(actual)] for x in views if list(x.shape) == long_axes]

    def _origin_of(self, name: str) -> Node:
        """The layer before any scaling, since a source's quantizer often gives scaled levels."""
        producers = self.network.graph.producers
        node = producers[name]
        while isinstance(node.operation, Affine | AsFloat | Normalize):
            if node.operands[0] not in producers:
                break
            node = producers[node.operands[0]]
        return node

    def _are_pixels(self, inputs: Sequence[Array]) -> bool:
        return self.network.pixel_graph is not None and inputs[0].dtype == np.uint8

    def _as_floats(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """What the source takes: pixels go through the model's preprocessing first."""
        graph, preprocessing = self.network.pixel_graph, self.network.preprocessing
        if graph is None or preprocessing is None or inputs[0].dtype != np.uint8:
            return inputs
        scaling = graph.nodes[0]
        (floats,) = evaluate(replace(graph, nodes=(scaling,), outputs=(scaling.name,)), inputs)
        return [floats[:, ::-1] if preprocessing.bgr else floats]


@dataclass
class _OutputErrors:
    """How far one output lies from the source's, over all inputs so far."""

    name: str
    tolerance: float  # a share of `largest`
    step: float | None  # of a quantized output
    least_allowed: float
    rounding: float = 0.0  # how far the source's own rounding moves it, if that had to be allowed
    error: float = 0.0
    worst_inputs: Sequence[Array] = ()  # the batch that gave that error
    largest: float = 0.0
    values: int = 0
    past_a_step: int = 0

    @property
    def allowed(self) -> float:
        rounding = _ROUNDING_MARGIN * self.rounding
        return max(self.tolerance * self.largest, self.least_allowed, rounding)

    @property
    def agrees(self) -> bool:
        if self.step is None:
            return self.error <= self.allowed
        return self.past_a_step <= _MOST_PAST_A_STEP * self.values

    def include(self, inputs: Sequence[Array], actual: Array, wanted: Array) -> None:
        same = (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))
        errors = np.abs(actual[~same].astype(np.float64) - wanted[~same])
        errors[np.isnan(errors)] = np.inf
        if (error := float(errors.max(initial=0))) >= self.error:
            self.error, self.worst_inputs = error, inputs
        self.largest = max(self.largest, check.largest_finite(wanted.astype(np.float64)))
        self.values += wanted.size
        if self.step is not None:
            self.past_a_step += int((errors > 1.001 * self.step).sum())  # steps are rounded too

    def record(self) -> dict[str, object]:
        return {
            "name": self.name,
            "agrees": self.agrees,
            "largest_error": check.finite_or_none(self.error),
            "largest_value": self.largest,
            "step": self.step,
            "share_past_a_step": None if self.step is None else self.past_a_step / self.values,
        }

    def description(self) -> str:
        if not self.error:
            return "equal"
        text = f"the largest error is {self.error:.3g}"
        if self.step is not None:
            return (
                f"{text}; {self.past_a_step:,} of {self.values:,} values are off by more than "
                f"one step of {self.step:.3g}, and {_MOST_PAST_A_STEP:.0%} may be"
            )
        if not self.tolerance:
            return f"{text}, and integers must be equal"
        return f"{text} in values of up to {self.largest:.3g}, and {self.allowed:.3g} is allowed"


def _output_errors(graph: GraphProto, output: str, dtype: str, tolerance: float) -> _OutputErrors:
    """The operator that makes an output's values decides how they are judged."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(output)
    while node is not None and node.op_type in _VALUE_PRESERVING:
        node = producers.get(node.input[0])
    operator = node.op_type if node else ""
    step = 1.0 if operator.startswith(_INT8_OPERATOR_PREFIXES) else None
    if node and operator in _SCALED_QUANTIZERS:
        stored = [tensor for tensor in graph.initializer if tensor.name == node.input[1]]
        if (scale := producers.get(node.input[1])) and scale.op_type == "Constant":
            stored = [field.t for field in scale.attribute if field.name == "value"]
        step = float(np.abs(numpy_helper.to_array(stored[0])).max()) if stored else None
    least_allowed = _APPROXIMATION_ERROR if operator in _APPROXIMATED else 0
    if dtype == "float16":  # the source computes in fp16
        tolerance = max(tolerance, check.FP16_TOLERANCE)
    return _OutputErrors(output, tolerance if "float" in dtype else 0, step, least_allowed)
