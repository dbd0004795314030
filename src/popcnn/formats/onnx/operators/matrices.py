"""Matrix products. One with a constant matrix is a dense layer, or a 1x1 convolution."""

from __future__ import annotations

import math
from typing import TypeGuard

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import multiply
from popcnn.formats.onnx.budget import budget, require_constant_size
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.convolutions import float_conv
from popcnn.formats.onnx.operators.reductions import summed
from popcnn.formats.onnx.variables import Along, Value, Variable, as_dense, retyped
from popcnn.graph.tensor import Array
from popcnn.graph.window import Window


@operator("MatMul")
def _matmul(call: Call) -> Value:
    left, right = call.value(0), call.value(1)
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        shape = (*stack, *left.shape[-2:-1], *right.shape[1:][-1:])
        require_constant_size(shape, left.dtype)
        budget().folding.add(math.prod(shape) * left.shape[-1])
        return np.asarray(left @ right, left.dtype)
    # A vector is a row on the left and a column on the right, and the result loses that axis.
    y = _matrix_product(
        left.reshape((1, *left.shape)) if left.ndim == 1 else left,
        right.reshape((*right.shape, 1)) if right.ndim == 1 else right,
    )
    *outer, rows, columns = y.shape
    return y.reshape((*outer, *[rows][: left.ndim - 1], *[columns][: right.ndim - 1]))


@operator("Gemm")
def _gemm(call: Call) -> Value:
    left, right = (
        swapped(call.value(index)) if call.attribute(flag, 0) else call.value(index)
        for index, flag in enumerate(("transA", "transB"))
    )
    alpha, beta, addend = call.attribute("alpha", 1), call.attribute("beta", 1), call.optional(2)
    if left.dtype.kind in "iu" and (alpha % 1 or beta % 1):
        floats = (None if x is None else retyped(x) for x in call.inputs)
        y = apply("Gemm", *floats, **call.attributes)
        return apply("CastLike", y, np.zeros((), left.dtype))
    if addend is not None and beta != 1:
        addend = None if beta == 0 else apply("Mul", addend, beta)
    is_dense = isinstance(left, Variable) and isinstance(right, np.ndarray) and alpha == 1
    is_dense &= left.ndim > 1
    if is_dense and isinstance(addend, np.ndarray) and math.prod(addend.shape[:-1]) == 1:
        return _matrix_product(left, right, addend.ravel())
    y = apply("MatMul", left, right)
    y = y if alpha == 1 else apply("Mul", y, alpha)
    return y if addend is None else apply("Add", y, addend)


def _matrix_product(left: Value, right: Value, bias: Array | float = 0.0) -> Value:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        raise ModelError(f"it cannot multiply matrices of shapes {left.shape} and {right.shape}")
    if isinstance(left, Variable) and _is_one_matrix(right):
        x = left.reshape((1,) * (right.ndim - left.ndim) + left.shape)
        return _dense(x, right.reshape(right.shape[-2:]).T, bias)
    if _is_one_matrix(left):
        return swapped(_matrix_product(swapped(right), swapped(left)))
    rows = left.reshape((*left.shape, 1))
    columns = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
    terms = multiply(rows, columns)
    sums = summed(terms, [terms.ndim - 2])
    return sums.reshape((*sums.shape[:-2], sums.shape[-1]))


def _dense(x: Variable, weights: Array, bias: Array | float) -> Variable:
    """`x @ weights.T + bias`."""
    count, depth = weights.shape
    bias = np.full(count, bias)
    if x.size != x.tensor.batch * depth or not x.has_images_apart:
        along = Along.channels(x, x.ndim - 1)
        source, shape = along.tensor, along.tensor.shape
        pixels = Variable.of(source, (source.batch, *shape)).stored_as((depth, *source.type.extent))
        conv = float_conv(weights.reshape(count, depth, 1, 1), bias, Window((1, 1)))
        return along.result(pixels.then(conv))
    # One row an image: the weights take the order in which it is stored, so no flatten runs.
    x = as_dense(x)
    runs = [run for run in x.view.runs if not run.crosses_images]
    order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
    filters = weights.reshape(count, *(run.length for run in runs))
    filters = filters.transpose(0, *(1 + index for index in order))
    filters = filters.reshape(count, x.tensor.type.channels, *x.tensor.type.extent)
    sums = x.tensor.then(float_conv(filters, bias, None))
    return Variable.of(sums, (*x.shape[:-1], count), x.dtype)


def _is_one_matrix(x: Value) -> TypeGuard[Array]:
    return isinstance(x, np.ndarray) and math.prod(x.shape[:-2]) == 1


def swapped(x: Value) -> Value:
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if x.ndim > 1 else x
