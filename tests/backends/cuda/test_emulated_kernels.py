from dataclasses import replace

import numpy as np
import pytest

from popcnn.backends.cuda.blueprint import Family
from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.reference import evaluate
from popcnn.graph.tensor import Kind
from tests.backends.cuda.blueprints import blueprint_of
from tests.backends.cuda.emulation import Emulation
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, assert_close
from tests.support.random_networks import random_sbnn

pytestmark = pytest.mark.usefixtures("cxx_compiler")

CAPABILITIES = {Path.WGMMA: 90, Path.MMA: 80, Path.XOR: 75, Path.INT8: 120, Path.POPC: 75}


def check(case, path, folder, pixels, all_layers, tolerance=0, halves=False):
    network = case.model._network
    graph = network.pixel_graph if pixels and network.pixel_graph else network.graph
    inputs = case.inputs(batch=3)[-1 if pixels else 0]
    traced = [n for n in graph.producers if all_layers or graph.types[n].kind is Kind.BITS]
    graph = replace(graph, outputs=(*graph.outputs, *traced))
    expected = evaluate(graph, inputs)
    blueprint = blueprint_of(graph, Target(CAPABILITIES[path], 3, 200_000, path, halves))
    emulation = Emulation(blueprint, folder)
    for family in Family:
        outputs = [np.full_like(array, 77) for array in expected]
        emulation.run(family, inputs, outputs)
        for name, output, wanted in zip(graph.outputs, outputs, expected, strict=True):
            assert_close(output, wanted, f"{name} from {family}", tolerance)


@pytest.mark.parametrize("seed", range(10))
def test_random_networks_match_the_reference(seed, tmp_path):
    path = list(Path)[seed % len(Path)]
    check(random_sbnn(seed), path, tmp_path, pixels=seed < 5, all_layers=seed % 3 == 2)


@pytest.mark.parametrize("name", HAND_MADE)
def test_hand_made_graphs_match_the_reference(name, tmp_path):
    check(HAND_MADE[name](), Path.WGMMA, tmp_path, pixels=True, all_layers=False)


@pytest.mark.parametrize(("number", "name"), [*enumerate(EXACT_CASES)])
def test_int8_and_glue_match_the_reference(number, name, tmp_path):
    path = (Path.WGMMA, Path.XOR)[number % 3 == 2]
    check(EXACT_CASES[name](), path, tmp_path, pixels=number % 2, all_layers=False)


@pytest.mark.parametrize(("number", "name"), [*enumerate(FLOAT_CASES)])
def test_floats_are_close_to_the_reference(number, name, tmp_path):
    path = (Path.WGMMA, Path.WGMMA, Path.MMA, Path.XOR)[number % 4]
    check(FLOAT_CASES[name](), path, tmp_path, number % 3 == 0, all_layers=False, tolerance=1e-5)


@pytest.mark.parametrize("name", ["depthwise_blocks", "routes"])
def test_halves_are_near_the_reference(name, tmp_path):
    case = FLOAT_CASES[name]()
    check(case, Path.WGMMA, tmp_path, pixels=True, all_layers=False, tolerance=4e-3, halves=True)
