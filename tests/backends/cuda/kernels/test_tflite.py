"""A TFLite model's first layer reads the caller's pixels, and its pool widens bytes itself."""

import numpy as np
import pytest

import popcnn
from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.reference import evaluate
from popcnn.runtime.model import network_of
from tests.backends.cuda.emulation import Emulation
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support import tflite_files


@pytest.mark.usefixtures("cxx_compiler")
def test_a_quantised_classifier_matches_the_reference(tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(tflite_files.classifier("uint8"))
    graph = network_of(popcnn.load(path)).pixel_graph
    inputs = [np.random.default_rng(0).integers(0, 256, (3, 13, 11, 3), np.uint8)]
    expected = evaluate(graph, inputs)
    outputs = [np.zeros_like(array) for array in expected]
    launch_plan = launch_plan_of(graph, Target(90, 3, 200_000, Path.WGMMA))
    Emulation(launch_plan, [Schedule.LATENCY]).run(Schedule.LATENCY, inputs, outputs)
    np.testing.assert_equal(outputs, expected)
