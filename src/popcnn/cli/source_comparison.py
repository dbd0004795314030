"""Compares an engine's answers with those of the runtime that its ONNX file was written for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from popcnn import Engine, Model, ModelError
from popcnn.backends.reference import evaluate
from popcnn.cli.comparison import Difference, compare_layer, largest_finite
from popcnn.cli.input_values import Levels, in_declared_shapes
from popcnn.cli.output_errors import errors_of
from popcnn.cli.source_runtimes import SourceRuntime
from popcnn.graph.graph import Node
from popcnn.graph.interface import Port
from popcnn.graph.operations import Affine, AsFloat, Normalize
from popcnn.graph.signature import host_input
from popcnn.graph.tensor import Array
from popcnn.runtime.model import network_of

# How far rounding moves an output is measured this many times, and allowed with this margin.
_ROUNDING_TRIALS, _ROUNDING_MARGIN = 3, 2
# As a share of the output's largest value. More is a sign or a quantiser that has flipped.
_MOST_ROUNDING = 1e-2


class SourceComparison:
    def __init__(
        self, model: Model, engine: Engine, runtime: SourceRuntime, tolerance: float
    ) -> None:
        self.runtime, self.tolerance = runtime, tolerance
        self._network, self._engine = network_of(model), engine
        self.outputs = [
            errors_of(runtime.graph, name, port.dtype, tolerance)
            for name, port in zip(runtime.outputs, runtime.interface.outputs, strict=True)
        ]
        self.inputs = 0
        first = self._network.graph.types[self._network.graph.outputs[0]]
        is_scores = first.size == first.channels > 1 and bool(self.outputs[0].tolerance)
        self.same_labels = 0 if is_scores else None
        self._worst: dict[str, Sequence[Array]] = {}  # the inputs behind each output's error
        self.rounding: dict[str, float] = {}  # how far it moves the outputs that needed it allowed

    @property
    def agrees(self) -> bool:
        return all(output.agrees for output in self.outputs)

    def include(self, inputs: Sequence[Array]) -> None:
        inputs = [host_input(x) for x in inputs]
        if all(x.dtype.kind == "f" for x in inputs):
            inputs = [
                *map(_representable, inputs, self.runtime.interface.inputs, self.runtime.levels)
            ]
        results = self._engine(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        inputs = self._engine._for_graph(inputs)
        count = len(inputs[0])
        for start in range(0, count, self.runtime.batch):
            part = slice(start, start + self.runtime.batch)
            rows = [y.reshape(count, -1)[part] for y in results]
            self._include_batch([x[part] for x in inputs], rows)
        self.inputs += count

    def allow_for_rounding(self) -> None:
        """A deep network, or one that cancels large values, amplifies float32's rounding.

        No two runtimes then agree within a fixed tolerance. So a float output that is past it may
        differ by as much as the source's own does when the last bits of the weights change.
        """
        outputs = [y for y in self.outputs if y.tolerance and y.step is None and not y.agrees]
        wanted = {y.name: self._run_source(self._worst[y.name])[y.name] for y in outputs}
        for seed in range(_ROUNDING_TRIALS if outputs else 0):
            nudged = self.runtime.nudged(seed)
            for output in outputs:
                found = nudged.run(self._filled(self._worst[output.name]))[output.name]
                with np.errstate(invalid="ignore"):
                    moved = largest_finite(found - wanted[output.name])
                if output.allowed < _ROUNDING_MARGIN * moved <= _MOST_ROUNDING * output.largest:
                    output.least_allowed = _ROUNDING_MARGIN * moved
                    self.rounding[output.name] = moved

    def first_difference(self) -> Difference | None:
        """Among the layers that have a tensor's name and shape, for the input that is worst."""
        inputs = self._worst[next(output.name for output in self.outputs if not output.agrees)]
        is_pixels = inputs[0].dtype == np.uint8
        declared = inputs if is_pixels else in_declared_shapes(inputs, self.runtime.interface)
        theirs, ours = self._run_source(inputs, every_tensor=True), self._engine.trace(*declared)
        tensors = dict(zip(self._network.graph.inputs, self._floats(inputs), strict=True)) | ours
        for name, actual in ours.items():
            step = self._step_behind(name)
            differences = [
                compare_layer(name, actual, wanted, self.tolerance, step, tensors)
                for wanted in (self._views(theirs[name], actual) if name in theirs else [])
            ]
            if differences and all(differences):
                return min(filter(None, differences), key=lambda difference: difference.count)
        return None

    def _views(self, tensor: Array, actual: Array) -> list[Array]:
        """The ways in which a layer could hold the source's tensor, whose axes it may reorder."""
        if tensor.dtype == np.int8 and actual.dtype == np.uint8:
            tensor = tensor.view(np.uint8) ^ 128  # its zero point is that much higher
        shape = (self.runtime.batch, *actual.shape[1:])
        long_axes = [length for length in shape if length > 1]
        if sorted(tensor.squeeze().shape) != sorted(long_axes):
            return []
        views = map(tensor.squeeze().transpose, itertools.permutations(range(len(long_axes))))
        return [x.reshape(shape)[: len(actual)] for x in views if list(x.shape) == long_axes]

    def _include_batch(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        theirs = self._run_source(inputs)
        for output, actual in zip(self.outputs, results, strict=True):
            wanted = theirs[output.name]
            if wanted.size != self.runtime.batch * actual[0].size:
                raise ModelError(
                    f"output {output.name!r} has the shape {wanted.shape} in {self.runtime.name}, "
                    f"but {actual[0].size:,} values an input in popcnn. Please report this"
                )
            wanted = wanted.reshape(self.runtime.batch, -1)[: len(actual)]
            if output.include(actual, wanted) == output.error:
                self._worst[output.name] = inputs
            if self.same_labels is not None and output is self.outputs[0]:
                self.same_labels += int((actual.argmax(axis=1) == wanted.argmax(axis=1)).sum())

    def _run_source(
        self, inputs: Sequence[Array], every_tensor: bool = False
    ) -> Mapping[str, Array]:
        return self.runtime.run(self._filled(inputs), every_tensor)

    def _filled(self, inputs: Sequence[Array]) -> list[Array]:
        """Repeats the inputs where they do not fill the file's fixed batch."""
        return [np.resize(x, (self.runtime.batch, *x.shape[1:])) for x in self._floats(inputs)]

    def _floats(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """What the network itself takes, where the inputs are pixels."""
        graph, preprocessing = self._network.pixel_graph, self._network.preprocessing
        if graph is None or preprocessing is None or inputs[0].dtype != np.uint8:
            return inputs
        scaling = graph.nodes[0]
        (floats,) = evaluate(replace(graph, nodes=(scaling,), outputs=(scaling.name,)), inputs)
        return [floats[:, ::-1] if preprocessing.bgr else floats]

    def _step_behind(self, name: str) -> Node:
        """A quantiser's tensor is often a sign or a byte, scaled."""
        producers = self._network.graph.producers
        node = producers[name]
        while isinstance(node.operation, Affine | AsFloat | Normalize):
            if node.operands[0] not in producers:
                break
            node = producers[node.operands[0]]
        return node


def _representable(x: Array, port: Port, levels: Levels | None) -> Array:
    """The nearest values that an input holds, so that both sides get the same."""
    return levels.nearest(x) if levels else x.astype(port.dtype).astype(np.float32)
