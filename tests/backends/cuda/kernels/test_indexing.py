"""Run-time positions on maps that are too long for one warp's span, and for fp16 to count."""

import numpy as np
import pytest

from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.runtime.model import network_of
from tests.backends.cuda.emulation import Emulation
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support.number_cases import NumberSketch

LENGTH = 2 * 1301


def long_case():
    """Its values are whole and small, so that fp16 holds all but the positions."""
    b = NumberSketch()
    x, wild = b.affine(b.input((2, 2, LENGTH // 2)), 2), b.input((1, 1, 8))
    best = b.affine(b.raw(ops.TopK(70, True), b.reshape(b.slice(x, 0, 1), LENGTH)))
    positions = b.reshape(b.concatenate(best, b.reshape(wild, 8), best), (1, 4, 37))
    taken = b.raw(ops.Gather(), x, positions)
    low = b.relu(x)
    kept = b.raw(ops.Suppress(45, 0.3), b.concatenate(low, b.affine(low, 1, 40)), x)
    model = b.build(taken, b.raw(ops.Scatter("add"), x, positions, taken), b.affine(kept))
    odd = np.float32([np.nan, np.inf, -np.inf, 3e9, -1, -0.5, LENGTH, LENGTH - 0.5])
    values = b.random.integers(-99, 99, (2, *x.shape)).astype(np.float32)
    return model, (values, np.tile(odd, (2, 1, 1, 1)))


@pytest.mark.usefixtures("cxx_compiler")
@pytest.mark.parametrize("fp16", [False, True])
def test_in_the_emulator(fp16):
    model, inputs = long_case()
    graph, schedule = network_of(model).graph, Schedule.SINGLE if fp16 else Schedule.THROUGHPUT
    expected = evaluate(graph, inputs)
    outputs = [np.full_like(array, 77) for array in expected]
    launch_plan = launch_plan_of(graph, Target(90, 3, 200_000, Path.WGMMA, fp16=fp16))
    Emulation(launch_plan, [schedule]).run(schedule, inputs, outputs)
    np.testing.assert_equal(outputs, list(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "fp16"])
def test_on_a_gpu(precision):
    model, inputs = long_case()
    expected = model.compile("reference")(*inputs)
    np.testing.assert_equal(model.compile("cuda", precision=precision)(*inputs), expected)
