"""The oracle: evaluates a graph operation by operation, in NumPy, before any pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from popcnn.backends.forking import compiling
from popcnn.backends.host_images import HostImages
from popcnn.backends.interface import Request, Variant
from popcnn.errors import InputError
from popcnn.graph.boxes import Head
from popcnn.graph.graph import Graph
from popcnn.graph.images import Fitting
from popcnn.graph.tensor import Array, TensorType
from popcnn.plan.fusion import make_plan
from popcnn.plan.summary import KernelChoice, StageTime


class ReferenceBackend:
    request: Request
    description = "reference (NumPy)"

    @compiling()
    def compile(self, graph: Graph) -> ReferenceProgram:
        return ReferenceProgram(graph)

    def for_images(self, variant: Variant, fitting: Fitting, heads: Sequence[Head]) -> HostImages:
        return HostImages(variant, fitting, heads, fitting.fit)


class ReferenceProgram:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.plan = make_plan(graph)  # for the summary alone
        self.choices = [KernelChoice("numpy")] * len(self.plan.stages)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for output, result in zip(outputs, evaluate(self._graph, inputs), strict=True):
            output[...] = result

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        raise InputError("the reference has no stages to profile. Use the device cpu or cuda")


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs, for inputs as a caller gives them."""
    values = {
        name: _channels_first(array, source) if graph.is_pixels(name) else array
        for (name, source), array in zip(graph.inputs.items(), inputs, strict=True)
    }
    for node in graph.nodes:
        result = graph.types[node.name]
        with np.errstate(all="ignore"):
            array = node.operation.evaluate([values[name] for name in node.operands], result)
            values[node.name] = np.ascontiguousarray(array, result.format.dtype)
        for name in set(node.operands) - set(graph.outputs):
            if graph.readers[name][-1] is node:
                del values[name]
    return [values[name] for name in graph.outputs]


def _channels_first(pixels: Array, source: TensorType) -> Array:
    # Grey images may come without their channel axis.
    return np.moveaxis(pixels.reshape(len(pixels), *source.shape[1:], source.channels), -1, 1)
