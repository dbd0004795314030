"""Computes a node whose inputs are all constants, with the onnx package's reference evaluator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from popcnn.errors import ModelError
from popcnn.formats.onnx.variables import require_size
from popcnn.graph.tensor import Array

_UNFOLDABLE = ("Random", "Bernoulli", "Multinomial", "Loop", "Scan", "Sequence", "Optional")
_LONGEST_SETTING = 64  # a longer input is data, which no result's shape depends on


def can_fold(op_type: str) -> bool:
    return onnx.defs.has(op_type) and not op_type.startswith(_UNFOLDABLE)


def fold(
    op_type: str,
    inputs: Sequence[Array | None],
    attributes: Mapping[str, Any],
    opset: int,
    output_count: int,
) -> list[Array]:
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(output_count)])
    for name, value in attributes.items():
        encoded = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
        node.attribute.append(helper.make_attribute(name, encoded, attr_type=kind))
    _refuse_huge_results(node, given, opset)
    inputs_info, outputs_info = (
        [helper.make_empty_tensor_value_info(name) for name in group]
        for group in (given, node.output)
    )
    graph = helper.make_graph([node], op_type, inputs_info, outputs_info)
    try:
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, given)
    except Exception as error:  # the evaluator raises what NumPy does, and more
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"it cannot be computed from its constant inputs ({cause})") from None
    return [np.asarray(result) for result in results]


def _refuse_huge_results(node: onnx.NodeProto, given: Mapping[str, Array], opset: int) -> None:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    }
    settings = {
        name: numpy_helper.from_array(x) for name, x in given.items() if x.size <= _LONGEST_SETTING
    }
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        results = onnx.shape_inference.infer_node_outputs(schema, node, types, settings)
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        return  # exporters break small rules; the evaluator decides
    for result in results.values():
        require_size([axis.dim_value for axis in result.tensor_type.shape.dim])
