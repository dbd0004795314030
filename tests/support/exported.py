"""Runs a model's ONNX export in ONNX Runtime, with all of its graph optimisations."""

from dataclasses import replace

import onnx
import onnxruntime

import popcnn
from popcnn.formats.onnx_export import to_onnx


def run_exported(model, inputs):
    """The outputs, by the names of their layers."""
    exported = to_onnx(model._network)
    onnx.checker.check_model(exported, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    feeds = {source.name: x for source, x in zip(session.get_inputs(), inputs, strict=True)}
    return dict(zip(model._network.graph.outputs, session.run(None, feeds), strict=True))


def with_every_layer_as_output(model):
    graph = model._network.graph
    network = replace(model._network, graph=replace(graph, outputs=tuple(graph.producers)))
    return popcnn.Model(network)
