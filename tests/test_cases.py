"""What goes wrong for the users of other engines. Models arrive as ONNX, beside ONNX Runtime.

The cases of Darknet files and of detectors are in `formats/darknet` and `vision`.
"""

import numpy as np
import pytest

import popcnn
from popcnn.errors import ModelError
from tests.formats.onnx.graphs import Sketch, as_list, imported, runtime_outputs
from tests.support import assert_close

BINARY = "bits x bits"
SAME = {"pads": [1, 1, 1, 1]}
HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
on_kernels = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def sign(s, x):
    return s.Where(s.GreaterOrEqual(x, 0.0), 1.0, -1.0)


def signs(s, *shape):
    return np.where(s.normal(*shape) > 0, np.float32(1), np.float32(-1))


def norm(s, x, channels):
    return s.BatchNormalization(x, *s.normal(3, channels), s.normal(channels) ** 2 + 9)


def check(proto, device, tolerance=0.0, batch=3):
    """The stages. Inputs are whole numbers, so that many are exactly 0."""
    shape = [axis.dim_value for axis in proto.graph.input[0].type.tensor_type.shape.dim][1:]
    x = np.random.default_rng(0).integers(-3, 4, (batch, *shape)).astype(np.float32)
    each = [runtime_outputs(proto, image[None]) for image in x]
    model = imported(proto)
    for engine in (model.compile("reference"), model.compile(device)):
        for result, parts in zip(as_list(engine(x)), zip(*each, strict=True), strict=True):
            assert_close(result, np.concatenate(parts), tolerance=tolerance)
    return engine.summary().stages


def precisions(stages):
    return [stage.precision for stage in stages if stage.macs]


def lenet(batch=1):
    s = Sketch()
    x = s.Conv(s.input(batch, 1, 28, 28), np.rint(s.normal(20, 1, 5, 5) * 4))
    x = s.Conv(sign(s, norm(s, s.MaxPool(x, **HALVING), 20)), signs(s, 50, 20, 5, 5))
    x = s.Reshape(s.MaxPool(sign(s, norm(s, x, 50)), **HALVING), [-1 if batch == "N" else 1, 800])
    x = sign(s, norm(s, s.MatMul(x, signs(s, 800, 100)), 100))
    return s.model(s.Gemm(x, signs(s, 10, 100), transB=1))


@on_kernels
def test_any_number_of_channels_is_exact_with_no_norm_and_bits_stay_packed_between(device):
    s = Sketch()
    x = s.input(1, 48, 5, 6)
    for inputs, filters in ((48, 3), (3, 33), (33, 130), (130, 7)):
        x = s.Conv(sign(s, x), signs(s, filters, inputs, 3, 3), **SAME)
    stages = check(s.model(x), device)
    assert precisions(stages) == [BINARY] * 4
    assert [stage.steps for stage in stages[1:-1]] == [("conv3x3", "threshold")] * 3


@on_kernels
@pytest.mark.parametrize(("declared", "batch"), [(1, 5), ("N", 1), ("N", 9)])
def test_a_small_lenet_runs_binary_at_any_batch_size(declared, batch, device):
    stages = check(lenet(declared), device, batch=batch)
    assert precisions(stages) == ["float32 x float32", *[BINARY] * 3]


def test_a_cpu_without_avx2_gives_the_same_answers(monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "generic")
    assert precisions(check(lenet(), "cpu"))[1:] == [BINARY] * 3


def _scaled(s, *shape):
    alphas = s.normal(shape[0], *[1] * (len(shape) - 1))
    alphas[0] = 0
    return signs(s, *shape) * alphas


ONE_BIT_LAYERS = {
    "dense": lambda s: s.Gemm(sign(s, s.input(1, 2304)), signs(s, 64, 2304), transB=1),
    "alpha": lambda s: s.Conv(sign(s, s.input(1, 256, 4, 4)), _scaled(s, 64, 256, 3, 3)),
    "1-D": lambda s: s.Conv(sign(s, s.input(1, 256, 12)), _scaled(s, 64, 256, 9), pads=[4, 4]),
    "dilated": lambda s: s.Conv(
        sign(s, s.input(1, 256, 5, 5)), _scaled(s, 64, 256, 3, 3), dilations=[2, 2], **SAME
    ),
    "float input": lambda s: s.Conv(s.input(1, 256, 4, 4), _scaled(s, 64, 256, 3, 3)),
}


@on_kernels
@pytest.mark.parametrize("name", ONE_BIT_LAYERS)
def test_a_weight_takes_one_bit_in_the_file_and_in_the_summary(name, device, tmp_path):
    s = Sketch()
    proto = s.model(ONE_BIT_LAYERS[name](s))
    stages = check(proto, device, 3e-6)
    assert precisions(stages) == ["float32 x bits" if name == "float input" else BINARY]
    imported(proto).save(path := tmp_path / "layer.popcnn")
    content = path.read_bytes()
    arrays = len(content) - 8 - int.from_bytes(content[:8], "little")  # less safetensors' header
    assert arrays == popcnn.load(path).compile(device).summary().parameter_bytes
    thresholds = 4 * imported(proto).input_shapes[0][0]
    assert 0 <= arrays - 64 * 2304 // 8 <= 2 * thresholds + 8 * 64


@on_kernels
def test_the_summary_says_why_a_layer_is_not_binary(device):
    s = Sketch()
    x = s.input(1, 4, 5, 5)
    sources = (x, s.Sign(x), s.Clip(s.Round(x), -20.0, 10.0))
    proto = s.model(*(s.Conv(source, signs(s, 8, 4, 3, 3)) for source in sources))
    with pytest.warns(UserWarning, match="zero_sign"):
        notes = [stage.note for stage in check(proto, device) if stage.macs]
    reasons = ("no sign comes before it", "the Sign before it can give 0", "its input has more")
    for note, reason in zip(notes, reasons, strict=True):
        assert note.startswith(f"not binary: {reason}")


def _skip_connection(**size):
    s = Sketch()
    x = s.Conv(sign(s, s.input(1, 4, 7, 5)), signs(s, 4, 4, 3, 3), **SAME)
    wide = s.Resize(s.MaxPool(x, **HALVING), "", *size.values(), mode="nearest")
    return s.model(s.Conv(sign(s, s.Concat(wide, x, axis=1)), signs(s, 2, 8, 3, 3)))


@on_kernels
def test_upsampling_to_an_odd_size_is_the_sources(device):
    proto = _skip_connection(scales="", sizes=[1, 4, 7, 5])
    assert precisions(check(proto, device)) == [BINARY] * 2


def test_upsampling_that_misses_an_odd_size_gives_both_shapes():
    with pytest.raises(ModelError, match=r"concat.*4, 6, 4\).*4, 7, 5\)"):
        imported(_skip_connection(scales=np.float32([1, 1, 2, 2])))


@on_kernels
def test_zero_before_a_sign_follows_the_sources_rule(device):
    s = Sketch()
    x = s.MatMul(sign(s, s.input(1, 4)), signs(s, 4, 32))
    spellings = (
        sign(s, x),
        s.Sub(s.Mul(s.Cast(s.Greater(x, 0.0), to=1), 2.0), 1.0),
        s.Sign(s.Add(s.Sign(x), 0.1)),
        s.Add(x, s.Sub(s.Sign(s.Sub(s.Sign(s.Clip(x, -1.0, 1.0)), 0.1)), x)),
    )
    proto = s.model(*(s.MatMul(bits, signs(s, 32, 3)) for bits in spellings))
    assert precisions(check(proto, device)) == [BINARY] * 5


@on_kernels
def test_a_flattened_map_meets_its_weights_in_the_sources_order(device):
    s = Sketch()
    x = s.Conv(sign(s, s.input(1, 4, 5, 5)), signs(s, 6, 4, 3, 3))
    flats = (
        s.Flatten(sign(s, x)),
        sign(s, s.Flatten(s.Transpose(x, perm=[0, 2, 3, 1]))),
        sign(s, norm(s, s.Flatten(x), 54)),
    )
    proto = s.model(*(s.MatMul(flat, signs(s, 54, 5)) for flat in flats))
    assert precisions(check(proto, device)) == [BINARY] * 4


@on_kernels
def test_a_scale_of_either_sign_before_a_max_pool(device):
    s = Sketch()
    x = s.Conv(sign(s, s.input(1, 4, 8, 8)), signs(s, 4, 4, 3, 3), **SAME)
    pooled = s.MaxPool(s.Mul(x, np.float32([0.3, -0.3, 0, -7]).reshape(4, 1, 1)), **HALVING)
    proto = s.model(pooled, s.Conv(sign(s, norm(s, pooled, 4)), signs(s, 3, 4, 3, 3)))
    assert precisions(check(proto, device)) == [BINARY] * 2


@on_kernels
def test_branches_with_different_scales_are_added(device):
    s = Sketch()
    x = sign(s, s.input(1, 4, 5, 5))
    left, right = (s.Mul(s.Conv(x, signs(s, 4, 4, 3, 3), **SAME), scale) for scale in (0.1, 0.3))
    total = s.Add(left, right)  # it is often 0 but for rounding, which then decides the sign
    proto = s.model(total, s.Conv(sign(s, total), signs(s, 3, 4, 3, 3)))
    assert precisions(check(proto, device)) == [BINARY] * 3


@on_kernels
def test_int8_sums_do_not_saturate(device):
    s = Sketch()
    sums = s.MatMulInteger(s.input(1, 64, dtype=np.uint8), np.int8([[127, 126]] * 63 + [[127, 1]]))
    engine = imported(s.model(sums)).compile(device)
    assert engine(np.full((1, 64), 255, np.uint8)).tolist() == [[2_072_640, 255 * (63 * 126 + 1)]]
    assert precisions(engine.summary().stages) == ["int8 x int8"]
