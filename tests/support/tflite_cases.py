"""A small TensorFlow Lite file for each operator, in each form that LiteRT runs it in."""

import functools

import numpy as np

from tests.support.tflite_files import RELU, RELU6, SAME, VALID, Sketch

SHAPE = (7, 6, 4)
PADS = [[0, 0], [2, 1], [0, 3], [0, 0]]


def plain(kind, *constants, **fields):
    return lambda s, x: s.add(kind, x, *constants, **fields)


def of_two(kind, shape=SHAPE, **fields):
    return lambda s, x: s.add(kind, x, s.input(*shape), **fields)


def of_positives(kind, *constants):
    return lambda s, x: s.add(kind, s.add("LOGISTIC", x), *constants)


def compared(kind):
    return lambda s, x: s.add("SELECT_V2", s.add(kind, x, 0.5, dtype=bool), x, s.input(*SHAPE))


def resized(options, size, **flags):
    kind = "RESIZE_BILINEAR" if options == "ResizeBilinear" else "RESIZE_NEAREST_NEIGHBOR"
    return plain(kind, size, options=options, **flags)


def sliced(*index, **masks):
    return plain("STRIDED_SLICE", *index, options="StridedSlice", **masks)


def transposed(size, filters, stride, padding):
    def build(s, x):
        inputs = [1, *size, 5], s.weights(5, *filters, 4), x, s.weights(5)
        strides = {"strideH": stride, "strideW": stride}
        return s.add("TRANSPOSE_CONV", *inputs, options="TransposeConv", padding=padding, **strides)

    return build


def flattened_by_its_shape(s, x):
    shape = s.add("SHAPE", x, dtype=np.int32, options="Shape", outType=2)
    batch = s.add(
        "STRIDED_SLICE",
        shape,
        [0],
        [1],
        [1],
        dtype=np.int32,
        options="StridedSlice",
        shrinkAxisMask=1,
    )
    wanted = s.add("PACK", batch, np.array(-1), dtype=np.int32, options="Pack", valuesCount=2)
    return s.add("RESHAPE", x, wanted)


def rows_of_maxima(s, x):
    flat = s.add("RESHAPE", x, [1, 42, 4])
    best = s.add("ARG_MAX", flat, np.array(1), dtype=np.int32, options="ArgMax", outputType=2)
    return s.add("CAST", s.add("FLOOR_DIV", best, np.array(6), dtype=np.int32))


def best_places(s, x):
    """As YOLOv10 ends."""
    flat = s.add("RESHAPE", s.add("MUL", x, s.weights(*SHAPE), options="Mul"), [1, 168])
    scores, places = s.add("TOPK_V2", flat, np.array(5), outputs=2, dtype=[np.float32, np.int32])
    return [scores, s.add("FLOOR_MOD", places, np.array(4), dtype=np.int32)]


def dilated_by_phases(s, x):
    phases = s.add("SPACE_TO_BATCH_ND", x, [2, 3], [[2, 3], [3, 3]])
    y = s.conv(phases, (5, 3, 3, 4), 1, VALID)
    return s.add("BATCH_TO_SPACE_ND", y, [2, 3], [[0, 1], [0, 0]])


EVERY_FORM = {
    "conv": lambda s, x: s.conv(x, (5, 3, 2, 4), (2, 1), SAME, RELU6),
    "conv, valid and dilated": lambda s, x: s.conv(x, (5, 3, 3, 4), 1, VALID, dilation=2),
    "conv, even padding": lambda s, x: s.conv(x, (3, 4, 3, 4), 2, SAME, RELU),
    "depthwise": lambda s, x: s.conv(x, (1, 3, 3, 4), 2),
    "depthwise, with a multiplier": lambda s, x: s.conv(x, (1, 2, 3, 12)),
    "dense": lambda s, x: s.dense(x, 5, 168, fusedActivationFunction=RELU),
    "dense on pixels": lambda s, x: s.dense(x, 5, 4, keepNumDims=True),
    "dense on rows": lambda s, x: s.dense(x, 5, 24),
}
QUANTIZED = {
    "conv, dilated by phases": dilated_by_phases,
    "transposed, same": transposed((14, 12), (3, 3), 2, SAME),
    "transposed, same and odd": transposed((13, 11), (4, 4), 2, SAME),
    "transposed, valid": transposed((20, 18), (2, 3), 3, VALID),
    "max pool": lambda s, x: s.pool(
        "MAX_POOL_2D", x, (3, 2), 2, SAME, fusedActivationFunction=RELU
    ),
    "mean pool": lambda s, x: s.pool("AVERAGE_POOL_2D", x, (2, 2), 2),
    "mean pool, padded": lambda s, x: s.pool("AVERAGE_POOL_2D", x, (3, 2), 1, SAME),
    "mean": plain("MEAN", [1, 2], options="Reducer"),
    "mean of channels": plain("MEAN", [-1, 3], options="Reducer", keepDims=True),
    "add": of_two("ADD", options="Add", fusedActivationFunction=RELU6),
    "add, broadcast": of_two("ADD", (1, 1, 4), options="Add"),
    "add, constant": plain("ADD", [0.5, -1, 2, 0], options="Add"),
    "sub": of_two("SUB", options="Sub"),
    "mul, gate": of_two("MUL", (1, 1, 4), options="Mul"),
    "mul, constant": plain("MUL", [-0.7], options="Mul"),
    **{kind: of_two(kind) for kind in ("MAXIMUM", "MINIMUM")},
    **{x: plain(x) for x in ("RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "TANH", "HARD_SWISH")},
    "leaky": plain("LEAKY_RELU", options="LeakyRelu", alpha=0.2),
    "prelu": plain("PRELU", [[[0.1, -0.5, 0.3, 1.5]]]),
    "softmax": plain("SOFTMAX", options="Softmax", beta=0.7),
    "l2": plain("L2_NORMALIZATION", options="L2Norm"),
    "reshape": plain("RESHAPE", [1, -1, 8]),
    "reshape, by option": plain("RESHAPE", options="Reshape", newShape=[1, 21, 8]),
    "squeeze": lambda s, x: s.add(
        "SQUEEZE", s.add("EXPAND_DIMS", x, [-2]), options="Squeeze", squeezeDims=[3]
    ),
    "transpose": plain("TRANSPOSE", [0, 3, 1, 2]),
    "concatenate": of_two("CONCATENATION", (7, 6, 3), options="Concatenation", axis=-1),
    "concatenate rows": of_two("CONCATENATION", (2, 6, 4), options="Concatenation", axis=1),
    "pack": of_two("PACK", options="Pack", valuesCount=2, axis=2),
    "unpack": plain("UNPACK", options="Unpack", num=4, axis=3, outputs=4),
    "split": lambda s, x: s.add("SPLIT", np.array(2), x, options="Split", numSplits=3, outputs=3),
    "split by sizes": plain(
        "SPLIT_V", [2, -1], np.array(1), options="SplitV", numSplits=2, outputs=2
    ),
    "slice": plain("SLICE", [0, 1, 2, 0], [1, 3, -1, 2]),
    "strided": sliced([0, 5, 1, 2], [1, 0, -1, 3], [1, -2, 2, 1], endMask=2, shrinkAxisMask=8),
    "strided, ellipsis": sliced([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    "gather": plain("GATHER", [3, 0, 0], options="Gather", axis=2),
    "pad": plain("PAD", [[0, 0], [2, 1], [0, 0], [0, 3]]),
    "reflect": plain("MIRROR_PAD", PADS, options="MirrorPad", mode=0),
    "mirror": plain("MIRROR_PAD", PADS, options="MirrorPad", mode=1),
    "to space": plain("DEPTH_TO_SPACE", options="DepthToSpace", blockSize=2),
    "to depth": lambda s, x: s.add(
        "SPACE_TO_DEPTH", s.input(4, 6, 3), options="SpaceToDepth", blockSize=2
    ),
    "tile": plain("TILE", [1, 2, 1, 3]),
    "largest": plain("REDUCE_MAX", [1], options="Reducer"),
    "arg max": plain("ARG_MAX", [3], dtype=np.int64, options="ArgMax", outputType=4),
    "arg min": plain("ARG_MIN", [1], dtype=np.int32, options="ArgMin", outputType=2),
    **{
        f"{options} to {size}, {flag}": resized(options, size, **dict.fromkeys(flag, True))
        for options in ("ResizeBilinear", "ResizeNearestNeighbor")
        for size in ([14, 12], [4, 11])
        for flag in ((), ("alignCorners",), ("halfPixelCenters",))
    },
}
FLOATS = {
    "conv, grouped": lambda s, x: s.conv(x, (6, 3, 3, 2)),
    "dense, no bias": lambda s, x: s.add(
        "FULLY_CONNECTED", x, s.weights(3, 168), -1, options="FullyConnected"
    ),
    **{x: plain(x) for x in ("ABS", "NEG", "EXP", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "ELU")},
    **{kind: plain(kind) for kind in ("SQUARE", "LOG_SOFTMAX", "RELU_0_TO_1")},
    **{kind: of_positives(kind) for kind in ("SQRT", "RSQRT", "LOG")},
    **{kind: of_two(kind) for kind in ("SQUARED_DIFFERENCE", "ADD_N")},
    **{x: plain(x, [2], options="Reducer") for x in ("SUM", "REDUCE_MIN", "REDUCE_PROD")},
    **{x: compared(x) for x in ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL")},
    "power": of_positives("POW", [1.7]),
    "divide": plain("DIV", [0.5, -1, 2, 3], options="Div"),
    "gelu": plain("GELU", options="Gelu"),
    "gelu by tanh": plain("GELU", options="Gelu", approximate=True),
    "matmul": of_two("BATCH_MATMUL", (7, 3, 4), options="BatchMatMul", adjY=True),
    "pad with a value": plain("PADV2", PADS, [1.5]),
    "broadcast": lambda s, x: s.add("BROADCAST_TO", s.input(1, 3), [1, 4, 3]),
    "gather points": plain("GATHER_ND", [[0, 2, 1], [0, 6, 5]]),
    "shape": flattened_by_its_shape,
    "integers": rows_of_maxima,
    "top": best_places,
    "floor mod": plain("FLOOR_MOD", [0.5, -1, 2, 0.25]),
}
CASES = EVERY_FORM | QUANTIZED | FLOATS
FORMS = {
    "float32": CASES,
    "int8": EVERY_FORM | QUANTIZED,
    "uint8": EVERY_FORM,
    "float16": EVERY_FORM,
}

PAIRS = [(form, case) for form in FORMS for case in FORMS[form]]


@functools.cache
def content_of(case, form):
    s = Sketch()
    return s.file(CASES[case](s, s.input(*SHAPE)), form)
