"""Float32 and int8 stages, and what lies between them: on every path, in guarded memory."""

import os

import ml_dtypes
import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu import memory
from popcnn.backends.cpu.kernels.blocking import pack_panels
from popcnn.backends.cpu.runtime import host
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.runtime.model import network_of
from tests.support import (
    EXACT_CASES,
    FLOAT_CASES,
    Case,
    assert_close,
    assert_close_to_reference,
    assert_matches_reference,
)
from tests.support.number_cases import NumberSketch
from tests.support.random_number_graphs import check_number_graph, random_number_graph

CASES = FLOAT_CASES | EXACT_CASES
PATHS = list(INSTRUCTION_SETS)
SEEDS = int(os.environ.get("POPCNN_TEST_SEEDS", 4))
BATCHES = (5, 19)

pytestmark = pytest.mark.usefixtures("always_shared")


@pytest.mark.parametrize("name", CASES)
def test_hand_made_graphs(name, guards, monkeypatch):
    number, case = list(CASES).index(name), CASES[name]()
    monkeypatch.setenv("POPCNN_ISA", PATHS[number % len(PATHS)])
    guards.at_start = number % 5 == 4
    check = assert_matches_reference if name in EXACT_CASES else assert_close_to_reference
    inputs = case.inputs(BATCHES[number % 2])[-(number // 2 % 2)]
    check(case.model.compile("cpu", 1 + number % 3), case.model, inputs)


@pytest.mark.parametrize("number", range(SEEDS))
def test_random_graphs(number, isa, guards):
    case = random_number_graph(1000 * PATHS.index(isa) + number)
    guards.at_start = number % 4 == 3
    inputs = case.inputs(BATCHES[number // 2 % 2])[number // 2 % 2]
    check_number_graph(case.model.compile("cpu", 1 + number % 3), case, inputs)


@pytest.mark.parametrize("int8", [False, True])
def test_maps_of_many_tiles_give_the_same_on_any_threads(int8, guards):
    b = NumberSketch()
    x = b.input((3, 61, 75))
    x, layer = (b.quantize(x), b.requantized) if int8 else (x, b.floats)
    x = layer(b.max_pool(layer(x, 40), 2, ceil_mode=True), 256, 1)
    x = layer(layer(x, 256, groups=256), 56, stride=2)
    model = b.finish(b.sums(x, 9, 1) if int8 else b.floats(x, 9, 1))
    pixels = Case(model).pixels(1)
    one, three = (model.compile("cpu", threads)(pixels) for threads in (1, 3))
    np.testing.assert_array_equal(one, three)
    assert_close(one, model.compile("reference")(pixels), tolerance=0 if int8 else 5e-6)


@pytest.mark.parametrize(("extent", "stride", "filters"), [((37, 29), 1, 7), ((9, 700), 2, 200)])
def test_a_chained_depthwise_stage(extent, stride, filters, guards, monkeypatch):
    monkeypatch.setattr(memory, "UNCACHED_BYTES", 0)
    b = NumberSketch()
    x = b.floats(b.relu(b.depthwise(b.stem(43, extent), stride=stride)), filters, 1)
    x = b.floats(b.depthwise(b.add(b.floats(b.depthwise(x), filters, 1), x), 5), 9, 1)
    model = b.finish(b.max_pool(x, 2))
    engine, pixels = model.compile("cpu", 3), Case(model).pixels(4)
    assert_close(engine(pixels), model.compile("reference")(pixels), tolerance=5e-6)
    kernels = [profile.kernel for profile in engine.profile(pixels[:1])]
    assert [kernel.endswith("chained") for kernel in kernels] == [False, *[True, False] * 3]


def test_dense_layers_read_tensors_of_any_rank(guards):
    b = NumberSketch()
    x = b.reshape(b.input((3, 4, 10)), (5, 2, 3, 4))
    model = b.finish(b.sums(b.quantize(x), 7, None), b.dense(x, b.random.integers(-9, 9, (4, 120))))
    assert_matches_reference(model.compile("cpu", 2), model, Case(model).floats(19))


@pytest.mark.parametrize("extent", [(1, 37), (37, 1), (1, 1)])
@pytest.mark.parametrize(
    "options", [{"stride": 2**28}, {"stride": 9, "padding": 30}, {"dilation": 40, "padding": 40}]
)
def test_thin_maps_and_windows_far_off_them(extent, options, guards):
    b = NumberSketch()
    x = b.input((3, *extent))
    sources = (x, b.relu(x))
    floats = [layer(y, 3, **options) for y in sources for layer in (b.floats, b.depthwise)]
    model = b.build(*floats, *(b.sums(b.quantize(x), 3, groups=n, **options) for n in (1, 3)))
    (inputs,) = Case(model).floats(2)
    results = (model.compile(device, 1)(inputs) for device in ("cpu", "reference"))
    for result, expected in zip(*results, strict=True):
        assert_close(result, expected)


def test_int8_sums_do_not_saturate(isa):
    case = EXACT_CASES["int8_sums_that_would_saturate_in_pairs"]()
    sums = case.model.compile("cpu", 1)(*case.floats(1))
    assert sums[0, :, 1, 1].tolist() == [64 * 255 * 127, 64 * 255 * -128]


def test_depthwise_sums_past_float32_stay_exact():
    b = NumberSketch()
    model = b.build(b.sums(b.quantize(b.input((2, 40, 40)), 255), 2, 39, zero=0, groups=2))
    assert network_of(model).graph.types[network_of(model).graph.outputs[0]].bound > 2**24
    assert_matches_reference(model.compile("cpu", 1), model, Case(model).floats(1))


def test_nan_and_infinity_reach_only_the_windows_over_them(guards):
    """And none is left in a shared buffer or a halo for the next image."""
    b = NumberSketch()
    x = b.floats(b.depthwise(b.floats(b.input((6, 9, 9)), 12, 1, groups=3)), 15, groups=3)
    model = b.build(b.floats(b.floats(x, 30, 1, groups=3, stride=2), 9, groups=3))
    (floats,) = Case(model).floats(3)
    floats[0, :2], floats[1, 5, 0, 0] = np.nan, np.inf
    result, expected = (model.compile(device, 1)(floats) for device in ("cpu", "reference"))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(result), is_finite)
    assert_close(result[is_finite], expected[is_finite])


@pytest.mark.parametrize("scale", [0.5, -0.5, 0])
def test_pooling_sums_before_the_epilogue_changes_no_bit(scale, isa):
    b = NumberSketch()
    x, weights = b.input((1, 7, 9)), b.random.integers(-3, 4, (11, 1, 2, 2)) + 0.5
    floats = [b.leaky_relu(b.affine(b.conv(x, weights), scale, 0.3)) for _ in range(2)]
    model = b.build(b.max_pool(floats[0], 2), b.max_pool(b.quantize(floats[1]), 2))
    (inputs,) = Case(model).floats(2)
    inputs[0, 0, 2, 2], inputs[1, 0, 4, 0], inputs[1, 0, :4, 4:] = np.nan, np.inf, np.nan
    assert_matches_reference(model.compile("cpu", 1), model, inputs)


@pytest.mark.parametrize("filters", [1, 32, 70])
def test_panels_hold_each_steps_filters_side_by_side(filters):
    entries = np.arange(1, 1 + filters * 9).reshape(filters, 9)
    panels, (number, step) = pack_panels(entries, 32), np.indices(entries.shape)
    np.testing.assert_array_equal(panels[0, number // 32, step, number % 32], entries)
    assert np.count_nonzero(panels) == entries.size


def rounded_to_bf16(floats):
    return floats.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("channels", "size", "options"),
    [(3, 7, {"stride": 2}), (37, 1, {}), (10, 3, {"groups": 2}), (5, 2, {"dilation": 2})],
)
def test_bf16_rounds_the_operands_and_nothing_else(
    channels, size, options, native, guards, monkeypatch
):
    monkeypatch.setenv("POPCNN_ISA", "avx512")
    if not (native and host.host_target().has_bf16):
        bare = Target(INSTRUCTION_SETS["avx512"], host.host_target().triple, "generic", frozenset())
        monkeypatch.setattr(host, "host_target", lambda: bare)
    random = np.random.default_rng(0)
    weights = random.normal(size=(22, channels // options.get("groups", 1), size, size))
    x = random.normal(size=(3, channels, 13, 11)).astype(np.float32)
    x[0, 0, 6, 6] = np.nan

    def model(weights):
        b = popcnn.Builder()
        return b.build(b.conv(b.input(x.shape[1:]), weights, np.arange(22), padding=1, **options))

    engine = model(weights).compile("cpu", 2, precision="BF16")
    assert engine.summary().stages[0].kernel == "avx512 bf16"
    reference = model(rounded_to_bf16(weights.astype(np.float32))).compile("reference")
    assert_close(engine(x), reference(rounded_to_bf16(x)))


def test_a_cpu_without_bf16_says_that_floats_stay_float32(monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "generic")
    b = NumberSketch()
    with pytest.warns(UserWarning, match="bf16 is for CPUs with AVX-512 BF16"):
        engine = b.build(b.stem()).compile("cpu", precision="bf16")
    assert engine.summary().stages[0].kernel == "generic float32"
