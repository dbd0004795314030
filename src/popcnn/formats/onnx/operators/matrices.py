"""Products of matrices."""

from __future__ import annotations

import math

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import Call, operator
from popcnn.formats.onnx.elementwise import multiply
from popcnn.formats.onnx.operators.reductions import summed
from popcnn.formats.onnx.quantized import retyped
from popcnn.formats.onnx.storage import Along, settled
from popcnn.formats.onnx.variables import Value, Variable
from popcnn.graph.operations import Conv
from popcnn.graph.tensor import Array
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window


@operator("MatMul")
def _matmul(call: Call) -> Value:
    left, right = call.value(0), call.value(1)
    # A vector is a row on the left and a column on the right, and the result loses that axis.
    y = _product(
        left.reshape((1, *left.shape)) if left.ndim == 1 else left,
        right.reshape((*right.shape, 1)) if right.ndim == 1 else right,
    )
    *stack, rows, columns = y.shape
    return y.reshape((*stack, *[rows][: left.ndim - 1], *[columns][: right.ndim - 1]))


@operator("Gemm")
def _gemm(call: Call) -> Value:
    left, right = (
        _swapped(call.value(index)) if call.attribute(flag, 0) else call.value(index)
        for index, flag in enumerate(("transA", "transB"))
    )
    alpha, beta, addend = call.attribute("alpha", 1), call.attribute("beta", 1), call.optional(2)
    if left.dtype.kind in "iu" and (alpha % 1 or beta % 1):
        floats = (None if x is None else retyped(x) for x in call.inputs)
        y = call.apply("Gemm", *floats, **call.attributes)
        return call.apply("CastLike", y, np.zeros((), left.dtype))
    if addend is not None and beta != 1:
        addend = None if beta == 0 else call.apply("Mul", addend, beta)
    is_layer = isinstance(left, Variable) and isinstance(right, np.ndarray) and alpha == 1
    is_layer &= left.ndim > 1
    if is_layer and isinstance(addend, np.ndarray) and math.prod(addend.shape[:-1]) == 1:
        return _product(left, right, addend.ravel())
    y = call.apply("MatMul", left, right)
    y = y if alpha == 1 else call.apply("Mul", y, alpha)
    return y if addend is None else call.apply("Add", y, addend)


def _product(left: Value, right: Value, bias: Array | float = 0.0) -> Variable:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        raise ModelError(f"it cannot multiply matrices of shapes {left.shape} and {right.shape}")
    if isinstance(left, Variable) and _is_one_matrix(right):
        assert isinstance(right, np.ndarray)
        x = left.reshape((1,) * (right.ndim - left.ndim) + left.shape)
        return _layer(x, right.reshape(right.shape[-2:]).T, bias)
    if _is_one_matrix(left):
        return _product(_swapped(right), _swapped(left)).transpose(_swap(left, right))
    rows = left.reshape((*left.shape, 1))
    columns = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
    terms = multiply(rows, columns)
    sums = summed(terms, [terms.ndim - 2])
    return sums.reshape((*sums.shape[:-2], sums.shape[-1]))


def _layer(x: Variable, weights: Array, bias: Array | float) -> Variable:
    """`x @ weights.T + bias`."""
    count, depth = weights.shape
    biases = np.full(count, bias, np.float32)
    if x.size != x.tensor.batch * depth or not x.has_images_apart:
        along = Along.channels(x, x.ndim - 1)
        source, shape = along.tensor, along.tensor.shape
        pixels = Variable.of(source, (source.batch, *shape)).stored_as((depth, *source.type.extent))
        filters = np.ascontiguousarray(weights, np.float32).reshape(count, 1, 1, depth)
        return along.result(pixels.then(Conv(Weights.of(filters), Window((1, 1)), bias=biases)))
    # One row an image: the weights take the order in which it is stored, so no flatten runs.
    x = settled(x)
    runs = [run for run in x.view.runs if not run.crosses_images]
    order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
    filters = weights.reshape(count, *(run.length for run in runs))
    filters = filters.transpose(0, *(1 + index for index in order))
    filters = filters.reshape(count, x.tensor.type.channels, *x.tensor.type.extent)
    filters = np.ascontiguousarray(filters.transpose(0, 2, 3, 1), np.float32)
    sums = x.tensor.then(Conv(Weights.of(filters), None, bias=biases))
    return Variable.of(sums, (*x.shape[:-1], count), x.dtype)


def _is_one_matrix(x: Value) -> bool:
    return isinstance(x, np.ndarray) and math.prod(x.shape[:-2]) == 1


def _swap(*matrices: Value) -> list[int]:
    rank = max(x.ndim for x in matrices)
    return [*range(rank - 2), rank - 1, rank - 2]


def _swapped(x: Value) -> Value:
    return x.transpose(_swap(x)) if x.ndim > 1 else x
