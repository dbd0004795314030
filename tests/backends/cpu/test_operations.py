"""Arithmetic, curves, resampling and ranks at their edges, and at every rank."""

import itertools

import numpy as np
import pytest

from popcnn.backends.cpu import backend
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target, host_target
from popcnn.graph import operations as ops
from popcnn.graph.operations.elementwise import ACTIVATIONS, ARITHMETIC
from tests.support import Case, assert_matches_reference
from tests.support.number_cases import EXACT_ACTIVATIONS, NumberSketch

EDGES = [0, 1e-44, 1e-20, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 41, 2**23 - 0.5, 2**23 + 1, 3e38, np.inf]
EDGES = np.float32([*EDGES, *np.negative(EDGES), np.nan])


def results_and_expected(model, *inputs):
    return zip(*(model.compile(device, 1)(*inputs) for device in ("cpu", "reference")), strict=True)


@pytest.fixture(params=[True, False], ids=["this CPU", "no optional features"])
def any_cpu(request, monkeypatch):
    """Where a CPU lacks an instruction, LLVM would call a library that kernels do not have."""
    if not request.param:
        bare = Target(INSTRUCTION_SETS["generic"], host_target().triple, "generic", frozenset())
        monkeypatch.setattr(backend, "host_target", lambda: bare)


def test_curves_at_every_magnitude(any_cpu):
    sizes = np.r_[np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 10, 2000) ** 2]
    values = np.float32(np.r_[sizes, -sizes, EDGES])[:, None]
    b = NumberSketch()
    x = b.input((1,))
    model = b.build(*(b.raw(ops.Activation(name), x) for name in ACTIVATIONS))
    for name, (result, expected) in zip(
        ACTIVATIONS, results_and_expected(model, values), strict=True
    ):
        if name in EXACT_ACTIVATIONS:
            np.testing.assert_array_equal(result, expected, name)
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]))
        else:
            np.testing.assert_allclose(result, expected, rtol=5e-7, atol=1e-35, err_msg=name)


def test_arithmetic_on_every_pair_of_edges(any_cpu):
    b = NumberSketch()
    x, y = b.input((1,)), b.input((1,))
    model = b.build(*(b.raw(ops.Combine(name), x, y) for name in ARITHMETIC))
    pairs = np.float32(list(itertools.product(EDGES, repeat=2)))
    results = results_and_expected(model, pairs[:, :1], pairs[:, 1:])
    for name, (result, expected) in zip(ARITHMETIC, results, strict=True):
        np.testing.assert_allclose(result, expected, 2e-7 if name == "power" else 0, err_msg=name)


@pytest.mark.parametrize("shape", [(70,), (1, 5), (3, 19, 17), (2, 3, 1, 2, 4, 3)])
@pytest.mark.usefixtures("always_shared", "guards")
def test_resampling_and_ranks_on_every_axis(shape):
    b = NumberSketch()
    x = b.reshape(b.input((int(np.prod(shape)),)), shape)
    results = [b.raw(ops.TopK(shape[0], True), x), b.raw(ops.TopK(-(-shape[0] // 2)), x)]
    for axis, length in enumerate(shape):
        positions = b.random.integers(-1, length, (length + 2, 6 - axis), np.int32)
        weights = b.random.normal(size=positions.shape).astype("f") if axis % 2 else None
        results.append(b.raw(ops.Resample(axis, positions, weights, -0.5), x))
    padded = np.pad(np.arange(shape[0], dtype=np.int32), (37, 3), constant_values=-1)
    model = b.build(*results, b.raw(ops.Resample(0, padded[:, None], None, 2.0), x))
    (inputs,) = Case(model).floats(19)
    inputs.flat[::23], inputs.flat[::31] = np.nan, np.inf
    assert_matches_reference(model.compile("cpu", 2), model, inputs)
