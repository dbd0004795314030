"""Gives a quantised model's graph the int8 or uint8 inputs and outputs that its file declares.

The graph itself takes and gives floats. Those need four times the memory, and converting them in
NumPy takes longer than a small model does. Native code sees only an array's memory, where int8
differs from the graph's bytes in the top bit.
"""

from __future__ import annotations

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import with_channels_first
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import UINT8, TensorType


def has_byte_ports(network: Network) -> bool:
    """A model that takes pixels or finds boxes has none: its callers want real values."""
    interface = network.declared_interface
    is_quantized = any(port.scale for port in interface.inputs + interface.outputs)
    return is_quantized and not (network.pixel_graph or network.heads)


def with_byte_ports(network: Network) -> Graph:
    """Its caller must heed `takes_flipped_image`."""
    interface = network.declared_interface
    channels_first = with_channels_first(network.graph) if interface.inputs[0].scale else None
    rewriter = Rewriter(channels_first or network.graph)
    for (name, floats), port in zip(
        rewriter.original.inputs.items(), interface.inputs, strict=True
    ):
        if port.scale:
            # A map of bytes lies with its channels last, as a file's images do.
            shape = floats.shape if channels_first else (floats.size,)
            rewriter.define_input(name, TensorType(UINT8, shape))
            flips = port.dtype == "int8" and not channels_first
            _read_bytes(rewriter, name, _flipped(rewriter, name) if flips else name, port)
    for _ in rewriter.visit():
        pass
    for number, port in enumerate(interface.outputs):
        if port.scale:
            y = _bytes_of(rewriter, rewriter.outputs[number], port)
            rewriter.outputs[number] = _flipped(rewriter, y) if port.dtype == "int8" else y
    return rewriter.finish()


def takes_flipped_image(graph: Graph, interface: Interface) -> bool:
    """Whether the caller of `with_byte_ports`'s graph must flip the top bits of its one input.

    A stage would fill its vectors with only the few channels of a pixel.
    """
    port, source = interface.inputs[0], next(iter(graph.inputs.values()))
    return bool(port.scale) and port.dtype == "int8" and len(source.shape) > 1


def _read_bytes(rewriter: Rewriter, name: str, levels: str, port: Port) -> None:
    """The readers of the input `name` get `levels`, or else the floats that those stand for."""
    graph = rewriter.original
    first, shape = graph.only_reader(name), graph.types[name].shape
    if first and isinstance(first.operation, ops.Rearrange) and first.name not in graph.outputs:
        name, levels = first.name, rewriter.add(f"{name}.bytes", first.operation, levels)
    elif rewriter.types[levels].shape != shape:
        levels = rewriter.add(f"{name}.bytes", ops.Rearrange.reshaping(shape), levels)
    widen = _widening(port, rewriter.types[levels].channels)
    rewriter.redirect(name, rewriter.add(f"{name}.floats", widen, levels))
    rounding = _rounding(port)
    for reader in graph.readers[name]:
        if isinstance(reader.operation, ops.Quantize) and vars(reader.operation) == vars(rounding):
            rewriter.redirect(reader.name, levels)


def _bytes_of(rewriter: Rewriter, name: str, port: Port) -> str:
    last, wanted = rewriter.nodes[name], _widening(port, rewriter.types[name].channels)
    widen, source = last.operation, last.operands[0]
    if (
        isinstance(widen, ops.Normalize)
        and np.array_equal([widen.mean, widen.scale], [wanted.mean, wanted.scale])
        and source in rewriter.nodes
        and rewriter.types[source].format == UINT8
    ):
        return source
    return rewriter.add(f"{name}.bytes", _rounding(port), name)


def _rounding(port: Port) -> ops.Quantize:
    return ops.Quantize(1 / port.scale, port.byte_zero)


def _widening(port: Port, channels: int) -> ops.Normalize:
    return ops.Normalize.of(port.byte_zero, port.scale, channels)


def _flipped(rewriter: Rewriter, name: str) -> str:
    """Adds 128 to the bytes below 128, and takes it from the others."""

    def step(x: str, factor: int, bias: int, low: int, high: int, gives_bytes: bool = False) -> str:
        tables = np.array([factor], np.int32), np.array([bias], np.int64)
        return rewriter.add(f"{name}.flip", ops.Rescale(*tables, 0, low, high, gives_bytes), x)

    wide = step(name, 1, 0, 0, 255)
    terms = wide, step(wide, -256, 255 * 128, -128, 128)
    total = rewriter.add(f"{name}.flip", ops.Add(rewriter.types[name].channels), *terms)
    return step(total, 1, 0, 0, 255, gives_bytes=True)
