"""Every path and schedule against the reference, on a real GPU."""

import numpy as np
import pytest

import popcnn
from popcnn.backends.cuda.codegen.target import Path
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.runtime.gpu import open_gpu
from popcnn.errors import DeviceError
from popcnn.graph import operations as ops
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import launch_plan_of, sliced_shortcuts
from tests.support.compare import assert_close_to_reference, assert_matches_reference
from tests.support.hand_made import HAND_MADE
from tests.support.number_cases import EXACT_CASES, FLOAT_CASES, NumberSketch
from tests.support.random_graphs import random_graph
from tests.support.random_networks import random_sbnn
from tests.support.random_number_graphs import check_number_graph, random_number_graph
from tests.support.recorded import NAMES, six_network, xilinx_cnv

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[path.value for path in Path])
def path(request, monkeypatch):
    from popcnn.runtime.devices import open_backend

    monkeypatch.setenv("POPCNN_CUDA_PATH", request.param)
    try:
        open_backend("cuda")
    except DeviceError as error:
        pytest.skip(str(error))


def engines_for_each_schedule(model, monkeypatch):
    for schedule in Schedule:
        monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", schedule.value)
        yield model.compile("cuda")


def check(case, monkeypatch, pixels):
    """One form of input: each form and each trace is a compile."""
    inputs = case.inputs(batch=5)[-1 if pixels else 0]
    for engine in engines_for_each_schedule(case.model, monkeypatch):
        assert_matches_reference(engine, case.model, inputs)


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_on_every_path(seed, path, monkeypatch):
    check(random_sbnn(seed), monkeypatch, pixels=seed % 2)


@pytest.mark.parametrize("seed", range(4, 16))
def test_more_random_networks(seed, monkeypatch):
    check(random_sbnn(seed), monkeypatch, pixels=seed % 2)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed, monkeypatch):
    check(random_graph(seed), monkeypatch, pixels=seed % 2)


@pytest.mark.parametrize("name", HAND_MADE)
def test_hand_made_graphs(name, monkeypatch):
    check(HAND_MADE[name](), monkeypatch, pixels=True)


@pytest.mark.parametrize("name", EXACT_CASES)
def test_int8_and_data_movement(name, monkeypatch):
    check(EXACT_CASES[name](), monkeypatch, pixels=True)


@pytest.mark.parametrize("zero", [0, 1, 128, 255])
def test_quantizers_round_ties_to_even_and_saturate(zero):
    extremes = [np.nan, np.inf, -np.inf, 1e30, -1e30, 2**23, -(2**23), -1.5 * 2**23]
    x = np.float32([*np.arange(-260, 260, 0.25), *extremes]).reshape(1, 8, 9, -1)
    b = NumberSketch()
    levels = b.raw(ops.Quantize(1.0, zero), b.input(x.shape[1:]))
    model = b.build(levels, b.sums(levels, 3, 1))
    np.testing.assert_equal(model.compile("cuda")(x), model.compile("reference")(x))


def check_floats(case, monkeypatch, pixels):
    inputs = case.inputs(batch=5)[-1 if pixels else 0]
    for engine in engines_for_each_schedule(case.model, monkeypatch):
        assert_close_to_reference(engine, case.model, inputs, tolerance=3e-5)


@pytest.mark.parametrize(("number", "name"), [*enumerate(FLOAT_CASES)])
def test_floats(number, name, monkeypatch):
    check_floats(FLOAT_CASES[name](), monkeypatch, pixels=number % 2)


@pytest.mark.parametrize("seed", range(12))
def test_random_float_and_int8_graphs(seed, monkeypatch):
    case = random_number_graph(seed)
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", list(Schedule)[seed % 3].value)
    check_number_graph(case.model.compile("cuda"), case, case.inputs(batch=7)[-(seed // 6)])


@pytest.mark.parametrize("name", ["convolutions_with_pools", "depthwise_blocks", "routes"])
def test_floats_in_half_precision(name):
    case = FLOAT_CASES[name]()
    engine = case.model.compile("cuda", precision="fp16")
    assert "fp16" in engine.summary().device
    assert_close_to_reference(engine, case.model, case.inputs(batch=5)[-1], tolerance=5e-3)


def test_floats_and_int8_on_every_path(path):
    floats, exact = FLOAT_CASES["long_windows"](), EXACT_CASES["int8_convolutions"]()
    assert_close_to_reference(floats.model.compile("cuda"), floats.model, floats.floats(40))
    assert_matches_reference(exact.model.compile("cuda"), exact.model, exact.pixels(40))


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_long_sums_keep_float32_accuracy_at_any_magnitude(scale):
    random, b = np.random.default_rng(0), popcnn.Builder()
    weights = random.uniform(0, 1, (70, 1024, 3, 3)) * np.logspace(-8, 3, 70)[:, None, None, None]
    model = b.build(b.conv(b.relu(b.input((1024, 6, 6))), weights))
    x = np.float32(random.uniform(0, scale, (9, 1024, 6, 6)))
    np.testing.assert_allclose(model.compile("cuda")(x), model.compile("reference")(x), rtol=2e-6)


def test_segments_give_the_same_answers_wherever_the_arrays_lie(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("POPCNN_CUDA_PATH", "int8")  # on wgmma, chains take their place
    case = sliced_shortcuts((56, 56))
    engine, pixels = case.model.compile("cuda"), case.pixels(150)
    launch_plan = launch_plan_of(network_of(case.model).pixel_graph, open_gpu(0).target())
    assert any(launch.images for launch in launch_plan.launches(150))
    expected = case.model.compile("cpu")(pixels)
    copies = [torch.from_numpy(pixels).cuda() for _ in range(2)]
    for outputs in [engine(x) for x in copies]:
        np.testing.assert_equal([y.cpu().numpy() for y in outputs], list(expected))


@pytest.mark.parametrize("name", NAMES)
def test_six_networks_give_sbnns_logits(name, tmp_path_factory, monkeypatch):
    recorded = six_network(name, tmp_path_factory)
    for engine in engines_for_each_schedule(recorded.model, monkeypatch):
        np.testing.assert_array_equal(engine(recorded.pixels), recorded.logits)
        np.testing.assert_array_equal(engine(recorded.floats), recorded.logits)


def test_xilinx_cnv_gives_its_recorded_scores(path, shared, tmp_path):
    recorded = xilinx_cnv(shared, tmp_path)
    engine = recorded.model.compile("cuda")
    for x in (recorded.pixels, recorded.floats):
        scores = engine(x)
        np.testing.assert_array_equal(scores, recorded.logits)
        assert np.count_nonzero(scores.argmax(axis=1) == recorded.classes) == 805


@pytest.mark.parametrize("seed", range(3))
def test_pixels_whose_sums_round_give_the_same_answers_as_the_cpu(seed):
    case = random_sbnn(seed)
    model = case.model.with_preprocessing(mean=125.3, scale=1 / 61.7)
    on_gpu, on_cpu = (model.compile(device).trace(case.pixels(9)) for device in ("cuda", "cpu"))
    np.testing.assert_equal(on_gpu, on_cpu)
