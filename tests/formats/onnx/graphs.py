"""Small ONNX models for tests, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from popcnn.runtime.model import model_from_onnx
from tests.support import assert_close


class Sketch:
    """`sketch.Relu(x)` adds a node and gives its output's name. Other arguments are constants."""

    def __init__(self, opset=18, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.inputs, self.nodes, self.constants = [], [], []

    def input(self, *shape, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", kind, shape))
        return self.inputs[-1].name

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            stem = f"{op_type.lower()}{len(self.nodes)}"
            names = [stem] if outputs == 1 else [f"{stem}_{index}" for index in range(outputs)]
            operands = [x if isinstance(x, str) else self._constant(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, operands, names, f"{stem}'", **attributes))
            return stem if outputs == 1 else names

        return add

    def model(self, *outputs):
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, declared, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _constant(self, value):
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name


def imported(proto, **settings):
    return model_from_onnx(proto, name="sketch.onnx", **settings)


def runtime_outputs(proto: onnx.ModelProto, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def assert_as_runtime(proto, *inputs, device="reference", tolerance=2e-5, **settings):
    model = imported(proto, **settings)
    outputs = as_list(model.compile(device)(*inputs))
    for output, expected in zip(outputs, runtime_outputs(proto, *inputs), strict=True):
        assert_close(output, expected, tolerance=tolerance)
    return model


def stages_of(model):
    return [
        " ".join(row["steps"]) for row in model.compile("reference").summary().as_dict()["stages"]
    ]
