"""An operator gives the same on a constant as on an input, and both are ONNX Runtime's answer."""

import numpy as np
import onnx
import pytest

from popcnn import ModelError
from popcnn.backends.reference import evaluate
from popcnn.formats.onnx import import_onnx
from popcnn.formats.onnx.walk import translate
from tests.formats.onnx.graphs import Sketch, runtime_outputs
from tests.formats.onnx.test_old_forms import FORMS
from tests.support import assert_close

SHAPE = (1, 4, 5, 6)
OPSETS = range(7, 23)
SCALES = np.float32([1, 1, 2, 1.5])
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2]}


def listed(s, op_type, x, since, name, values, **attributes):
    """With a setting that was an attribute, and is an input from the opset `since` on."""
    if s.opset < since:
        return getattr(s, op_type)(x, **{name: values}, **attributes)
    return getattr(s, op_type)(x, values, **attributes)


def resized(s, x, mode):
    if s.opset < 10:
        scales = SCALES if s.opset == 9 else SCALES.tolist()
        return listed(s, "Upsample", x, 9, "scales", scales, mode=mode)
    return s.Resize(x, *[np.float32([])] * (s.opset > 10), SCALES, mode=mode)


def plain(op_type, **attributes):
    return op_type, lambda s, x: getattr(s, op_type)(x, **attributes)


def paired(op_type, **attributes):
    return op_type, lambda s, x: getattr(s, op_type)(x, s.normal(5, 1), **attributes)


def reduction(op_type):
    since = 13 if op_type == "ReduceSum" else 18
    return op_type, lambda s, x: listed(s, op_type, s.Abs(x), since, "axes", [1, 3], keepdims=0)


TRANSLATED = [
    *map(plain, ["Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Mish", "Gelu"]),
    *map(plain, ["Elu", "Selu", "Celu", "Tanh", "Softplus", "Softsign", "ThresholdedRelu"]),
    *map(plain, ["Neg", "Abs", "Reciprocal", "Exp", "Erf", "Floor", "Ceil", "Round", "Sign"]),
    *map(plain, ["Softmax", "LogSoftmax", "Hardmax", "ArgMax", "Transpose", "Flatten", "Squeeze"]),
    *map(plain, ["GlobalMaxPool", "GlobalAveragePool", "LpNormalization"]),
    *map(paired, ["Add", "Sub", "Mul", "Div", "PRelu", "Less", "Greater", "GreaterOrEqual"]),
    *map(reduction, ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"]),
    *map(reduction, ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"]),
    *(plain(name, axis=1) for name in ["Softmax", "LogSoftmax", "Hardmax", "ArgMin"]),
    *(
        plain(name, **WINDOW, **padding)
        for name in ["MaxPool", "AveragePool", "LpPool"]
        for padding in [{"auto_pad": "SAME_LOWER"}, {"pads": [1, 0, 2, 1]}]
    ),
    plain("Shrink", bias=0.25),
    plain("LRN", size=3, alpha=0.5),
    plain("MeanVarianceNormalization"),
    plain("DepthToSpace", blocksize=2),
    plain("Cast", to=onnx.TensorProto.INT32),
    paired("Mod", fmod=1),
    ("Mean", lambda s, x: s.Mean(x, s.normal(*SHAPE), x)),
    ("Max", lambda s, x: s.Max(x, s.normal(*SHAPE))),
    ("Pow", lambda s, x: s.Pow(s.Abs(x), 1.5)),
    ("Where", lambda s, x: s.Where(s.Less(x, 0.0), x, s.normal(6))),
    ("Concat", lambda s, x: s.Concat(x, s.normal(1, 4, 2, 6), axis=2)),
    ("Gather", lambda s, x: s.Gather(x, [[3, 0], [1, 1]], axis=2)),
    ("Tile", lambda s, x: s.Tile(x, [1, 2, 1, 3])),
    ("Expand", lambda s, x: s.Expand(x, [1, 3, 1, 1, 1])),
    ("Pad", lambda s, x: listed(s, "Pad", x, 11, "pads", [0, 0, 1, 2, 0, 0, 3, 0], mode="reflect")),
    ("TopK", lambda s, x: listed(s, "TopK", x, 10, "k", [2] if s.opset > 9 else 2, outputs=2)[1]),
    ("MatMul", lambda s, x: s.MatMul(x, s.normal(4, 6, 2))),
    ("Gemm", lambda s, x: s.Gemm(s.Flatten(x), s.normal(3, 120), s.normal(3), transB=1, beta=2.0)),
    ("Conv", lambda s, x: s.Conv(x, s.normal(6, 2, 2, 2), group=2, auto_pad="SAME_LOWER")),
    (
        "ConvTranspose",
        lambda s, x: s.ConvTranspose(x, s.normal(4, 3, 3, 2), s.normal(6), group=2, **WINDOW),
    ),
    ("BatchNormalization", lambda s, x: s.BatchNormalization(x, *np.abs(s.normal(4, 4)))),
    ("InstanceNormalization", lambda s, x: s.InstanceNormalization(x, *s.normal(2, 4))),
    ("LayerNormalization", lambda s, x: s.LayerNormalization(x, *s.normal(2, 5, 6), axis=2)),
    *(
        (name, lambda s, x, mode=mode: resized(s, x, mode))
        for name in ["Upsample", "Resize"]
        for mode in ["nearest", "linear"]
    ),
]
# These work on constants alone.
EVALUATED = [
    *map(plain, ["Sin", "Cos", "Atan", "Sinh", "Trilu", "NonZero"]),
    ("CumSum", lambda s, x: s.CumSum(x, 2, reverse=1, exclusive=1)),
    ("Einsum", lambda s, x: s.Einsum(x, s.normal(6, 2), equation="...w,wk->...k")),
    ("EyeLike", lambda s, x: s.EyeLike(s.Flatten(x, axis=2), k=1)),
    ("Compress", lambda s, x: s.Compress(x, [True, False, True, True], axis=1)),
    ("OneHot", lambda s, x: s.OneHot(s.ArgMax(x, axis=1), 4, np.float32([-1, 2]), axis=1)),
    ("Range", lambda s, x: s.Range(s.ReduceMin(x, keepdims=0), 3.0, 0.5)),
    ("GatherElements", lambda s, x: s.GatherElements(x, s.ArgMax(x, axis=2), axis=2)),
    (
        "ScatterElements",
        lambda s, x: s.ScatterElements(x, s.ArgMax(x, axis=2), s.normal(1, 4, 1, 6), axis=2),
    ),
    ("GridSample", lambda s, x: s.GridSample(x, s.normal(1, 3, 3, 2), padding_mode="border")),
    ("Unique", lambda s, x: s.Unique(s.Floor(x), sorted=0)),
    ("CenterCropPad", lambda s, x: s.CenterCropPad(x, [2, 9], axes=[2, 3])),
]


def opsets_of(op_type):
    """The first opset of each of its versions."""
    schemas = {n: onnx.defs.get_schema(op_type, n) for n in OPSETS if onnx.defs.has(op_type, n)}
    firsts = {max(x.since_version, OPSETS[0]) for x in schemas.values() if not x.deprecated}
    assert firsts
    return sorted(firsts)


def folded(s, y):
    proto = s.model(y)
    (result,) = translate(proto.graph, {}, s.opset)
    assert isinstance(result, np.ndarray)
    return result


def assert_one_meaning(opset, write, on_inputs=True):
    x = Sketch(seed=opset).normal(*SHAPE) * 2
    s = Sketch(opset)
    proto = s.model(write(s, s.input(*SHAPE)))
    (expected,) = runtime_outputs(proto, x)
    s = Sketch(opset)
    constant = folded(s, write(s, s.Identity(x)))
    assert (constant.dtype, constant.shape) == (expected.dtype, expected.shape), opset
    assert_close(np.float32(constant), np.float32(expected), tolerance=2e-5)
    if on_inputs:
        graph = import_onnx(proto, "sketch").graph
        (variable,) = evaluate(graph, [x.reshape(1, *graph.inputs["x0"].shape)])
        assert_close(np.float32(variable).ravel(), np.float32(constant).ravel(), tolerance=1e-6)


@pytest.mark.parametrize(("op_type", "write"), TRANSLATED, ids=[name for name, _ in TRANSLATED])
def test_every_version_of_a_translated_operator(op_type, write):
    for opset in opsets_of(op_type):
        assert_one_meaning(opset, write)


@pytest.mark.parametrize(("op_type", "write"), EVALUATED, ids=[name for name, _ in EVALUATED])
def test_every_version_of_an_operator_for_constants(op_type, write):
    for opset in opsets_of(op_type):
        assert_one_meaning(opset, write, on_inputs=False)


@pytest.mark.parametrize("name", FORMS)
def test_old_forms(name):
    assert_one_meaning(*FORMS[name])


BIG = 2**62 + 1
EXACT = [
    (lambda s: s.Sub(s.Add([BIG], 2), 1), [BIG + 1]),
    (lambda s: s.Div([BIG, -BIG, -7], 2), [BIG // 2, -(BIG // 2), -3]),
    (lambda s: s.Mod([BIG, -7], 3), [BIG % 3, 2]),
    (lambda s: s.Mod([-7], 3, fmod=1), [-1]),
    (lambda s: s.Pow([3, 2, -1], [39, 3, 2]), [3**39, 8, 1]),
    (lambda s: s.Neg(s.Abs(s.Clip([-BIG - 9], -BIG))), [-BIG]),
    (lambda s: s.Where(s.Equal([BIG, BIG - 1], BIG), BIG, 0), [BIG, 0]),
    (lambda s: s.ReduceProd([3, 4097, 4099]), [3 * 4097 * 4099]),
    (lambda s: s.ReduceProd(s.Slice([3, 4], [2], [BIG])), [1]),
    (lambda s: s.ReduceMean([-BIG, 0]), [-(BIG // 2)]),
    (lambda s: s.MatMul([[BIG, 1]], [1, 1]), [BIG + 1]),
    (lambda s: s.Slice([1, BIG, 3], [-1], [-BIG], [0], [-1]), [3, BIG, 1]),
    (lambda s: s.Concat(s.Gather([BIG], np.int64([])), s.Tile([BIG], [2]), axis=0), [BIG] * 2),
    (lambda s: s.Pad(np.int64([]), [1, 1], BIG), [BIG] * 2),
    (lambda s: s.ScatterND([1, 2, 3], [[1]], [BIG]), [1, BIG, 3]),
    (lambda s: s.Reshape(s.Expand(BIG, [0, 2]), [-1]), []),
]


@pytest.mark.parametrize(("write", "expected"), EXACT)
def test_shape_arithmetic_keeps_64_bits(write, expected):
    s = Sketch()
    result = folded(s, write(s))
    assert (result.dtype, result.tolist()) == (np.int64, expected)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("op_type", "count"), [("Neg", 1), ("Abs", 1), ("Add", 2), ("Where", 3)])
def test_an_input_too_many_is_refused(op_type, count, is_constant):
    s = Sketch()
    x = s.input(1, 2)
    y = getattr(s, op_type)(*[np.float32([1, 2]) if is_constant else x] * (count + 1))
    with pytest.raises(ModelError, match=rf"\({op_type}\) is malformed.* takes {count} inputs"):
        import_onnx(s.model(s.Add(x, y)), "sketch")


def test_integers_that_float32_would_round_are_refused():
    s = Sketch()
    with pytest.raises(ModelError, match=r"ArgMax.*integers past 16,777,216"):
        folded(s, s.ArgMax([BIG - 1, BIG]))
