from dataclasses import replace

import numpy as np
import pytest

from popcnn.backends.cuda import segments
from popcnn.backends.cuda.blueprint import Family
from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.reference import evaluate
from popcnn.graph.tensor import BINARY
from popcnn.runtime.model import network_of
from tests.backends.cuda.blueprints import blueprint_of, sliced_shortcuts
from tests.backends.cuda.emulation import Emulation
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, Case, assert_close
from tests.support.number_cases import NumberSketch
from tests.support.random_networks import random_sbnn

pytestmark = pytest.mark.usefixtures("cxx_compiler")

CAPABILITIES = {Path.WGMMA: 90, Path.MMA: 80, Path.XOR: 75, Path.INT8: 120, Path.POPC: 75}


def check(case, path, folder, pixels, all_layers=False, families=tuple(Family), **precision):
    halves, tolerance = precision.get("halves", False), precision.get("tolerance", 0)
    network = network_of(case.model)
    graph = network.pixel_graph if pixels and network.pixel_graph else network.graph
    inputs = case.inputs(batch=3)[-1 if pixels else 0]
    traced = [n for n in graph.producers if all_layers or graph.types[n].format == BINARY]
    graph = replace(graph, outputs=(*graph.outputs, *traced))
    expected = evaluate(graph, inputs)
    blueprint = blueprint_of(graph, Target(CAPABILITIES[path], 3, 200_000, path, halves=halves))
    emulation = Emulation(blueprint, folder, families)
    for family in families:
        outputs = [np.full_like(array, 77) for array in expected]
        emulation.run(family, inputs, outputs)
        for name, output, wanted in zip(graph.outputs, outputs, expected, strict=True):
            assert_close(output, wanted, f"{name} from {family}", tolerance)


# Small ones: each matrix instruction is emulated a product at a time.
@pytest.mark.parametrize(("number", "seed"), [*enumerate((0, 1, 2, 23, 4, 10, 6, 17, 8, 9))])
def test_random_networks_match_the_reference(number, seed, tmp_path):
    path = list(Path)[number % len(Path)]
    check(random_sbnn(seed), path, tmp_path, pixels=number < 5, all_layers=number % 3 == 2)


@pytest.mark.parametrize(("number", "name"), [*enumerate(HAND_MADE)])
def test_hand_made_graphs_match_the_reference(number, name, tmp_path):
    small_tiles = (Family.LATENCY, Family.SINGLE)[number % 2]  # the two share their templates
    families = [Family.THROUGHPUT, small_tiles]
    check(HAND_MADE[name](), Path.WGMMA, tmp_path, pixels=True, families=families)


def in_turn(number):
    """One family for each case: emulated float products are slow."""
    return [(Family.LATENCY, Family.THROUGHPUT, Family.SINGLE)[number % 3]]


@pytest.mark.parametrize(("number", "name"), [*enumerate(EXACT_CASES)])
def test_int8_and_glue_match_the_reference(number, name, tmp_path):
    path = Path.XOR if number % 4 == 1 else Path.WGMMA
    check(EXACT_CASES[name](), path, tmp_path, pixels=number % 2, families=in_turn(number))


@pytest.mark.parametrize(("number", "name"), [*enumerate(FLOAT_CASES)])
def test_floats_are_close_to_the_reference(number, name, tmp_path):
    path, case = (Path.WGMMA, Path.XOR, Path.MMA, Path.WGMMA)[number % 4], FLOAT_CASES[name]()
    check(case, path, tmp_path, pixels=number % 2, families=in_turn(number), tolerance=3e-5)


@pytest.mark.parametrize(("number", "name"), [(0, "depthwise_blocks"), (1, "routes")])
def test_halves_are_near_the_reference(number, name, tmp_path):
    case, families = FLOAT_CASES[name](), in_turn(number)
    check(case, Path.WGMMA, tmp_path, pixels=True, families=families, tolerance=4e-3, halves=True)


def test_segments_take_the_batch_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_LAUNCH_CYCLES", 20)
    case = sliced_shortcuts((6, 7))
    graph, inputs = network_of(case.model).pixel_graph, (case.pixels(7),)
    blueprint = blueprint_of(graph, Target(90, 3, 200_000, Path.WGMMA, cache_bytes=80_000))
    expected = evaluate(graph, inputs)
    outputs = [np.zeros_like(array) for array in expected]
    Emulation(blueprint, tmp_path, [Family.LATENCY]).run(Family.LATENCY, inputs, outputs)
    assert len({launch.images for launch in blueprint.launches(7)} - {0}) >= 2
    np.testing.assert_equal(outputs, expected)


@pytest.mark.parametrize("on_wgmma", [False, True])
@pytest.mark.parametrize("name", ["floats", "bytes"])
def test_warps_can_share_out_filters_that_stream(name, on_wgmma, tmp_path):
    b = NumberSketch()
    x = b.input((70, 5, 6))
    model = b.build(b.floats(b.relu(x), 40) if name == "floats" else b.sums(b.quantize(x), 40))
    graph, inputs = network_of(model).graph, Case(model).floats(5)
    blueprint = blueprint_of(graph, Target(90, 2, 200_000, Path.WGMMA))
    tiles = blueprint.tiles(Family.LATENCY)
    shape = {"width": 32, "teams": 4, "warp_rows": 16, "split": 2, "depth": 2, "chunk": 8}
    tiles[-1] = replace(tiles[-1], on_wgmma=on_wgmma, **shape)
    (expected,) = evaluate(graph, inputs)
    output = np.zeros_like(expected)
    Emulation(blueprint, tmp_path, [Family.LATENCY]).run(Family.LATENCY, inputs, [output])
    assert tiles[-1].streams
    assert_close(output, expected, tolerance=2e-6 if name == "floats" else 0)
