"""Writes any network as plain ONNX, with a symbolic batch."""

from __future__ import annotations

from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx
from onnx import helper

from popcnn.errors import ModelError
from popcnn.files import reporting_failure, write_atomically
from popcnn.formats.onnx.export import indexing  # noqa: F401 (it adds to `emit`)
from popcnn.formats.onnx.export.emitters import emit
from popcnn.formats.onnx.export.qdq import as_qdq
from popcnn.formats.onnx.export.writer import Declared, Writer
from popcnn.formats.onnx.file import metadata_of
from popcnn.graph.network import Network

__all__ = ["to_onnx", "write_onnx"]


def write_onnx(network: Network, path: Path, exact: bool = False) -> int:
    """Gives the file's opset. If writing fails, an earlier file at `path` stays as it was."""
    with reporting_failure(path, ModelError):
        model = to_onnx(network, exact)
        write_atomically(path, model.SerializeToString())
    return int(model.opset_import[0].version)


def to_onnx(network: Network, exact: bool = False) -> onnx.ModelProto:
    """`exact` writes int8 layers as integer operators, and not in the faster QDQ form."""
    graph, emitters = (network.graph, {}) if exact else as_qdq(network.graph)
    interface = network.declared_interface.dequantized()
    takes, gives = (
        [Declared.of(port, interface.has_batch) for port in ports]
        for ports in (interface.inputs, interface.outputs)
    )
    writer = Writer(graph)
    inputs = [writer.take(*pair) for pair in zip(graph.inputs, takes, strict=True)]
    for node in graph.nodes:
        write = emitters.get(node.name) or partial(emit, node.operation)
        result = write(writer, *writer.begin(node.name))
        is_output = node.name in graph.outputs
        writer.end(result, gives[graph.outputs.index(node.name)] if is_output else None)
    outputs = [writer.give(*pair) for pair in zip(graph.outputs, gives, strict=True)]
    opsets = [helper.make_opsetid("", writer.opset)]
    model = helper.make_model(
        helper.make_graph(writer.nodes, "popcnn", inputs, outputs),
        ir_version=helper.find_min_ir_version_for(opsets),  # a runtime refuses a newer one
        opset_imports=opsets,
        producer_name="popcnn",
        producer_version=version("popcnn"),
    )
    model.graph.initializer.extend(writer.constants)  # last, since each helper copies its parts
    helper.set_model_props(model, metadata_of(network))
    return model
