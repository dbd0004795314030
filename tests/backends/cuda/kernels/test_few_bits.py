"""Layers of a few bits, against the reference: emulated and on a GPU."""

import itertools
import os

import numpy as np
import pytest

from popcnn.backends.cuda.codegen import few_bits
from popcnn.backends.cuda.codegen.target import Path, Target, possible_paths
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.runtime.compiler import compile_cubin
from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.graph.tensor import INT8, Format
from popcnn.runtime.model import network_of
from tests.backends.cuda.emulation import Emulation
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support.cases import Case
from tests.support.few_bits import ACTIVATIONS, WEIGHTS, FewBitSketch

CAPABILITIES = {Path.WGMMA: 90, Path.MMA: 80, Path.XOR: 75, Path.INT8: 120, Path.POPC: 75}
EVERY_PAIR = [*itertools.product(WEIGHTS, ACTIVATIONS, Path)]
SOME_PAIRS = [
    ("1", "4signed", Path.WGMMA),
    ("3", "3", Path.WGMMA),
    ("4", "1", Path.WGMMA),
    ("t", "t", Path.MMA),
    ("2", "2signed", Path.XOR),
    ("2odd", "2", Path.INT8),
]


@pytest.fixture(autouse=True)
def _planes_at_any_size(monkeypatch):
    monkeypatch.setattr(few_bits, "MODEL_ERROR", 0)


def two_layers(weights, activations):
    """Two filters have every weight at one end of its range, and two images every input."""
    b = FewBitSketch(weights, activations)
    format, shape = b.weights, (35, 3, 3, 70)
    values = format.low + format.step * b.random.integers(0, format.count, shape)
    values[0], values[1] = format.low, format.high
    x = b.levels(b.input((70, 4, 6)))
    pooled = b.max_pool(b.layer(x, 35, values=values), 2)
    model = b.build(b.sums(x, 35, values=values, stride=2), pooled, b.sums(pooled, 9, None))
    (x,) = Case(model).floats(3)
    x[0], x[1] = -9, 9
    return model, x


def shortcuts():
    """Planes that epilogues read: as floats, as integers, and into pools of their own."""
    b = FewBitSketch("1", "3signed")
    x = b.levels(b.input((72, 5, 6)))
    floats = b.raw(ops.Normalize(*np.float32([[4], [0.25]]).repeat(72, 1)), x)
    y = b.levels(b.add(b.scaled(b.sums(x, 72)), floats))
    total = b.add(b.sums(y, 72, 1), b.rescale(x, 3, -12))
    z = b.raw(ops.Quantize(0.5, 0, 3), b.add(total, y))
    pooled = b.max_pool(z, 3, stride=2, padding=1)
    sums = (b.sums(each, 5, 1, format=Format(-3, 2, 5)) for each in (z, pooled))
    model = b.build(*sums, b.integer_mean(b.rescale(z), (5, 6)))
    return model, Case(model).floats(2)[0]


def routes():
    """Parts, groups and dilation, with thresholds that no line gives."""
    b = FewBitSketch("2", "2")
    x = b.layer(b.levels(b.input((5, 4, 6))), 64)
    thresholds = np.float32([[-30], [-28], [5]]).repeat(64, 1)
    counts = b.raw(ops.MultiThreshold(thresholds), b.sums(x, 64, groups=2, dilation=(1, 2)))
    small = b.max_pool(b.raw(ops.Quantize(1.0, 0, 3), counts), 2)
    wide = b.raw(ops.Upsample((2, 3)), small)
    joined = b.raw(ops.Concatenate(), b.raw(ops.Slice(8, 48), wide), b.layer(x, 13, 1))
    model = b.build(b.sums(joined, 7, (1, 3)), joined)
    return model, Case(model).floats(2)[0]


def writers():
    """Each other kernel writes planes: a float stem, and binary, int8 and depthwise layers."""
    b = FewBitSketch("1", "2")
    x = b.input((3, 8, 12))
    stem = b.conv(x, b.random.integers(-2, 3, (40, 3, 3, 3)) / 8, padding=1)
    signs = b.scaled(b.sums(b.sign(x), 20, stride=2))
    as_bytes = b.raw(ops.Quantize(2.0, 0, 7), b.max_pool(x, 4))
    written = (
        b.max_pool(b.levels(stem), 3, stride=2, padding=1),
        b.levels(signs),
        b.layer(as_bytes, 130, 1, format=INT8),
        b.layer(as_bytes, 3, groups=3),
    )
    model = b.finish(*(b.sums(each, 4, 1) for each in written))
    return model, Case(model).pixels(2)


# With how many of their convolutions run on planes.
GRAPHS = {shortcuts: 4, routes: 4, writers: 4}


def graph_for(model, x):
    network = network_of(model)
    return network.pixel_graph if x.dtype == np.uint8 else network.graph


def emulate(model, x, path, schedules):
    """Gives how many convolutions ran on planes."""
    graph = graph_for(model, x)
    launch_plan = launch_plan_of(graph, Target(CAPABILITIES[path], 2, 200_000, path))
    emulation, expected = Emulation(launch_plan, schedules), evaluate(graph, [x])
    for schedule in schedules:
        outputs = [np.full_like(array, 77) for array in expected]
        emulation.run(schedule, [x], outputs)
        np.testing.assert_equal(outputs, expected, schedule.value)
    return sum(bool(s.conv and s.conv.kernel.is_few_bit) for s in launch_plan.plan.stages)


@pytest.mark.usefixtures("cxx_compiler")
@pytest.mark.parametrize(
    ("weights", "activations", "path"),
    EVERY_PAIR if os.environ.get("POPCNN_TEST_ALL_WIDTHS") else SOME_PAIRS,
)
def test_emulated_widths_match_the_reference(weights, activations, path):
    bits = WEIGHTS[weights].bits, ACTIVATIONS[activations][0].bit_length()
    most = {Path.WGMMA: 9, Path.MMA: 4, Path.XOR: 4}.get(path, 0)
    is_on_planes = max(bits) <= 4 and bits[0] * bits[1] <= most
    schedules = [Schedule.THROUGHPUT, Schedule.LATENCY][: 1 + is_on_planes]
    assert emulate(*two_layers(weights, activations), path, schedules) == 3 * is_on_planes


@pytest.mark.usefixtures("cxx_compiler")
@pytest.mark.parametrize("make", GRAPHS)
def test_emulated_graphs_match_the_reference(make):
    assert emulate(*make(), Path.WGMMA, [Schedule.THROUGHPUT]) == GRAPHS[make]


@pytest.mark.parametrize("path", [Path.WGMMA, Path.MMA, Path.XOR])
def test_planes_compile(path, capfd):
    model, _ = two_layers("3" if path is Path.WGMMA else "2", "2signed")
    target = Target(CAPABILITIES[path], 40, 2**16, path)
    units = launch_plan_of(network_of(model).graph, target).write_units(Schedule.THROUGHPUT)
    assert compile_cubin(units[1], target).startswith(b"\x7fELF")
    assert capfd.readouterr() == ("", "")


def check_on_gpu(model, x, path, schedules, monkeypatch):
    from popcnn.runtime.devices import open_backend

    if path not in possible_paths(open_backend("cuda").gpu.target().capability):
        pytest.skip(f"this GPU lacks the path {path.value}")
    monkeypatch.setenv("POPCNN_CUDA_PATH", path.value)
    expected = model.compile("reference")(x)
    for schedule in schedules:
        monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", schedule.value)
        outputs = model.compile("cuda")(np.concatenate([x] * 333))
        np.testing.assert_equal(outputs, [np.concatenate([y] * 333) for y in expected])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "activations", "path"),
    EVERY_PAIR if os.environ.get("POPCNN_TEST_ALL_WIDTHS") else SOME_PAIRS + EVERY_PAIR[3::13],
)
def test_widths_match_the_reference_on_a_gpu(weights, activations, path, monkeypatch):
    model, x = two_layers(weights, activations)
    plan = launch_plan_of(network_of(model).graph, Target(90, 2, 200_000, path)).plan
    is_on_planes = plan.stages[1].conv.kernel.is_few_bit
    schedules = [Schedule.LATENCY, Schedule.THROUGHPUT][: 1 + is_on_planes]
    check_on_gpu(model, x, path, schedules, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("path", [Path.WGMMA, Path.MMA])
@pytest.mark.parametrize("make", GRAPHS)
def test_graphs_match_the_reference_on_a_gpu(make, path, monkeypatch):
    check_on_gpu(*make(), path, Schedule, monkeypatch)
