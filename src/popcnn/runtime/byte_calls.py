"""Calls of a quantised model with the int8 or uint8 arrays that it declares.

Its graph takes and gives floats, and converting to and from those takes longer than a small model
does. So these calls get a program of their own, which takes the bytes as it would pixels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from popcnn.backends.interface import Variant
from popcnn.graph.graph import Graph, Node
from popcnn.graph.interface import Interface
from popcnn.graph.network import Network
from popcnn.graph.operations import Normalize
from popcnn.graph.preprocessing import with_channels_first
from popcnn.graph.tensor import UINT8, Array

_UNSIGNED = np.dtype(np.uint8)
_SIGN_BIT = np.array(128, np.uint8)  # flipping it turns int8 into the graph's bytes, and back


def byte_graph(network: Network) -> Graph | None:
    """For a model with one image or vector as its input, if that and all outputs are quantised."""
    interface, graph = network.interface, with_channels_first(network.graph) or network.graph
    if not (interface and interface.has_batch and len(interface.inputs) == 1):
        return None
    (port,), ((name, floats),) = interface.inputs, graph.inputs.items()
    is_vector = len(floats.shape) == 1
    if not (port.scale and (is_vector or graph is not network.graph)):
        return None
    outputs = []
    for y, widened in zip(interface.outputs, graph.outputs, strict=True):
        node = graph.producers[widened]
        (source, *_), widen = node.operands, node.operation
        if not (y.scale and y.shape[:1] == (1,) and isinstance(widen, Normalize)):
            return None
        is_alike = (widen.mean == y.byte_zero).all() and (widen.scale == np.float32(y.scale)).all()
        if not (is_alike and graph.types[source].format == UINT8):
            return None
        outputs.append(source)
    tables = (np.full(floats.channels, x, np.float32) for x in (port.byte_zero, port.scale))
    given = graph.unused_name("bytes")
    nodes = (Node(name, Normalize(*tables), (given,)), *graph.nodes)
    return Graph({given: replace(floats, format=UINT8)}, nodes, tuple(outputs))


def byte_call(variant: Variant, interface: Interface) -> Callable[[Array], list[Array]]:
    """`variant` is that of `byte_graph`. The input must be contiguous, and as declared."""
    run, is_signed = variant.program.run, interface.inputs[0].dtype == "int8"
    pixels = (-1, *variant.signature.input_shapes[0])
    pairs = zip(variant.signature.outputs, interface.outputs, strict=True)
    forms = [(shape, (-1, *y.shape[1:]), np.dtype(y.dtype)) for (shape, _), y in pairs]

    def call(x: Array) -> list[Array]:
        batch, outputs, results = len(x), [], []
        for shape, _, _ in forms:
            outputs.append(np.empty((batch, *shape), _UNSIGNED))
        run([(x.view(_UNSIGNED) ^ _SIGN_BIT if is_signed else x).reshape(pixels)], outputs)
        for y, (shape, declared, dtype) in zip(outputs, forms, strict=False):
            if dtype != _UNSIGNED:
                y = (y ^ _SIGN_BIT).view(dtype)
            results.append(y if shape == declared[1:] else y.reshape(declared))
        return results

    return call
