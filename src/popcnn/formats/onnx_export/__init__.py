"""Writes any network as plain ONNX, with a symbolic batch."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path

import onnx
from onnx import helper

from popcnn.errors import ModelError
from popcnn.files import write_atomically
from popcnn.formats.onnx_export.metadata import metadata_of
from popcnn.formats.onnx_export.spellings import SPELLINGS
from popcnn.formats.onnx_export.writer import Writer, element_type
from popcnn.graph.network import Network
from popcnn.graph.tensor import TensorType

OPSET = 13
_IR_VERSION = 7  # the one that came with that opset: a runtime refuses any newer than its own


def to_onnx(network: Network) -> onnx.ModelProto:
    graph = network.graph
    writer = Writer(graph)
    for node in graph.nodes:
        spell = SPELLINGS[type(node.operation)]
        writer.end(spell(writer, node.operation, *writer.begin(node)))
    inputs = [_declared(writer.name_of(name), source) for name, source in graph.inputs.items()]
    outputs = [
        _declared(name, graph.types[layer])
        for name, layer in zip(writer.output_names(), graph.outputs, strict=True)
    ]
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
    try:
        write_atomically(path, to_onnx(network).SerializeToString())
    except ModelError as error:
        raise ModelError(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from None


def _declared(name: str, tensor: TensorType) -> onnx.ValueInfoProto:
    dtype = element_type(tensor.kind.dtype.type)
    return helper.make_tensor_value_info(name, dtype, ["batch", *tensor.shape])
