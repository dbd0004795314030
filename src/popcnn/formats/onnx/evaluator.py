"""Constants from operators that popcnn does not translate, by the onnx package's evaluator."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from popcnn.errors import ModelError
from popcnn.formats.onnx.allowance import allowance
from popcnn.formats.onnx.variables import require_size
from popcnn.graph.tensor import Array

# These are random, run for as long as they please, or hand the file's bytes to another parser.
_REFUSED = re.compile(
    "Random|Bernoulli|Multinomial|Loop|Scan|Sequence|Optional|ImageDecoder|Regex|String|TfIdf|"
    "RoiAlign|MaxUnpool|STFT"
)
# The evaluator computes these value by value in Python, where a step is a thousand of NumPy's.
_SLOW = re.compile("Pool|Scatter|GridSample|Col2Im|Deform|NonMax|DFT|Unique")
# A setting sizes their results, so they are computed only where the size is known beforehand.
_GROWING = re.compile("OfShape|Range|Pad|OneHot|Window|Matrix|Grid|Col2Im|Conv|[Pp]ool")
_SLOW_STEP, _NODE_STEPS = 2**10, 2**19
_LONGEST_SETTING = 64  # a longer input is data, which no result's shape depends on


def can_evaluate(op_type: str) -> bool:
    return onnx.defs.has(op_type) and not _REFUSED.match(op_type)


def evaluate(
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
    _require_modest_settings(inputs, attributes)
    sizes = _foreseen_results(node, given, opset)
    products = sum(sizes) * _terms(op_type, inputs, attributes)
    steps = products + sum(x.size for x in given.values())
    allowance().folding.add(_NODE_STEPS + steps * (_SLOW_STEP if _SLOW.search(op_type) else 1))
    inputs_info, outputs_info = (
        [helper.make_empty_tensor_value_info(name) for name in group]
        for group in (given, node.output)
    )
    graph = helper.make_graph([node], op_type, inputs_info, outputs_info)
    try:
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, given)
    except MemoryError:
        raise
    except Exception as error:  # the evaluator raises what NumPy does, and more
        raise _incomputable(error) from None
    return [np.asarray(result) for result in results]


def _require_modest_settings(inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> None:
    """The evaluator allocates by these before it looks whether they suit."""
    size, dilation, pad = (
        max(attributes.get(name) or [1]) for name in ("kernel_shape", "dilations", "pads")
    )
    if (reach := size * dilation + 2 * pad) > 3 and inputs[0] is not None:
        shape = inputs[0].shape
        require_size([*shape[:2], *(length + reach for length in shape[2:])])


def _incomputable(error: Exception) -> ModelError:
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return ModelError(f"it cannot be computed from its constant inputs ({cause})")


def _terms(op_type: str, inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> int:
    """At most how many values go into one result."""
    shapes = [x.shape for x in inputs if x is not None]
    taps: int = math.prod(map(abs, attributes.get("kernel_shape", ())))
    if "Conv" in op_type:
        return max(math.prod(shapes[1][1:]), taps)
    if op_type == "Einsum":
        given, _, kept = attributes["equation"].replace(" ", "").partition("->")
        lengths: dict[str, int] = {}
        for term, shape in zip(given.split(","), shapes, strict=True):
            front, _, back = term.partition("...")
            lengths |= zip(front, shape, strict=False)
            lengths |= zip(back[::-1], shape[::-1], strict=False)
        return math.prod(length for letter, length in lengths.items() if letter not in kept)
    return taps


def _foreseen_results(node: onnx.NodeProto, given: Mapping[str, Array], opset: int) -> list[int]:
    """How many values each has, as far as that is known. Too large a one is refused."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    }
    settings = {
        name: numpy_helper.from_array(x) for name, x in given.items() if x.size <= _LONGEST_SETTING
    }
    results = {}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        results = onnx.shape_inference.infer_node_outputs(schema, node, types, settings)
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        if _GROWING.search(node.op_type):
            raise _incomputable(error) from None
        # Exporters break small rules; the evaluator decides.
        with contextlib.suppress(ValueError):
            widest = np.broadcast_shapes(*(x.shape for x in given.values()))
            results = {"": helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, widest)}
    sizes, total_bytes = [], 0
    for result in results.values():
        shape = [axis.dim_value for axis in result.tensor_type.shape.dim]
        require_size(shape)
        sizes.append(math.prod(shape))
        if code := result.tensor_type.elem_type:
            total_bytes += sizes[-1] * np.dtype(helper.tensor_dtype_to_np_dtype(code)).itemsize
    allowance().require_room(total_bytes)
    return sizes
