from dataclasses import replace

import numpy as np
import pytest

from popcnn.backends.cuda.blueprint import Family
from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.reference import evaluate
from popcnn.graph.tensor import Kind
from tests.backends.cuda.blueprints import blueprint_of
from tests.backends.cuda.emulation import Emulation
from tests.support.hand_made import HAND_MADE
from tests.support.random_networks import random_sbnn

pytestmark = pytest.mark.usefixtures("cxx_compiler")

CAPABILITIES = {Path.WGMMA: 90, Path.MMA: 80, Path.XOR: 75, Path.INT8: 120, Path.POPC: 75}


def check(case, path, folder, pixels, all_layers):
    network = case.model._network
    graph = network.pixel_graph if pixels and network.pixel_graph else network.graph
    inputs = case.inputs(batch=3)[-1 if pixels else 0]
    traced = [n for n in graph.producers if all_layers or graph.types[n].kind is Kind.BITS]
    graph = replace(graph, outputs=(*graph.outputs, *traced))
    expected = evaluate(graph, inputs)
    blueprint = blueprint_of(graph, Target(CAPABILITIES[path], 3, 200_000, path))
    emulation = Emulation(blueprint, folder)
    for family in Family:
        outputs = [np.full_like(array, -77) for array in expected]
        emulation.run(family, inputs, outputs)
        for name, output, wanted in zip(graph.outputs, outputs, expected, strict=True):
            np.testing.assert_array_equal(output, wanted, f"{name} from {family}")


@pytest.mark.parametrize("seed", range(10))
def test_random_networks_match_the_reference(seed, tmp_path):
    path = list(Path)[seed % len(Path)]
    check(random_sbnn(seed), path, tmp_path, pixels=seed < 5, all_layers=seed % 3 == 2)


@pytest.mark.parametrize("name", HAND_MADE)
def test_hand_made_graphs_match_the_reference(name, tmp_path):
    check(HAND_MADE[name](), Path.WGMMA, tmp_path, pixels=True, all_layers=False)
