"""Calls of a quantised model on the CPU, with the int8 or uint8 arrays that it declares.

They get a program of their own, which converts nothing to floats.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from popcnn.backends.interface import Program
from popcnn.graph.graph import Graph
from popcnn.graph.interface import Interface
from popcnn.graph.network import Network
from popcnn.graph.tensor import Array
from popcnn.transforms.byte_ports import has_byte_ports, takes_flipped_image, with_byte_ports

ByteCall = Callable[[Array], list[Array]]
_TOP_BIT = np.array(-128, np.int8)


def byte_graph(network: Network) -> Graph | None:
    """For a model with a batch and one input, if that and all outputs are quantised."""
    interface = network.declared_interface
    ports = interface.inputs + interface.outputs
    is_suited = interface.has_batch and len(interface.inputs) == 1 and has_byte_ports(network)
    are_bytes = all(port.scale and port.shape[:1] == (1,) for port in ports)
    return with_byte_ports(network) if is_suited and are_bytes else None


def byte_call(program: Program, graph: Graph, interface: Interface) -> ByteCall:
    """`program` is that of the `byte_graph`. The input must be contiguous, and as declared."""
    run, flips_input = program.run, takes_flipped_image(graph, interface)
    forms = [(y.shape[1:], np.dtype(y.dtype)) for y in interface.outputs]

    def call(x: Array) -> list[Array]:
        outputs = []
        for shape, dtype in forms:
            outputs.append(np.empty((len(x), *shape), dtype))
        run((x ^ _TOP_BIT if flips_input else x,), outputs)
        return outputs

    return call
