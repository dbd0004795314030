"""Calls of a quantised model on the CPU, with the int8 or uint8 arrays that it declares.

Its graph takes and gives floats, and converting to and from those in NumPy takes longer than a
small model does. So these calls get a program of their own, which takes bytes as it would pixels.
Native code sees only an array's memory, where int8 differs from the graph's bytes in the top bit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from popcnn.backends.interface import Program
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import with_channels_first
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import UINT8, Array

ByteCall = Callable[[Array], list[Array]]
_TOP_BIT = np.array(-128, np.int8)


def byte_graph(network: Network) -> Graph | None:
    """For a model with one image or vector as its input, if that and all outputs are quantised."""
    interface = network.interface
    if not (interface and interface.has_batch and len(interface.inputs) == 1):
        return None
    if not all(
        port.scale and port.shape[:1] == (1,) for port in interface.inputs + interface.outputs
    ):
        return None
    (port,), turned = interface.inputs, with_channels_first(network.graph)
    graph = turned or network.graph
    (name,), rewriter = graph.inputs, Rewriter(graph)
    first = graph.only_reader(name)
    is_as_stored = turned or (_is_vector(port) and graph.inputs[name].shape == port.shape[1:])
    if not (first and _rounds_to(first.operation, port) and is_as_stored):
        return None
    rewriter.define_input(name, replace(graph.inputs[name], format=UINT8))
    is_flipped = port.dtype == "int8" and _is_vector(port)
    rewriter.define(first.name, ops.AsFloat(), name)  # which nothing will read
    rewriter.redirect(first.name, _flipped(rewriter, name) if is_flipped else name)
    for number, port in enumerate(interface.outputs):
        last = graph.producers[graph.outputs[number]]
        source = last.operands[0]
        if (
            source == first.name
            or graph.types[source].format != UINT8
            or not _widens(last.operation, port)
        ):
            return None
        rewriter.outputs[number] = _flipped(rewriter, source) if port.dtype == "int8" else source
    return rewriter.finish()


def byte_call(program: Program, interface: Interface) -> ByteCall:
    """`program` is that of `byte_graph`. The input must be contiguous, and as declared."""
    (port,), run = interface.inputs, program.run
    forms = [(y.shape[1:], np.dtype(y.dtype)) for y in interface.outputs]
    # A stage would fill its vectors with only the few channels of a pixel.
    flips_input = port.dtype == "int8" and not _is_vector(port)

    def call(x: Array) -> list[Array]:
        outputs = []
        for shape, dtype in forms:
            outputs.append(np.empty((len(x), *shape), dtype))
        run((x ^ _TOP_BIT if flips_input else x,), outputs)
        return outputs

    return call


def _is_vector(port: Port) -> bool:
    return len(port.shape) == 2


def _rounds_to(operation: ops.Operation, port: Port) -> bool:
    grid = 1 / port.scale, port.byte_zero, UINT8.high
    return (
        isinstance(operation, ops.Quantize)
        and (operation.factor, operation.zero, operation.high) == grid
    )


def _widens(operation: ops.Operation, port: Port) -> bool:
    return isinstance(operation, ops.Normalize) and bool(
        (operation.mean == port.byte_zero).all()
        and (operation.scale == np.float32(port.scale)).all()
    )


def _flipped(rewriter: Rewriter, name: str) -> str:
    """Adds 128 to the bytes below 128, and takes it from the others."""

    def step(x: str, factor: int, bias: int, low: int, high: int, gives_bytes: bool = False) -> str:
        tables = np.array([factor], np.int32), np.array([bias], np.int64)
        return rewriter.add(f"{name}.flip", ops.Rescale(*tables, 0, low, high, gives_bytes), x)

    wide = step(name, 1, 0, 0, 255)
    terms = wide, step(wide, -256, 255 * 128, -128, 128)
    total = rewriter.add(f"{name}.flip", ops.Add(rewriter.types[name].channels), *terms)
    return step(total, 1, 0, 0, 255, gives_bytes=True)
