from dataclasses import replace

import numpy as np
import pytest

from popcnn.backends.cuda.codegen import placement
from popcnn.backends.cuda.codegen.layouts import Planes
from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY
from popcnn.runtime.model import network_of
from tests.backends.cuda.emulation import Emulation
from tests.backends.cuda.launch_plans import launch_plan_of, sliced_shortcuts
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, Case, assert_close
from tests.support.hand_made import Sketch
from tests.support.number_cases import NumberSketch
from tests.support.random_networks import random_sbnn

pytestmark = pytest.mark.usefixtures("cxx_compiler")

CAPABILITIES = {Path.WGMMA: 90, Path.MMA: 80, Path.XOR: 75, Path.INT8: 120, Path.POPC: 75}


def check(
    case,
    path,
    pixels,
    all_layers=False,
    schedules=tuple(Schedule),
    fp16=False,
    tolerance=0,
    batch=3,
):
    network = network_of(case.model)
    graph = network.pixel_graph if pixels and network.pixel_graph else network.graph
    inputs = case.inputs(batch=batch)[-1 if pixels else 0]
    traced = [n for n in graph.producers if all_layers or graph.types[n].format == BINARY]
    graph = replace(graph, outputs=(*graph.outputs, *traced))
    expected = evaluate(graph, inputs)
    launch_plan = launch_plan_of(graph, Target(CAPABILITIES[path], 3, 200_000, path, fp16=fp16))
    emulation = Emulation(launch_plan, schedules)
    for schedule in schedules:
        outputs = [np.full_like(array, 77) for array in expected]
        emulation.run(schedule, inputs, outputs)
        for name, output, wanted in zip(graph.outputs, outputs, expected, strict=True):
            assert_close(output, wanted, f"{name} from {schedule}", tolerance)


# Small ones: each matrix instruction is emulated a product at a time.
@pytest.mark.parametrize(("number", "seed"), [*enumerate((0, 1, 2, 23, 4, 10, 6, 17, 8, 9))])
def test_random_networks_match_the_reference(number, seed):
    path = list(Path)[number % len(Path)]
    check(random_sbnn(seed), path, pixels=number < 5, all_layers=number % 3 == 2)


@pytest.mark.parametrize(("number", "name"), [*enumerate(HAND_MADE)])
def test_hand_made_graphs_match_the_reference(number, name):
    small_tiles = (Schedule.LATENCY, Schedule.SINGLE)[number % 2]  # the two share their templates
    schedules = [Schedule.THROUGHPUT, small_tiles]
    check(HAND_MADE[name](), Path.WGMMA, pixels=True, schedules=schedules)


def in_turn(number):
    """One schedule for each case: emulated float products are slow."""
    return [(Schedule.LATENCY, Schedule.THROUGHPUT, Schedule.SINGLE)[number % 3]]


@pytest.mark.parametrize(("number", "name"), [*enumerate(EXACT_CASES)])
def test_int8_and_data_movement_match_the_reference(number, name):
    path = Path.XOR if number % 4 == 1 else Path.WGMMA
    check(EXACT_CASES[name](), path, pixels=number % 2, schedules=in_turn(number))


@pytest.mark.parametrize(("number", "name"), [*enumerate(FLOAT_CASES)])
def test_floats_are_close_to_the_reference(number, name):
    path, case = (Path.WGMMA, Path.XOR, Path.MMA, Path.WGMMA)[number % 4], FLOAT_CASES[name]()
    check(case, path, pixels=number % 2, schedules=in_turn(number), tolerance=3e-5)


@pytest.mark.parametrize(("number", "name"), [(0, "depthwise_blocks"), (1, "routes")])
def test_fp16_is_near_the_reference(number, name):
    case, schedules = FLOAT_CASES[name](), in_turn(number)
    check(case, Path.WGMMA, pixels=True, schedules=schedules, tolerance=4e-3, fp16=True)


def test_segments_take_the_batch_in_slices(monkeypatch):
    monkeypatch.setattr(placement, "LAUNCH_CYCLES", 20)
    case = sliced_shortcuts((6, 7))
    graph, inputs = network_of(case.model).pixel_graph, (case.pixels(7),)
    launch_plan = launch_plan_of(graph, Target(90, 3, 200_000, Path.WGMMA, cache_bytes=80_000))
    expected = evaluate(graph, inputs)
    outputs = [np.zeros_like(array) for array in expected]
    Emulation(launch_plan, [Schedule.LATENCY]).run(Schedule.LATENCY, inputs, outputs)
    assert len({launch.images for launch in launch_plan.launches(7)} - {0}) >= 2
    np.testing.assert_equal(outputs, expected)


@pytest.mark.parametrize("on_wgmma", [False, True])
@pytest.mark.parametrize("name", ["floats", "int8"])
def test_warps_can_share_out_filters_that_stream(name, on_wgmma):
    b = NumberSketch()
    x = b.input((70, 5, 6))
    model = b.build(b.floats(b.relu(x), 40) if name == "floats" else b.sums(b.quantize(x), 40))
    graph, inputs = network_of(model).graph, Case(model).floats(5)
    launch_plan = launch_plan_of(graph, Target(90, 2, 200_000, Path.WGMMA))
    tiles = launch_plan.tiles(Schedule.LATENCY)
    shape = {"width": 32, "threads": 256, "warp_rows": 16, "split": 2, "depth": 2, "chunk": 8}
    tiles[-1] = replace(tiles[-1], rows=64, on_wgmma=on_wgmma, **shape)
    (expected,) = evaluate(graph, inputs)
    output = np.zeros_like(expected)
    Emulation(launch_plan, [Schedule.LATENCY]).run(Schedule.LATENCY, inputs, [output])
    assert tiles[-1].streams
    assert_close(output, expected, tolerance=2e-6 if name == "floats" else 0)


def test_int8_depthwise_strips_match_the_reference():
    case = EXACT_CASES["int8_depthwise_windows"]()
    check(case, Path.WGMMA, pixels=True, schedules=[Schedule.THROUGHPUT, Schedule.LATENCY])


@pytest.mark.parametrize("channels", [72, 160])
def test_a_wide_int8_tile_stops_at_the_last_channel(channels):
    b = NumberSketch()
    x = b.requantized(b.quantize(b.input((3, 4, 5))), channels, 1)
    shortcut = b.raw(ops.Normalize(*np.float32([[100], [0.02]]).repeat(channels, 1)), x)
    y = b.quantize(b.add(b.scaled(b.sums(x, channels, 1)), shortcut), zero=101)
    model = b.build(b.sums(y, 3, 1), b.max_pool(y, 2))
    graph, inputs = network_of(model).graph, Case(model).floats(2)
    launch_plan = launch_plan_of(graph, Target(90, 2, 200_000, Path.WGMMA))
    tiles = launch_plan.tiles(Schedule.THROUGHPUT)
    tiles[1:3] = [replace(tile, width=128) for tile in tiles[1:3]]
    expected = evaluate(graph, inputs)
    outputs = [np.zeros_like(array) for array in expected]
    Emulation(launch_plan, [Schedule.THROUGHPUT]).run(Schedule.THROUGHPUT, inputs, outputs)
    np.testing.assert_equal(outputs, expected)


def test_scaled_sums_wait_for_a_later_stage_as_integers():
    b = Sketch()
    x = b.stem()
    early = b.mixed_affine(b.conv(x, 40))
    total = b.add(early, b.mixed_affine(b.conv(x, 40, size=1)))
    case = Case(b.finish(b.add(b.mixed_affine(b.conv(b.sign(total), 40)), early)))
    places = launch_plan_of(network_of(case.model).pixel_graph).placement.tensors.values()
    assert [x.layout.dtype for x in places if isinstance(x.layout, Planes)] == [np.int16]
    check(case, Path.WGMMA, pixels=True, schedules=[Schedule.THROUGHPUT])


@pytest.mark.parametrize("extent", [(4, 6), (7, 7), (3, 5), (1, 11)])
def test_a_thread_takes_several_pixels_of_a_gated_map(extent):
    b = NumberSketch()
    x = b.relu(b.input((44, *extent)))
    case = Case(b.build(b.multiply(x, b.sigmoid(b.mean_pool(x, extent)))))
    check(case, Path.WGMMA, pixels=False, schedules=[Schedule.THROUGHPUT], tolerance=3e-6)


@pytest.mark.parametrize("batch", [1, 4, 7])
def test_a_thread_takes_several_images_of_a_flat_tensor(batch):
    b = NumberSketch()
    case = Case(b.build(b.relu(b.input((44,)))))
    (tile,) = launch_plan_of(network_of(case.model).graph).tiles(Schedule.THROUGHPUT)
    assert tile.each == 4
    check(case, Path.WGMMA, pixels=False, schedules=[Schedule.THROUGHPUT], batch=batch)


def test_long_windows_are_loaded_ahead_of_a_shortcut():
    b = Sketch()
    sums = b.conv(b.stem(64, (2, 5)), 512, size=1)
    total = b.add(b.conv(b.bits(sums), 512), sums)
    case = Case(b.finish(b.add(b.conv(b.bits(total), 512, size=1), total)))
    tiles = launch_plan_of(network_of(case.model).pixel_graph).tiles(Schedule.THROUGHPUT)
    assert (tiles[-2].work.steps, tiles[-2].ahead) == (18, "TO_REGISTERS")
    check(case, Path.WGMMA, pixels=True, schedules=[Schedule.THROUGHPUT], batch=7)


def test_a_depthwise_layer_pools_the_callers_own_array():
    b = NumberSketch()
    case = Case(b.build(b.depthwise(b.max_pool(b.input((11, 10, 13)), 2, stride=1), stride=2)))
    assert len(launch_plan_of(network_of(case.model).graph).steps) == 1
    check(case, Path.WGMMA, pixels=False, schedules=[Schedule.THROUGHPUT], tolerance=3e-6)
