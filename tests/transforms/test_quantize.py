import tracemalloc

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.graph.weights import Weights
from popcnn.plan.fusion import make_plan
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize
from popcnn.transforms.quantize import Grid, RoundedFilters, Statistics
from tests.support import FLOAT_CASES, HAND_MADE, Case, darknet
from tests.support.number_cases import NumberSketch

every_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def quantize(model, inputs, **options):
    return popcnn.quantize(model, inputs, device="reference", **options)


def outputs(model, inputs, device="reference"):
    results = model.compile(device)(*inputs)
    return results if isinstance(results, tuple) else (results,)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def plan_of(model):
    return make_plan(optimize(network_of(model).pixel_graph))


def formats_in_memory(plan):
    return {
        plan.types[s.name].format for stage in plan.stages for s in stage.stores if s.output is None
    }


def small_model():
    b = NumberSketch()
    return b.finish(b.floats(b.max_pool(b.stem(8, (12, 12)), 2), 4)).with_labels(list("abcd"))


def residual_model(binary):
    b = NumberSketch()
    x = b.stem(16, (12, 12))
    for _ in range(3):
        if binary:
            sums = b.binary_conv(b.sign(x), b.random.normal(size=(16, 16, 3, 3)), padding=1)
            x = b.add(b.affine(sums, 0.01), x)
        else:
            x = b.relu(b.add(x, b.floats(b.relu(b.floats(x, 16)), 16)))
    return b.finish(x)


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_every_kind_of_float_layer_keeps_its_answers_roughly(name):
    case = FLOAT_CASES[name]()
    inputs = case.inputs(8)[0]
    result = quantize(case.model, [tuple(inputs)], max_noise=1)
    assert result.int8_layers
    convs = [n for n in network_of(result.model).graph.nodes if ops.is_conv(n.operation, FLOAT32)]
    assert [node.name for node in convs] == list(result.float_layers)
    for pair in zip(outputs(result.model, inputs), outputs(case.model, inputs), strict=True):
        assert relative_error(*pair) < 0.05


@pytest.mark.parametrize("binary", [False, True])
def test_shortcuts_wait_in_memory_as_uint8(binary):
    model = residual_model(binary)
    pixels = Case(model).pixels(8)
    result = quantize(model, pixels)
    assert ("conv1" in result.int8_layers) == binary  # there, the stem is all of the float work
    assert FLOAT32 in formats_in_memory(plan_of(model))
    assert formats_in_memory(plan_of(result.model)) <= {UINT8, BINARY}
    assert len(plan_of(result.model).stages) == len(plan_of(model).stages) + binary
    assert relative_error(*outputs(result.model, [pixels]), *outputs(model, [pixels])) < 0.06


@every_device
@pytest.mark.parametrize("binary", [False, True])
def test_devices_calibrate_alike_and_run_the_result_alike(binary, device):
    model = residual_model(binary)
    pixels = Case(model).pixels(4)
    there, here = popcnn.quantize(model, pixels, device=device).model, quantize(model, pixels).model
    (expected,) = outputs(there, [pixels])
    # Where the stem stays float, the order of its sums can move a byte by a step.
    assert relative_error(*outputs(there, [pixels], device), expected) <= (0 if binary else 0.005)
    assert relative_error(*outputs(here, [pixels]), expected) < 0.02


def test_a_detector_moves_uint8_and_gains_no_stage(shared):
    model = darknet.seeded(darknet.shared_cfg(shared, "yolov3-tiny"), input_shape=(3, 128, 128))
    result = quantize(model, shared / "data/darknet/photos")
    assert list(result.float_layers) == ["layer0"]
    plan = plan_of(result.model)
    assert len(plan.stages) == len(plan_of(model).stages)
    int8_macs = sum(s.macs for s in plan.stages if s.conv and s.conv.kernel.input == UINT8)
    assert int8_macs > 0.97 * sum(stage.macs for stage in plan.stages)


@pytest.mark.parametrize(
    "device", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_trained_detector_keeps_its_scores(shared, device):
    model, photos = darknet.trained(shared, "tiny-yolov2-trial3"), shared / "data/darknet/photos"
    result = quantize(model, [path for path in sorted(photos.iterdir()) if path.stem != "dog"])
    dog = np.load(shared / "data/darknet/detectors/tiny-yolov2-trial3.raw.npz")["dog_input"][None]
    (actual,), (expected,) = outputs(result.model, [dog], device), outputs(model, [dog])
    assert not result.float_layers
    assert relative_error(actual[..., 4], expected[..., 4]) < 0.1


def test_a_layer_that_rounding_would_ruin_stays_float():
    b = NumberSketch()
    sizes = np.float32([10_000, 1, 1, 1])
    x = b.affine(b.stem(4), sizes)
    model = b.finish(b.depthwise_conv(x, np.ones((4, 3, 3)) / sizes[:, None, None], name="narrow"))
    pixels = Case(model).pixels(4)
    (expected,) = outputs(model, [pixels])
    careful, forced = quantize(model, pixels), quantize(model, pixels, max_noise=1)
    assert "rounding would disturb" in careful.float_layers["narrow"]
    assert "narrow" in forced.int8_layers
    assert relative_error(*outputs(careful.model, [pixels]), expected) < 0.02
    assert relative_error(*outputs(forced.model, [pixels]), expected) > 0.2


@pytest.mark.parametrize("filters_each", [1, 2])
def test_channels_that_only_a_depthwise_layer_reads_have_steps_of_their_own(filters_each):
    b = NumberSketch()
    sizes = np.float32([16, 1, 1, 1])
    x = b.affine(b.input((4, 9, 11)), sizes)
    weights = np.ones((4 * filters_each, 1, 1, 1)) / sizes.repeat(filters_each)[:, None, None, None]
    apart = b.conv(x, weights, groups=4)
    alone, beside_dense = b.build(apart), b.build(apart, b.floats(x, 4))
    inputs = Case(alone).floats(8)
    fine, coarse = (
        relative_error(outputs(quantize(m, [inputs], max_noise=1).model, inputs)[0], expected)
        for m in (alone, beside_dense)
        for expected in outputs(alone, inputs)
    )
    assert 2 * fine < coarse < 0.1


def gated_model(extent):
    b = NumberSketch()
    x = b.swish(b.depthwise(b.swish(b.floats(b.stem(8, extent), 20, 1))))
    squeezed = b.swish(b.floats(b.global_pool(x), 5, 1, name="squeeze"))
    gate = b.sigmoid(b.floats(squeezed, 20, 1, name="excite"))
    return b.finish(b.floats(b.multiply(x, gate), 8, 1))


@every_device
@pytest.mark.parametrize("extent", [(9, 11), (3, 4)])
def test_a_gated_map_waits_in_memory_as_uint8(extent, device):
    model = gated_model(extent)
    pixels = Case(model).pixels(8)
    result = quantize(model, pixels, max_noise=1)
    plan = plan_of(result.model)
    stored = [plan.types[s.name] for stage in plan.stages for s in stage.stores if s.output is None]
    assert {tensor.format for tensor in stored if tensor.extent == extent} == {UINT8}
    assert "computes a gate" in result.float_layers["excite"]
    assert len(plan.stages) == len(plan_of(model).stages) + ("conv1" in result.int8_layers)
    (expected,) = outputs(result.model, [pixels])
    assert relative_error(*outputs(result.model, [pixels], device), expected) < 0.005
    assert relative_error(expected, *outputs(model, [pixels])) < 0.04


@pytest.mark.parametrize(("max_noise", "as_uint8"), [(0.02, False), (1, True)])
def test_a_gated_map_that_rounding_would_ruin_stays_float(max_noise, as_uint8):
    b = NumberSketch()
    x = b.affine(b.input((8, 6, 6)), 1, np.float32([1000, *[0] * 7]), name="map")
    gate = b.affine(b.global_pool(x), 0, np.float32([0, *[1] * 7]))
    model = b.build(b.floats(b.multiply(x, gate), 4, 1, name="project"))
    result = quantize(model, [Case(model).floats(8)], max_noise=max_noise)
    assert result.int8_layers == ("project",)
    assert ("map.bytes" in network_of(result.model).graph.types) == as_uint8


@pytest.mark.parametrize(("filters", "is_int8"), [(255, False), (256, True)])
def test_enough_work_for_each_input_value_repays_a_stage(filters, is_int8):
    b = NumberSketch()
    model = b.build(b.floats(b.floats(b.input((1, 3, 3)), filters, 1, name="first"), 32, 1))
    result = quantize(model, [Case(model).floats(2)], max_noise=1)
    assert ("first" in result.int8_layers) == is_int8


def test_sums_that_could_overflow_stay_float():
    b = popcnn.Builder()
    model = b.build(b.dense(b.input((40_000,)), np.ones((1, 40_000)), name="wide"))
    result = quantize(model, np.random.default_rng(0).random((4, 40_000)))
    assert result.float_layers == {"wide": "its integer sums could overflow"}


def test_dead_filters_and_constant_inputs_give_their_biases():
    b = popcnn.Builder()
    model = b.build(
        b.conv(b.conv(b.input((2, 3, 3)), np.zeros((2, 2, 1, 1))), np.ones((1, 2, 1, 1)), 7)
    )
    zeros = np.zeros((1, 2, 3, 3), np.float32)
    assert (outputs(quantize(model, zeros, max_noise=1).model, [zeros])[0] == 7).all()


def test_the_bias_takes_back_what_rounded_weights_shift():
    weights = np.float32([1, *[0.003] * 99]).reshape(1, 1, 1, 100)  # the small ones round to 0
    rounded = RoundedFilters(ops.Conv(Weights.of(weights), None, bias=np.zeros(1, "f")))
    _, scaling = rounded.operations(Grid(1, 0), Statistics().including(np.full((3, 100), 2.0)))
    np.testing.assert_allclose(scaling.bias, 99 * 0.003 * 2, rtol=1e-5)


def test_the_estimate_of_noise_is_near_the_noise():
    b = NumberSketch()
    model = b.build(b.floats(b.input((16, 20, 20)), 24, padding=0))
    x = np.random.default_rng(0).normal(size=(8, 16, 20, 20)).astype("f")
    (exact,), (rough,) = outputs(model, [x]), outputs(quantize(model, x).model, [x])
    source, result = Statistics().including(x), Statistics().including(exact)
    rounded = RoundedFilters(network_of(model).graph.nodes[0].operation)
    measured = np.sqrt(np.mean((rough - exact).var((0, 2, 3)) / result.variance))
    assert rounded.noise(Grid.covering([source]), source, result) == pytest.approx(measured, 0.1)


def test_statistics_do_not_depend_on_the_batches():
    x = np.random.default_rng(0).normal(5, 2, (9, 3, 4, 4)).astype("f")
    running = Statistics().including(x[:1]).including(x[1:7]).including(x[7:])
    np.testing.assert_equal(running.low, x.min((0, 2, 3), initial=0))
    np.testing.assert_equal(running.high, x.max((0, 2, 3)))
    np.testing.assert_allclose(running.mean, x.mean((0, 2, 3)), 1e-6)
    np.testing.assert_allclose(running.variance, x.var((0, 2, 3)), 1e-5)


def test_memory_does_not_grow_with_the_inputs():
    model = small_model()

    def peak(batches):
        tracemalloc.start()
        result = quantize(model, (Case(model).pixels(64) for _ in range(batches)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert result.inputs == 64 * batches
        return most

    assert peak(2) * 1.2 > peak(40)


def test_the_result_keeps_its_preprocessing_and_labels_through_a_file(tmp_path):
    model = small_model()
    pixels = Case(model).pixels(3)
    int8 = quantize(model, pixels).model
    int8.save(tmp_path / "int8.popcnn")
    loaded = popcnn.load(tmp_path / "int8.popcnn")
    assert (loaded.preprocessing, loaded.labels) == (model.preprocessing, model.labels)
    np.testing.assert_array_equal(outputs(loaded, [pixels]), outputs(int8, [pixels]))


def test_unreadable_images_are_reported_and_the_rest_count(tmp_path):
    model = small_model()
    for number, pixels in enumerate(Case(model).pixels(2)):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    (tmp_path / "broken.jpg").write_text("no image")
    result = quantize(model, [tmp_path, tmp_path / "missing.png"])
    assert result.inputs == 2
    assert "broken.jpg" in result.unreadable[0]
    assert "missing.png" in result.unreadable[1]
    with pytest.raises(popcnn.InputError, match=r"no input to calibrate on.*broken\.jpg"):
        quantize(model, tmp_path / "broken.jpg")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "no input to calibrate on"),
        (None, {}, "input"),
        (np.zeros((1, 3, 5, 5), "f"), {}, "shape"),
        (np.full((1, 3, 12, 12), np.nan, "f"), {}, "'input1' holds NaN"),
        (np.zeros((1, 3, 12, 12), "f"), {"max_noise": 4}, "from 0 to 1, not 4"),
    ],
)
def test_bad_inputs_are_explained(inputs, options, message):
    with pytest.raises(popcnn.InputError, match=message):
        quantize(small_model(), inputs, **options)


def test_a_model_with_nothing_to_quantise_is_an_error():
    with pytest.raises(popcnn.ModelError, match="no float32 layers or shortcuts"):
        quantize(HAND_MADE["binarised_pixels"]().model, [])
