"""Runs an operator's translation on a constant, so that it means what it does on a variable.

The constant stands in as a variable. The operations that the translation puts behind it are
evaluated here, as the reference back end would, and never reach the graph.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.allowance import allowance
from popcnn.formats.onnx.variables import FLOAT, Tensor, Variable, ancestors, storable
from popcnn.graph.operations import Activation, Conv, Pool, Resample, TopK
from popcnn.graph.operations.integers import TRUNCATE_LIMIT
from popcnn.graph.tensor import FLOAT32, Array, TensorType

_VALUE_STEPS = 2**4  # to compute a value and store it
_PYTHON_STEPS = 2**12  # for one turn of a loop in Python


@dataclass(eq=False, kw_only=True)
class _Known(Tensor):
    values: Array


def as_variable(x: Array) -> Variable:
    if not x.size:
        raise ModelError(f"its constant input of shape {x.shape} is empty")
    if x.dtype.kind in "iu" and max(int(x.max()), -int(x.min())) > TRUNCATE_LIMIT:
        raise ModelError(
            f"it is computed in float32, and its constant input holds integers past "
            f"{TRUNCATE_LIMIT:,}. Export the model with its constants folded"
        )
    stored = TensorType(FLOAT32, storable(x.shape[1:] if x.shape[:1] == (1,) else x.shape))
    return Variable.of(_Known(stored, 1, values=x), x.shape, x.dtype)


def as_constant(y: Variable) -> Array:
    """The values of a variable that follows from those of `as_variable` alone."""
    tensors = ancestors([y.stored_as(y.image_shape)])
    for tensor in tensors:
        allowance().folding.add(_steps(tensor))
        allowance().require_room(_working_size(tensor) * FLOAT.itemsize)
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
        case TopK() | Activation("erf"):
            size, terms = source.size, _VALUE_STEPS**2
    return size * terms + _working_size(tensor) * _VALUE_STEPS + turns * _PYTHON_STEPS
