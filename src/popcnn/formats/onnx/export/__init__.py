"""Writes any network as plain ONNX, with a symbolic batch."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path

import onnx
from onnx import helper

from popcnn.errors import ModelError
from popcnn.files import reporting_failure, write_atomically
from popcnn.formats.onnx.export.metadata import metadata_of
from popcnn.formats.onnx.export.ports import Declared, interface_of
from popcnn.formats.onnx.export.spellings import SPELLINGS
from popcnn.formats.onnx.export.writer import Writer
from popcnn.graph.network import Network

OPSET = 13
_IR_VERSION = 7  # the one that came with that opset: a runtime refuses any newer than its own


def to_onnx(network: Network) -> onnx.ModelProto:
    graph, interface = network.graph, interface_of(network)
    takes, gives = (
        [Declared.of(port, interface.has_batch) for port in ports]
        for ports in (interface.inputs, interface.outputs)
    )
    writer = Writer(graph)
    inputs = [writer.take(*pair) for pair in zip(graph.inputs, takes, strict=True)]
    for node in graph.nodes:
        result = SPELLINGS[type(node.operation)](writer, node.operation, *writer.begin(node.name))
        is_output = node.name in graph.outputs
        writer.end(result, gives[graph.outputs.index(node.name)] if is_output else None)
    outputs = [writer.give(*pair) for pair in zip(graph.outputs, gives, strict=True)]
    model = helper.make_model(
        helper.make_graph(writer.nodes, "popcnn", inputs, outputs),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="popcnn",
        producer_version=version("popcnn"),
    )
    model.graph.initializer.extend(writer.constants)  # last, since each helper copies its parts
    helper.set_model_props(model, metadata_of(network))
    return model


def write_onnx(network: Network, path: Path) -> None:
    """If that fails, an earlier file at `path` stays as it was."""
    with reporting_failure(path, ModelError):
        write_atomically(path, to_onnx(network).SerializeToString())
