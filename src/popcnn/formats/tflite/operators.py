"""TFLite's operators in terms of ONNX's, on real numbers. Maps are NHWC, which is only a view."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto
from tflite import ActivationFunctionType, MirrorPadMode, Padding

from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import mapped
from popcnn.formats.onnx.operators import Call, Translate, apply, axes_of, operator
from popcnn.formats.onnx.operators.matrices import swapped
from popcnn.formats.onnx.operators.shapes import picked
from popcnn.formats.onnx.variables import Value, Variable, ancestors, retyped
from popcnn.graph.operations import Normalize, Quantize

DOMAIN = "tflite"
TRANSPOSE_WITH_BIAS = "Convolution2DTransposeBias"  # MediaPipe's
# For the operators whose input 1 is their weights: the axis along which those have their filters.
FILTER_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
_CLIPS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_FUSED = {getattr(ActivationFunctionType, x): _CLIPS[x] for x in ("RELU", "RELU6", "RELU_N1_TO_1")}
_LEAST_NORM = 1e-6
_STRETCH = 2**-17


def translates(*kinds: str) -> Callable[[Translate], Translate]:
    """Registers a translation, and adds the fused activation and the rounding of its results."""

    def register(translate: Translate) -> Translate:
        def finished(call: Call) -> list[Value]:
            results = translate(call)
            results = results if isinstance(results, Sequence) else [results]
            if len(results) != call.output_count:
                raise ModelError(f"it has {call.output_count} outputs, not {len(results)}")
            return [_rounded(call, _activated(call, y), at) for at, y in enumerate(results)]

        operator(*kinds, domains=[DOMAIN])(finished)
        return translate

    return register


def _activated(call: Call, y: Value) -> Value:
    if not (code := call.attribute("FusedActivationFunction", 0)):
        return y
    if code not in _FUSED:
        raise ModelError(f"its fused activation is number {code}, and popcnn fuses only ReLUs")
    return apply("Clip", y, *_FUSED[code])


def _rounded(call: Call, y: Value, output: int) -> Value:
    """To the output's grid, if it has one. Its bytes take the tensor's name."""
    scale, zero = call.attribute("grids")[2 * output : 2 * output + 2]
    if not scale:
        return y
    if not isinstance(y, Variable):
        return np.asarray(np.rint(y / scale).clip(-zero, 255 - zero) * scale, np.float32)
    levels, name = mapped(y, Quantize(1 / scale, int(zero))), call.attribute("names")[output]
    for step, tensor in enumerate(ancestors([levels.tensor], stop_at_names=True), 1):
        tensor.name = f"{name}.{step}"
    levels.tensor.name = name
    return retyped(mapped(levels, Normalize.of(zero, scale, levels.tensor.type.channels)))


# Those that are one of ONNX's, with the same inputs

_SAME = {
    **{"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div", "POW": "Pow", "NEG": "Neg"},
    **{"MAXIMUM": "Max", "MINIMUM": "Min", "ADD_N": "Sum", "ABS": "Abs", "SQRT": "Sqrt"},
    **{"EXP": "Exp", "LOG": "Log", "SIN": "Sin", "COS": "Cos", "FLOOR": "Floor", "CEIL": "Ceil"},
    **{"ROUND": "Round", "LOGISTIC": "Sigmoid", "TANH": "Tanh", "HARD_SWISH": "HardSwish"},
    **{"ELU": "Elu", "PRELU": "PRelu", "LOG_SOFTMAX": "LogSoftmax", "LESS": "Less"},
    **{"LESS_EQUAL": "LessOrEqual", "GREATER": "Greater", "GREATER_EQUAL": "GreaterOrEqual"},
    **{"EQUAL": "Equal", "SELECT_V2": "Where", "TILE": "Tile", "BROADCAST_TO": "Expand"},
    **{"GATHER_ND": "GatherND", "EXPAND_DIMS": "Unsqueeze", "QUANTIZE": "Identity"},
}
_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum"}
_REDUCTIONS |= {"REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin", "REDUCE_PROD": "ReduceProd"}


@translates(*_SAME)
def _same(call: Call) -> Value:
    return apply(_SAME[call.op_type], *call.values())


# Arithmetic

_FORMULAS: dict[str, Callable[..., Value]] = {
    "DEQUANTIZE": retyped,
    "SQUARE": lambda x: apply("Mul", x, x),
    "RSQRT": lambda x: apply("Reciprocal", apply("Sqrt", x)),
    "SQUARED_DIFFERENCE": lambda x, y: apply("Pow", apply("Sub", x, y), 2),
    "FLOOR_DIV": lambda x, y: retyped(apply("Floor", apply("Div", *map(retyped, (x, y)))), x.dtype),
    "FLOOR_MOD": lambda x, y: apply("Sub", x, apply("Mul", _FORMULAS["FLOOR_DIV"](x, y), y)),
}


@translates(*_FORMULAS)
def _by_formula(call: Call) -> Value:
    return _FORMULAS[call.op_type](*call.values())


@translates(*_CLIPS)
def _clip(call: Call) -> Value:
    return apply("Clip", call.value(0), *_CLIPS[call.op_type])


@translates("LEAKY_RELU")
def _leaky(call: Call) -> Value:
    return apply("LeakyRelu", call.value(0), alpha=call.attribute("Alpha"))


@translates("GELU")
def _gelu(call: Call) -> Value:
    form = "tanh" if call.attribute("Approximate", False) else "none"
    return apply("Gelu", call.value(0), approximate=form)


@translates("SOFTMAX")
def _softmax(call: Call) -> Value:
    x, beta = call.value(0), call.attribute("Beta")
    return apply("Softmax", x if beta == 1 else apply("Mul", x, beta), axis=-1)


@translates("L2_NORMALIZATION")
def _l2_normalization(call: Call) -> Value:
    x = call.value(0)
    return apply("Div", x, apply("Max", apply("ReduceL2", x, [-1]), _LEAST_NORM))


@translates(*_REDUCTIONS)
def _reduce(call: Call) -> Value:
    x, keeps = call.value(0), call.attribute("KeepDims", False)
    axes = sorted({axes_of([axis], x.ndim)[0] for axis in call.constant(1).ravel().tolist()})
    return apply(_REDUCTIONS[call.op_type], x, axes, keepdims=keeps, noop_with_empty_axes=1)


@translates("ARG_MAX", "ARG_MIN", "CAST", "SHAPE")
def _typed(call: Call) -> Value:
    y = call.value(0)
    if call.op_type == "SHAPE":
        y = apply("Shape", y)
    elif call.op_type != "CAST":
        kind = "ArgMax" if call.op_type == "ARG_MAX" else "ArgMin"
        y = apply(kind, y, axis=call.constant(1).item(), keepdims=0)
    return apply("Cast", y, to=call.attribute("to"))


@translates("TOPK_V2")
def _top(call: Call) -> list[Value]:
    values, places = Call(
        "TopK", (call.value(0), call.constant(1).reshape(1)), {}, call.opset
    ).results()
    return [values, apply("Cast", places, to=TensorProto.INT32)]


# Layers with weights, and pools


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolve(call: Call) -> Value:
    x, filters = call.value(0).transpose(_TO_NCHW), call.constant(1)
    filters = filters.transpose(_TO_NCHW if call.op_type == "CONV_2D" else (3, 0, 1, 2))
    dilations = [call.attribute(f"Dilation{axis}Factor") for axis in "HW"]
    settings = _sliding(call) | {"dilations": dilations, "group": x.shape[1] // filters.shape[1]}

    def convolve(bias: Value | None) -> Value:
        return apply("Conv", x, filters, bias, **settings).transpose(_TO_NHWC)

    return _with_scales(call, convolve, call.optional(2))


@translates("TRANSPOSE_CONV", TRANSPOSE_WITH_BIAS)
def _convolve_transposed(call: Call) -> Value:
    is_builtin, settings = call.op_type == "TRANSPOSE_CONV", _sliding(call)
    x = call.value(2 if is_builtin else 0).transpose(_TO_NCHW)
    if is_builtin:
        settings["output_shape"] = call.constant(0)[1:3].tolist()

    def convolve(bias: Value | None) -> Value:
        filters = call.constant(1).transpose(3, 0, 1, 2)
        return apply("ConvTranspose", x, filters, bias, **settings).transpose(_TO_NHWC)

    return _with_scales(call, convolve, call.optional(3 if is_builtin else 2))


@translates("FULLY_CONNECTED")
def _dense(call: Call) -> Value:
    if call.attribute("WeightsFormat", 0):
        raise ModelError("its weights are shuffled for one kernel. Convert the model again")
    x, weights = call.value(0), call.value(1)
    count, depth = weights.shape
    rows = x.reshape((x.size // depth, depth))
    y = _with_scales(
        call, functools.partial(apply, "Gemm", rows, weights, transB=1), call.optional(2)
    )
    return y.reshape((*x.shape[:-1], count)) if call.attribute("KeepNumDims", False) else y


def _with_scales(call: Call, layer: Callable[[Value | None], Value], bias: Value | None) -> Value:
    """Quantised weights stay whole numbers, so their scales and the bias follow the sums."""
    if (scales := call.attribute("weight_scales", None)) is None:
        return layer(bias)
    y = apply("Mul", layer(None), scales)
    return y if bias is None else apply("Add", y, bias)


@translates("BATCH_MATMUL")
def _matmul(call: Call) -> Value:
    matrices = (
        swapped(x) if call.attribute(flag, False) else x
        for x, flag in zip(call.values(2), ("AdjX", "AdjY"), strict=True)
    )
    return apply("MatMul", *matrices)


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(call: Call) -> Value:
    kind = "MaxPool" if call.op_type == "MAX_POOL_2D" else "AveragePool"
    size = [call.attribute("FilterHeight"), call.attribute("FilterWidth")]
    y = _on_nchw(kind, call.value(0), kernel_shape=size, **_sliding(call))
    scale, zero = call.attribute("grids")[:2]
    if kind == "MaxPool" or not scale:
        return y
    # Means of bytes are often ties, which LiteRT rounds away from the stored 0. This does too.
    stored_zero = (128 * (call.attribute("to") == TensorProto.INT8) - zero) * scale
    return apply("Sub", apply("Mul", y, 1 + _STRETCH), stored_zero * _STRETCH)


def _sliding(call: Call) -> dict[str, Any]:
    rule = {Padding.SAME: "SAME_UPPER", Padding.VALID: "VALID"}[call.attribute("Padding")]
    return {"auto_pad": rule, "strides": [call.attribute("StrideH"), call.attribute("StrideW")]}


def _on_nchw(op_type: str, x: Value, *others: Any, **attributes: Any) -> Value:
    return apply(op_type, x.transpose(_TO_NCHW), *others, **attributes).transpose(_TO_NHWC)


# Data movement


@translates("RESHAPE")
def _reshape(call: Call) -> Value:
    """The shape is an input, or in older files an option."""
    given = call.optional(1)
    shape = (
        call.constant(1) if given is not None and given.ndim == 1 else call.attribute("NewShape")
    )
    return apply("Reshape", call.value(0), shape)


@translates("SQUEEZE")
def _squeeze(call: Call) -> Value:
    return apply("Squeeze", call.value(0), call.attribute("SqueezeDims", None))


@translates("TRANSPOSE")
def _transpose(call: Call) -> Value:
    return apply("Transpose", call.value(0), perm=call.constant(1).tolist())


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(call: Call) -> Value:
    kind = "DepthToSpace" if call.op_type == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return _on_nchw(kind, call.value(0), blocksize=call.attribute("BlockSize"))


@translates("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def _phases(call: Call) -> Value:
    """The pair around a dilated convolution. Each phase of a map becomes an item of the batch."""
    x, blocks, margins = call.value(0), call.constant(1).tolist(), call.constant(2).tolist()
    for axis in range(1, len(blocks) + 1)[:: -1 if call.op_type == "SPACE_TO_BATCH_ND" else 1]:
        block, (before, after) = blocks[axis - 1], margins[axis - 1]
        others = [*range(1, axis + 1)], [*range(axis + 2, x.ndim + 1)]
        if call.op_type == "SPACE_TO_BATCH_ND":
            x = apply("Pad", x, [before, after], None, [axis])
            x = x.reshape((*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :]))
            x = x.transpose([axis + 1, 0, *others[0], *others[1]])
            x = x.reshape((block * x.shape[1], *x.shape[2:]))
        else:
            x = x.reshape((block, x.shape[0] // block, *x.shape[1:]))
            x = x.transpose([*others[0], axis + 1, 0, *others[1]])
            x = x.reshape((*x.shape[:axis], x.shape[axis] * block, *x.shape[axis + 2 :]))
            x = picked(x, axis, range(before, x.shape[axis] - after))
    return x


@translates("CONCATENATION", "PACK")
def _concatenate(call: Call) -> Value:
    """Each part is rounded first, so that bytes are joined."""
    axis, parts = call.attribute("Axis", 0), call.values()
    if call.op_type == "PACK":
        parts = [apply("Unsqueeze", x, [axis]) for x in parts]
    name = call.attribute("names")[0]
    as_part = replace(call, attributes={**call.attributes, "names": [f"{name}.part"]})
    return apply("Concat", *(_rounded(as_part, x, 0) for x in parts), axis=axis)


@translates("SPLIT", "SPLIT_V", "UNPACK")
def _split(call: Call) -> list[Value]:
    x, count = call.value(1 if call.op_type == "SPLIT" else 0), call.output_count
    if call.op_type == "UNPACK":
        axis = call.attribute("Axis", 0)
        return [apply("Gather", x, np.array(at), axis=axis) for at in range(x.shape[axis])[:count]]
    (axis,) = axes_of([call.constant(0 if call.op_type == "SPLIT" else 2).item()], x.ndim)
    sizes = [x.shape[axis] // count] * count if call.op_type == "SPLIT" else call.setting(1, "")
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return list(
        Call("Split", (x, np.array(sizes)), {"axis": axis}, call.opset, "", count).results()
    )


@translates("SLICE")
def _slice(call: Call) -> Value:
    x, starts, sizes = call.value(0), call.constant(1).tolist(), call.constant(2).tolist()
    rows = zip(starts, sizes, x.shape, strict=True)
    return apply("Slice", x, starts, [n if size == -1 else at + size for at, size, n in rows])


@translates("STRIDED_SLICE")
def _strided_slice(call: Call) -> Value:
    """Python's indexing. Bit `i` of each mask says what entry `i` of the index is."""
    x, axis = call.value(0), 0
    entries = list(zip(*(call.constant(index).tolist() for index in (1, 2, 3)), strict=True))

    def has(mask: str, entry: int) -> bool:
        return bool(call.attribute(f"{mask}Mask", 0) >> entry & 1)

    for entry, (start, stop, step) in enumerate(entries):
        if has("Ellipsis", entry):
            axis = x.ndim - sum(not has("NewAxis", at) for at in range(entry + 1, len(entries)))
        elif has("NewAxis", entry):
            x, axis = apply("Unsqueeze", x, [axis]), axis + 1
        elif has("ShrinkAxis", entry):
            x = apply("Gather", x, np.array(0 if has("Begin", entry) else start), axis=axis)
        else:
            stop += start if call.attribute("Offset", False) else 0
            ends = None if has("Begin", entry) else start, None if has("End", entry) else stop
            x, axis = picked(x, axis, range(x.shape[axis])[slice(*ends, step)]), axis + 1
    return x


@translates("GATHER")
def _gather(call: Call) -> Value:
    if call.attribute("BatchDims", 0):
        raise ModelError("it has batch axes, and popcnn gathers without them")
    return apply("Gather", *call.values(2), axis=call.attribute("Axis", 0))


@translates("PAD", "PADV2", "MIRROR_PAD")
def _pad(call: Call) -> Value:
    x, widths = call.value(0), call.constant(1).T.ravel()
    if call.op_type != "MIRROR_PAD":
        return apply("Pad", x, widths, call.optional(2))
    repeats_edge = call.attribute("Mode", MirrorPadMode.REFLECT) == MirrorPadMode.SYMMETRIC
    for axis, pair in enumerate(call.constant(1).tolist()):
        if not 0 <= min(pair) <= max(pair) <= x.shape[axis]:
            raise ModelError(f"it cannot mirror {pair} values of an axis of {x.shape[axis]}")
        positions = np.pad(
            np.arange(x.shape[axis]), pair, "symmetric" if repeats_edge else "reflect"
        )
        x = apply("Gather", x, positions, axis=axis)
    return x


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(call: Call) -> Value:
    is_linear, coordinates, rounding = call.op_type == "RESIZE_BILINEAR", "asymmetric", "floor"
    if call.attribute("AlignCorners", False):
        coordinates, rounding = "align_corners", "round_prefer_ceil"
    elif call.attribute("HalfPixelCenters", False):
        coordinates = "half_pixel" if is_linear else "tf_half_pixel_for_nn"
    return apply(
        "Resize",
        *(call.value(0), None, None, call.constant(1)),
        axes=[1, 2],
        mode="linear" if is_linear else "nearest",
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding,
    )
