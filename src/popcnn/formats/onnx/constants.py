"""Constant folding: the two general ways to compute a node whose inputs are all constants.

An operator that popcnn knows runs through its translation, so that it means the same for constants
and variables. The operations that this makes are evaluated, and never reach the graph. The rest go
to the onnx package's reference evaluator. Both ways charge the budget before they allocate.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import budget, require_size
from popcnn.formats.onnx.variables import FLOAT, Tensor, Variable, ancestors, storable
from popcnn.graph.operations import Activation, Conv, Pool, Resample, Scatter, TopK
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.tensor import FLOAT32, Array, TensorType

if TYPE_CHECKING:
    from popcnn.formats.onnx.operators import Call

_VALUE_STEPS = 2**4  # to compute a value and store it
_PYTHON_STEPS = 2**12  # for one turn of a loop in Python
# These are random, run for as long as they please, or hand the file's bytes to another parser.
_REFUSED = re.compile(
    "Random|Bernoulli|Multinomial|Loop|Scan|Sequence|Optional|ImageDecoder|Regex|String|TfIdf|"
    "RoiAlign|STFT"
)
# The evaluator computes these value by value in Python, where a step is a thousand of NumPy's.
_SLOW = re.compile("Pool|Scatter|Col2Im|Deform|NonMax|DFT|Unique")
# A setting sizes their results, so they are computed only where the size is known beforehand.
_GROWING = re.compile("OfShape|Range|Pad|OneHot|Window|Matrix|Grid|Col2Im|Conv|[Pp]ool")
_SLOW_STEP, _NODE_STEPS = 2**10, 2**19
_LONGEST_SETTING = 64  # a longer input is data, which no result's shape depends on


# Through the translation


@dataclass(eq=False, kw_only=True)
class _Known(Tensor):
    values: Array


def as_variable(x: Array) -> Variable:
    """A stand-in for a constant, to give to a translation."""
    if not x.size:
        raise ModelError(f"its constant input of shape {x.shape} is empty")
    if x.dtype.kind in "iu" and max(int(x.max()), -int(x.min())) > EXACT_IN_FLOAT32:
        raise ModelError(
            f"it is computed in float32, and its constant input holds integers past "
            f"{EXACT_IN_FLOAT32:,}. Export the model with its constants folded"
        )
    stored = TensorType(FLOAT32, storable(x.shape[1:] if x.shape[:1] == (1,) else x.shape))
    return Variable.of(_Known(stored, 1, values=x), x.shape, x.dtype)


def as_constant(y: Variable) -> Array:
    """The values of a variable that follows from those of `as_variable` alone."""
    tensors = ancestors([y.stored_as(y.image_shape)])
    for tensor in tensors:
        budget().folding.add(_steps(tensor))
        budget().require_room(_working_size(tensor) * FLOAT.itemsize)
    readers = Counter(operand for tensor in tensors for operand in tensor.operands)
    values: dict[Tensor, Array] = {}
    for tensor in tensors:
        if isinstance(tensor, _Known):
            result = tensor.values.reshape(1, *tensor.shape)
        else:
            assert tensor.operation
            result = tensor.operation.evaluate([values[x] for x in tensor.operands], tensor.type)
        values[tensor] = np.ascontiguousarray(result, tensor.type.format.dtype)
        for operand in tensor.operands:
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return values[tensors[-1]].reshape(y.shape).astype(y.dtype, copy=False)


def _working_size(tensor: Tensor) -> int:
    """The most values that its operation's `evaluate` holds in one array."""
    source = (tensor.operands or (tensor,))[0].type
    size = source.size
    if isinstance(tensor.operation, Conv) and (window := tensor.operation.window):
        sides = zip(source.extent, window.pad_before, window.pad_after, strict=True)
        size = source.channels * math.prod(map(sum, sides))
    return max(size, tensor.type.size)


def _steps(tensor: Tensor) -> int:
    """Roughly how long its operation's `evaluate` takes."""
    size, source = tensor.type.size, (tensor.operands or (tensor,))[0].type
    terms, turns = 0, 1
    match tensor.operation:
        case Conv(weights, window):
            turns = window.taps if window else 1
            terms = weights.fan_in + turns * _VALUE_STEPS
        case Pool(window):
            size = source.channels * tensor.type.extent[0] * source.extent[1] + size
            terms, turns = sum(window.size), sum(tensor.type.extent)
        case Resample(_, positions):
            turns = positions.shape[1]
            terms = turns * _VALUE_STEPS
        case Scatter():
            size, terms = tensor.operands[2].type.size, _VALUE_STEPS**2
        case TopK() | Activation("erf"):
            size, terms = source.size, _VALUE_STEPS**2
    return size * terms + _working_size(tensor) * _VALUE_STEPS + turns * _PYTHON_STEPS


# By the reference evaluator


def can_evaluate(op_type: str) -> bool:
    return onnx.defs.has(op_type) and not _REFUSED.match(op_type)


def by_evaluator(call: Call) -> list[Array]:
    op_type, attributes = call.op_type, call.attributes
    names = ["" if x is None else f"x{index}" for index, x in enumerate(call.inputs)]
    given = {name: call.constant(index) for index, name in enumerate(names) if name}
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(call.output_count)])
    for name, value in attributes.items():
        encoded = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
        node.attribute.append(helper.make_attribute(name, encoded, attr_type=kind))
    _require_modest_window(call)
    steps = sum(_result_sizes(node, given, call.opset)) * _terms(call)
    steps += sum(x.size for x in given.values())
    budget().folding.add(_NODE_STEPS + steps * (_SLOW_STEP if _SLOW.search(op_type) else 1))
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in group]
        for group in (given, node.output)
    )
    graph = helper.make_graph([node], op_type, inputs, outputs)
    try:
        results = ReferenceEvaluator(graph, opsets={"": call.opset}).run(None, given)
    except MemoryError:
        raise
    except Exception as error:  # the evaluator raises what NumPy does, and more
        raise _incomputable(error) from None
    return [np.asarray(result) for result in results]


def _require_modest_window(call: Call) -> None:
    """The evaluator allocates a padded input before it checks the window."""
    size, dilation, pad = (
        max(call.attribute(name, None) or [1]) for name in ("kernel_shape", "dilations", "pads")
    )
    if (reach := size * dilation + 2 * pad) > 3 and (x := call.optional(0)) is not None:
        require_size([*x.shape[:2], *(length + reach for length in x.shape[2:])])


def _terms(call: Call) -> int:
    """At most how many values go into one result."""
    shapes = [x.shape for x in call.inputs if x is not None]
    taps: int = math.prod(map(abs, call.attribute("kernel_shape", ())))
    if "Conv" in call.op_type:
        return max(math.prod(shapes[1][1:]), taps)
    return taps


def _result_sizes(node: onnx.NodeProto, given: Mapping[str, Array], opset: int) -> list[int]:
    """As far as shape inference knows them. A result that is too large is refused."""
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
    budget().require_room(total_bytes)
    return sizes


def _incomputable(error: Exception) -> ModelError:
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return ModelError(f"it cannot be computed from its constant inputs ({cause})")
