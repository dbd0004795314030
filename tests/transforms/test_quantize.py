import tracemalloc

import numpy as np
import pytest
from PIL import Image

import popcnn
from benchmarks import darknet
from popcnn.graph import operations as ops
from popcnn.graph.network import Network
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.plan.fusion import make_plan
from popcnn.quantization import MAX_ERROR
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize
from popcnn.transforms.quantize import Statistics, rewrite, select, with_switches
from tests.support import FLOAT_CASES, HAND_MADE, Case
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
    result = quantize(model, pixels, max_noise=1)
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
    there, here = (
        popcnn.quantize(model, pixels, device=x, max_noise=1).model for x in (device, "reference")
    )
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


def ruinous_model(weight):
    """The layer "ruined" reads small changes on a large offset. `weight` is how much it counts."""
    b = NumberSketch()
    x = b.relu(b.floats(b.input((4, 9, 11)), 8, name="first"))
    offset = b.affine(x, 1, 300)
    ruined = b.conv(offset, np.eye(8)[:, :, None, None], -300, name="ruined")
    joined = b.concatenate(b.affine(ruined, weight), b.floats(x, 8, name="beside"))
    return b.build(b.floats(joined, 6, name="last"))


@pytest.mark.parametrize(
    ("weight", "max_noise", "reason"),
    [
        (1, None, "it alone would move the outputs by"),
        (0.01, None, None),
        (0.01, 0.04, "rounding would disturb its results by"),
        (1, 1, None),
    ],
)
def test_a_layer_stays_float_by_its_effect_on_the_outputs_or_by_max_noise(
    weight, max_noise, reason
):
    model = ruinous_model(weight)
    inputs = Case(model).floats(8)
    result = quantize(model, [inputs], max_noise=max_noise)
    assert list(result.float_layers) == (["ruined"] if reason else [])
    assert not reason or reason in result.float_layers["ruined"]
    (actual,), (expected,) = outputs(result.model, inputs), outputs(model, inputs)
    error = np.sqrt(np.square(actual - expected).mean() / expected.var((0, 2, 3)).mean())
    assert (result.compared, result.agreement) == (8, None)
    assert result.error == pytest.approx(error, rel=1e-4)
    assert (error > MAX_ERROR) == (max_noise == 1)


@every_device
def test_switches_choose_each_layers_form(device):
    model = gated_model((9, 11))
    graph, (x,) = network_of(model).graph, Case(model).floats(4)
    tensors = model.compile("reference").trace(x) | dict.fromkeys(graph.inputs, x)
    statistics = Statistics.empty(graph).including(tensors)
    selection = select(graph, statistics, {})
    switched = popcnn.Model(Network(with_switches(graph, selection, statistics))).compile(device)
    int8 = popcnn.Model(Network(rewrite(graph, selection, statistics)))
    ones = np.ones((4, len(selection.layers)), np.float32)
    (exact,), (rounded,) = outputs(model, [x]), outputs(int8, [x])
    assert relative_error(switched(x, 0 * ones), exact) < 1e-5
    assert 5 * relative_error(switched(x, ones), rounded) < relative_error(rounded, exact)


def test_a_classifiers_agreement_is_measured_before_its_softmax_on_evenly_spaced_inputs():
    b = NumberSketch()
    logits = b.dense(b.input((16,)), 1 + 0.01 * b.random.normal(size=(5, 16)), name="logits")
    model, x = b.build(b.softmax(logits)), np.random.default_rng(0).normal(size=(200, 16))
    result = quantize(model, [x[:3], x[3:]], max_noise=1)
    actual, expected = (
        m.compile("reference").trace(x[::4].astype("f"))["logits"] for m in (result.model, model)
    )
    assert (result.inputs, result.compared) == (200, 50)
    assert 0.5 < result.agreement == np.mean(actual.argmax(1) == expected.argmax(1)) < 1
    assert result.error == pytest.approx(
        np.square(actual - expected).mean() ** 0.5 / expected.std()
    )


SIZES = np.float32([60, 1, 1, 1, 8, 1])
MOVES = {
    "none": lambda b, x: (x, SIZES),
    "pool and upsampling": lambda b, x: (b.upsample(b.max_pool(x, 2), 2), SIZES),
    "slices": lambda b, x: (
        b.concatenate(b.raw(ops.Slice(4, 6), x), b.raw(ops.Slice(0, 4), x)),
        np.roll(SIZES, 2),
    ),
    "shuffle": lambda b, x: (
        b.raw(ops.Rearrange.transposing((2, 3, 120), (1, 0, 2), (6, 10, 12)), x),
        SIZES.reshape(2, 3).T.ravel(),
    ),
}


@pytest.mark.parametrize(("groups", "filters"), [(1, 6), (2, 4), (6, 12)])
@pytest.mark.parametrize("move", MOVES)
def test_channels_of_different_sizes_get_steps_of_their_own(move, groups, filters):
    b = NumberSketch()
    x, sizes = MOVES[move](b, b.affine(b.input((6, 10, 12)), SIZES))
    weights = b.random.normal(size=(groups, filters // groups, 6 // groups, 3, 3))
    weights = (weights / sizes.reshape(groups, 1, -1, 1, 1)).reshape(filters, -1, 3, 3)
    model = b.build(b.conv(x, weights, groups=groups, padding=1))
    int8 = quantize(model, [Case(model).floats(16)], max_noise=1).model
    others = Case(model, seed=1).floats(4)
    assert relative_error(*outputs(int8, others), *outputs(model, others)) < 0.03


def test_channels_that_a_transposition_mixes_share_a_step():
    b = NumberSketch()
    x = b.raw(ops.Rearrange.transposing((6, 6, 5), (1, 0, 2), (6, 6, 5)), b.input((6, 6, 5)))
    model = b.build(b.floats(x, 4))
    inputs = [Case(model).floats(8)[0] * SIZES[:, None, None]]
    int8 = quantize(model, inputs, max_noise=1).model
    assert relative_error(*outputs(int8, inputs), *outputs(model, inputs)) < 0.03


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


def test_the_bias_takes_back_the_small_features_that_round_to_zero():
    b = popcnn.Builder()
    model = b.build(b.dense(b.input((200,)), np.ones((1, 200))))
    x = np.full((8, 200), 0.3, np.float32)
    x[range(8), range(8)] = 255
    int8 = quantize(model, x, max_noise=1).model
    np.testing.assert_allclose(*outputs(int8, [x]), 255 + 199 * 0.3, rtol=0.01)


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
