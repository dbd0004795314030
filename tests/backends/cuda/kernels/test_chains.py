"""Chains, and the kernels that share their tiles, against the reference: emulated and on a GPU."""

import numpy as np
import pytest

from popcnn.backends.cuda.codegen.chains import Run
from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.reference import evaluate
from popcnn.runtime.model import network_of
from tests.backends.cuda.emulation import Emulation
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support.cases import Case
from tests.support.compare import assert_close
from tests.support.hand_made import Sketch


def integer_blocks(b):
    """From a stem that reads its input in place, to a pool of the last shortcut."""
    sums = b.conv(b.input((3, 44, 56)), 40, size=7, stride=(2, 4))
    x, bits = b.truncate(sums), b.bits(sums)
    for _ in range(2):
        x = b.add(b.conv(b.bits(b.conv(bits, 40)), 40), x)
        bits = b.bits(x)
    return b.finish(b.dense(bits, 10), b.max_pool(x, 2))


def float_blocks_on_odd_rows(b):
    """A staged stem, and a result of a middle stage that the caller wants."""
    maps = [b.mixed_affine(b.conv(b.input((3, 21, 13)), 33))]
    for _ in range(3):
        maps.append(b.add(b.mixed_affine(b.conv(b.bits(maps[-1]), 33, pad_value=1)), maps[-1]))
    return b.finish(maps[1], maps[-1])


def uneven_windows(b):
    """It starts at a stride, adds part of an outer shortcut, and ends in a mean."""
    sums = b.conv(b.input((3, 64, 20)), 24, size=1)
    x = b.conv(b.bits(sums), 64, stride=2)
    x = b.add(x, b.max_pool(b.truncate(sums), 2), channels=16)
    x = b.add(b.conv(b.bits(x), 64, dilation=(2, 1), padding=(3, 0, 1, 2)), x)
    x = b.add(b.conv(b.bits(x), 64, size=1), x)
    return b.finish(b.mean_pool(b.affine(x, 0.5), 2))


CASES = [
    (integer_blocks, True, 5),
    (integer_blocks, False, 5),
    (float_blocks_on_odd_rows, True, 4),
    (uneven_windows, True, 3),
]


@pytest.fixture
def longest_chains(monkeypatch):
    """These maps are too small for a chain to pay."""
    monkeypatch.setattr(Run, "cycles_apart", lambda run, images: 1e9 * images * len(run.inner) ** 2)


def emulate(graph, inputs, path=Path.WGMMA, schedule=Schedule.THROUGHPUT):
    capability = 90 if path is Path.WGMMA else 80
    launch_plan = launch_plan_of(graph, Target(capability, 2, 200_000, path))
    with np.errstate(invalid="ignore"):
        expected = evaluate(graph, inputs)
    outputs = [np.full_like(array, 77) for array in expected]
    Emulation(launch_plan, [schedule]).run(schedule, inputs, outputs)
    return launch_plan, outputs, expected


@pytest.mark.usefixtures("cxx_compiler", "longest_chains")
@pytest.mark.parametrize(("sketch", "pixels", "stages"), CASES)
def test_emulated_chains_match_the_reference(sketch, pixels, stages):
    case = Case(sketch(Sketch()))
    network = network_of(case.model)
    graph = network.pixel_graph if pixels else network.graph
    launch_plan, outputs, expected = emulate(graph, case.inputs(batch=3)[pixels])
    assert [len(chain.stages) for chain in launch_plan.placement.merged] == [stages]
    np.testing.assert_equal(outputs, expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("longest_chains")
@pytest.mark.parametrize(("sketch", "pixels", "stages"), CASES)
def test_chains_match_the_reference_on_a_gpu(sketch, pixels, stages, monkeypatch):
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", "throughput")
    case = Case(sketch(Sketch()))
    engine, (x,) = case.model.compile("cuda"), case.inputs(batch=301)[pixels]
    if "wgmma" in engine.summary().device:
        assert str(engine.summary(pixels=pixels)).count("chained") == stages
    expected = case.model.compile("reference")(x)
    for _ in range(3):  # a race need not show at once
        np.testing.assert_equal(engine(x), expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("longest_chains")
def test_a_chain_keeps_shortcuts_in_half_precision(monkeypatch):
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", "throughput")
    b = Sketch()
    x = first = b.affine(b.conv(b.stem(64, (21, 13)), 64), 1 / 8)
    for _ in range(2):  # eighths of small sums, which fp16 holds exactly
        x = b.add(b.affine(b.conv(b.sign(first), 64), 1 / 8), x)
    model = b.finish(x)
    pixels = Case(model).pixels(140)
    expected = model.compile("reference")(pixels)
    np.testing.assert_array_equal(model.compile("cuda", precision="fp16")(pixels), expected)


def wide_filters_on_floats():
    """Rows of 6, 9 and 11 taps, and values that need all three terms, or are not finite."""
    b = Sketch()
    x, weights = b.input((2, 15, 23)), b.random.normal(size=(9, 2, 2, 6))
    pooled = b.max_pool(b.conv(x, 33, size=9, stride=(4, 3), padding=(4, 1, 5, 3)), 2)
    model = b.build(b.binary_conv(x, weights), b.conv(x, 8, size=11, stride=4), pooled)
    values = b.random.normal(size=(3, 2, 15, 23)).astype(np.float32)
    values[0, 0, 3, 7], values[1, 1, 14, 22], values[2, 0, 9, 0] = np.inf, -np.inf, np.nan
    values.view(np.uint32)[2, 1, 2, 20] = 0x7F800001  # a NaN whose upper half is an infinity's
    return model, values


@pytest.mark.usefixtures("cxx_compiler")
@pytest.mark.parametrize(
    ("path", "schedule"), [(Path.WGMMA, Schedule.THROUGHPUT), (Path.MMA, Schedule.LATENCY)]
)
def test_floats_are_split_in_registers(path, schedule):
    model, values = wide_filters_on_floats()
    launch_plan, outputs, expected = emulate(network_of(model).graph, [values], path, schedule)
    assert not launch_plan.placement.staged
    for output, wanted in zip(outputs, expected, strict=True):
        assert_close(output, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", Schedule)
@pytest.mark.parametrize("path", ["", "popc"])
def test_floats_are_split_in_registers_on_a_gpu(path, schedule, monkeypatch):
    monkeypatch.setenv("POPCNN_CUDA_PATH", path)
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", schedule.value)
    model, values = wide_filters_on_floats()
    with np.errstate(invalid="ignore"):
        expected = model.compile("reference")(values)
    for output, wanted in zip(model.compile("cuda")(values), expected, strict=True):
        assert_close(output, wanted)


@pytest.mark.usefixtures("cxx_compiler")
@pytest.mark.parametrize("channels", [8191, 16383])
def test_sums_in_pairs_reach_the_ends_of_16_bits(channels):
    """The largest totals whose threshold works in pairs, and the largest that pairs hold."""
    b, signs = Sketch(), np.resize([1, -1], 8)[:, None, None, None]
    bits, weights = b.sign(b.input((channels, 2, 1))), signs * np.ones((8, channels, 1, 1))
    total = b.add(b.binary_conv(bits, weights), b.binary_conv(bits, weights))
    levels = np.array([9, -9, -9, 9, 2, -2, -2, 2]) * channels
    graph = network_of(b.build(total, b.sign(total, levels))).graph
    x = np.ones((1, channels, 2, 1), np.float32) * np.float32([[1], [-1]])
    _, outputs, expected = emulate(graph, [x], Path.MMA, Schedule.LATENCY)
    assert abs(expected[0]).min() == 2 * channels
    np.testing.assert_equal(outputs, expected)
