"""Runs ONNX exports in ONNX Runtime with all of its graph optimisations; small ONNX sources."""

import contextlib
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import popcnn
from popcnn.formats.onnx.export import to_onnx
from popcnn.runtime.model import network_of


def run_exported(model, inputs):
    """The outputs, by the names of their layers."""
    exported = to_onnx(network_of(model), exact=True)
    onnx.checker.check_model(exported, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    feeds = {source.name: x for source, x in zip(session.get_inputs(), inputs, strict=True)}
    return dict(zip(network_of(model).graph.outputs, session.run(None, feeds), strict=True))


def run_file(path, x):
    """The outputs of an ONNX file with one input, in ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: x})


@contextlib.contextmanager
def editing(path):
    """The graph of an ONNX file, which is saved with its changes and its old metadata."""
    model = onnx.load(path)
    yield model.graph
    onnx.save(model, path)


def change_constant(path, name, change):
    with editing(path) as graph:
        (tensor,) = (x for x in graph.initializer if x.name == name)
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(change(values), values.dtype), name))


def with_every_layer_as_output(model):
    graph = network_of(model).graph
    network = replace(network_of(model), graph=replace(graph, outputs=tuple(graph.producers)))
    return popcnn.Model(network)


def write_onnx_text(text, path="net.onnx"):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : 13]> {text}'), path)


# Models whose inputs or outputs are not a batch of float32 images.
DECLARED = {
    "bytes in, numbers out": """net (uint8[2, 6] x) => (int64[2] y) {
        floats = Cast<to = 1>(x)
        y = ArgMax<axis = 1, keepdims = 0>(floats)
    }""",
    "truths out": """net (float[N, 6] x) => (bool[N, 6] y) <float zero = {0}> {
        y = Greater(x, zero)
    }""",
    "several rows an image": """net (float[1, 6] x) => (float[3, 2] y) <int64[2] rows = {3, 2}> {
        positive = Relu(x)
        y = Reshape(positive, rows)
    }""",
    "no batch": """net (float[4, 6] x) => (float[6] y) {
        y = ReduceMax<axes = [0], keepdims = 0>(x)
    }""",
}
