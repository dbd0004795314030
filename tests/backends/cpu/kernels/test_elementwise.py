"""Arithmetic and transcendental functions at their edges, and the epilogue's limits."""

import itertools

import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu.runtime import host
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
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
        monkeypatch.setattr(host, "host_target", lambda: bare)


def test_activations_at_every_magnitude(any_cpu):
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


def test_exact_epilogues_at_their_edges(isa):
    b = NumberSketch()
    ties = (np.arange(-110, 170) + 0.5) / 41.5
    values = np.float32([[*ties, np.nan, np.inf, -np.inf, 0, 1e-44, -1e-44, 3e38, -3e38]])
    x = b.input(values.shape[1:])
    leaky = [b.leaky_relu(x, slope) for slope in (0.1, 0, 1, -0.5, 2)]
    model = b.build(b.quantize(x), b.quantize(x, 3), b.relu(x), b.clip(x, -1, 0.3), *leaky)
    assert_matches_reference(model.compile("cpu", 1), model, values)


def test_a_scale_and_a_bias_round_separately(isa):
    random, builder = np.random.default_rng(0), popcnn.Builder()
    model = builder.build(builder.affine(builder.input((70,)), *random.normal(size=(2, 70))))
    assert_matches_reference(model.compile("cpu", 1), model, random.normal(size=(9, 70)))


def test_a_long_chain_is_cut_into_stages():
    b = popcnn.Builder()
    x = b.input((3, 2, 2))
    for _ in range(70):
        x = b.leaky_relu(b.affine(x, -1.0, 0.25), 0.5)
    engine, inputs = b.build(x).compile("cpu"), Case(b.build(x)).floats(2)
    assert len(engine.summary().as_dict()["stages"]) == 3
    np.testing.assert_array_equal(engine(*inputs), b.build(x).compile("reference")(*inputs))


def test_a_formula_may_compute_its_constants(monkeypatch):
    """Each is a new array, whose `id` the next may take once it is freed."""
    monkeypatch.setattr(ops.Affine, "formula", lambda self, x: x * -self.scale + -self.bias)
    b = NumberSketch()
    x = b.input((5,))
    for _ in range(8):
        x = b.leaky_relu(b.affine(x, *b.random.normal(size=(2, 5))), 0.5)
    model = b.build(x)
    (inputs,) = Case(model).floats(3)
    result, expected = (model.compile(device, 1)(inputs) for device in ("cpu", "reference"))
    np.testing.assert_array_equal(result, expected)
