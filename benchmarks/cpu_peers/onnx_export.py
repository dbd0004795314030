"""A graph as float32 ONNX, layer for layer, so that peers run the very same weights."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.rewriter import drop_unused


def to_onnx(graph: Graph) -> bytes:
    graph = drop_unused(graph)
    ((source, tensor),) = graph.inputs.items()
    nodes, constants = [], []
    for node in graph.nodes:
        operands = ["x" if name == source else name for name in node.operands]
        steps = _steps(node, graph)
        for number, (kind, arrays, attributes) in enumerate(steps, 1):
            names = [f"{node.name}/{number}/{index}" for index in range(len(arrays))]
            constants += map(numpy_helper.from_array, arrays, names)
            result = node.name if number == len(steps) else f"{node.name}/{number}"
            nodes.append(helper.make_node(kind, operands + names, [result], **attributes))
            operands = [result]

    def described(name: str, shape: tuple[int, ...]):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])

    outputs = [described(name, graph.types[name].shape) for name in graph.outputs]
    whole = helper.make_graph(nodes, "export", [described("x", tensor.shape)], outputs, constants)
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def geometry(window) -> dict[str, tuple[int, ...]]:
    pads = (*window.pad_before, *window.pad_after)
    return {"kernel_shape": window.size, "strides": window.stride, "pads": pads}


def _steps(node: Node, graph: Graph) -> list[tuple[str, list[np.ndarray], dict]]:
    """ONNX operators in a chain: each one's kind, constant operands and attributes."""
    source, result = graph.types[node.operands[0]], graph.types[node.name]
    match node.operation:
        case ops.Conv(weights, None, _, bias):
            rows = weights.values().transpose(0, 3, 1, 2).reshape(result.channels, -1)
            if bias.size:
                return [("Flatten", [], {}), ("Gemm", [rows, bias], {"transB": 1})]
            flatten = [("Flatten", [], {})] * (len(source.shape) > 1)
            return [*flatten, ("MatMul", [rows.T.astype(np.float32)], {})]
        case ops.Conv(weights, window, groups, bias) if bias.size:
            options = geometry(window) | {"group": groups, "dilations": window.dilation}
            return [("Conv", [weights.values().transpose(0, 3, 1, 2), bias], options)]
        case ops.Threshold(levels) if len(source.shape) == 1:
            below = np.ceil(levels) - 0.5 if source.bound else np.nextafter(levels, -np.inf)
            return [("Add", [-below], {}), ("Sign", [], {})]
        case ops.Affine(scale, bias) if len(source.shape) == 1:
            return [("Mul", [scale], {}), ("Add", [bias], {})]
        case ops.Clip(0, None):
            return [("Relu", [], {})]
        case ops.Leaky(slopes) if slopes.min() == slopes.max():
            return [("LeakyRelu", [], {"alpha": float(slopes[0])})]
        case ops.Add(channels) if channels == result.channels:
            return [("Add", [], {})]
        case ops.MaxPool(window):
            return [("MaxPool", [], geometry(window))]
        case ops.MeanPool(window) if window.size == source.extent and result.extent == (1, 1):
            return [("GlobalAveragePool", [], {})]
        case ops.Concatenate():
            return [("Concat", [], {"axis": 1})]
        case ops.AsFloat():
            return [("Identity", [], {})]
        case ops.Upsample(factor):
            options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return [("Resize", [np.float32([]), np.float32([1, 1, *factor])], options)]
        case ops.Rearrange(shape, lengths, strides, 0):
            order = np.argsort(strides)[::-1]
            return [
                ("Reshape", [np.int64([0, *np.take(lengths, order)])], {}),
                ("Transpose", [], {"perm": [0, *(np.argsort(order) + 1).tolist()]}),
                ("Reshape", [np.int64([0, *shape])], {}),
            ]
    raise NotImplementedError(f"layer {node.name!r}: {node.operation} has no ONNX form here")
