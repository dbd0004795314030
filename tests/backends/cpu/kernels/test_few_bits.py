"""Every pair of widths, in guarded memory.

Each pair gets one of its two graphs, on one path. POPCNN_TEST_ALL=1 runs both on every path.
"""

import math
import os
from dataclasses import replace

import numpy as np
import pytest

from popcnn.backends.cpu.kernels import table
from popcnn.backends.cpu.runtime import host
from tests.support import Case
from tests.support.few_bits import FEW_BIT_CASES, FewBitSketch

PATHS = ("avx512", "avx2", "neon", "generic", "avx512 without VBMI")
RUNS_ALL = bool(os.environ.get("POPCNN_TEST_ALL"))

pytestmark = pytest.mark.usefixtures("always_shared")


@pytest.fixture
def always_lookup(monkeypatch):
    monkeypatch.setattr(table, "_int8_instructions", lambda target, conv: math.inf)


def check(case, number, monkeypatch, batch=3):
    (inputs,), host_target = case.inputs(batch), host.host_target
    expected = case.model.compile("reference")(*inputs)
    paths = PATHS if RUNS_ALL else [PATHS[number % len(PATHS)]]
    for path in paths:
        monkeypatch.setenv("POPCNN_ISA", path.split()[0])
        if "without" in path:
            target = host_target()
            target = replace(target, features=target.features - {"avx512vbmi"})
            monkeypatch.setattr(host, "host_target", lambda target=target: target)
        engine = case.model.compile("cpu", threads=1 + number % 3)
        np.testing.assert_equal(engine(*inputs), expected, path)
    return engine


@pytest.mark.parametrize(
    ("number", "name"), [*enumerate(list(FEW_BIT_CASES)[:: 1 if RUNS_ALL else 2])]
)
def test_every_pair_of_widths(number, name, guards, always_lookup, monkeypatch):
    guards.at_start = number % 4 == 3
    check(FEW_BIT_CASES[name](), number, monkeypatch)


@pytest.mark.parametrize("seed", range(int(os.environ.get("POPCNN_TEST_SEEDS", 15))))
def test_lookup_on_random_shapes(seed, guards, always_lookup, monkeypatch):
    random = np.random.default_rng(seed)
    widths = random.choice(["1", "t", "2odd"]), random.choice(["t", "2", "3signed", "4"])
    b = FewBitSketch(*widths, seed)
    x = b.levels(
        b.input((int(random.choice([1, 5, 50, 230])), *random.integers(7, 24, 2).tolist()))
    )
    size, stride, dilation = (random.integers(1, most, 2).tolist() for most in (5, 4, 3))
    padding = random.integers(0, size * 2).tolist()
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    x = b.layer(x, int(random.choice([3, 31, 64, 100, 290])), size, **window)
    if seed % 2:
        x = b.max_pool(x, 2, ceil_mode=True)
    engine = check(Case(b.build(x, b.sums(x, 70, None))), seed, monkeypatch, batch=1 + seed % 3 * 9)
    kernels = [stage.kernel for stage in engine.summary().stages if stage.macs]
    assert all(kernel.endswith("weight lookup") for kernel in kernels)


@pytest.mark.parametrize("seed", range(int(os.environ.get("POPCNN_TEST_SEEDS", 15))))
def test_lookup_on_small_maps_that_are_mostly_padding(seed, guards, always_lookup, monkeypatch):
    random = np.random.default_rng(seed)
    b = FewBitSketch(random.choice(["1", "t"]), random.choice(["2", "3", "4"]), seed)
    extent = random.integers(1, (17, 9)).tolist()
    size, stride, dilation = (random.integers(1, most, 2) for most in (4, 3, 3))
    padding = ((size - 1) * dilation + 1) // 2
    window = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist()}
    x = b.levels(b.input((int(random.choice([5, 64, 230])), *extent)))
    x = b.sums(x, int(random.choice([31, 64, 290])), size.tolist(), **window)
    check(Case(b.build(b.max_pool(x, 2, ceil_mode=True) if seed % 2 else x)), seed, monkeypatch)


@pytest.mark.parametrize("number", range(2))
def test_a_pooled_layer_gives_a_shortcut_and_levels(number, guards, monkeypatch):
    b = FewBitSketch("1", "3")
    sums = b.sums(b.levels(b.input((20, 9, 12))), 70)
    x = b.relu(b.affine(sums, np.linspace(0.01, 0.1, 70)))
    pooled = (b.max_pool(each, 2, ceil_mode=True) for each in (x, b.levels(x)))
    check(Case(b.build(*pooled)), number, monkeypatch)


def summary_of(weights, activations, channels, filters, size):
    b = FewBitSketch(weights, activations)
    x = b.layer(b.levels(b.input((channels, 14, 14))), filters, size)
    return b.build(x).compile("cpu").summary().stages[1]


def test_lookup_is_taken_where_it_pays(monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "avx2")
    stage = summary_of("1", "3", 256, 256, 3)
    assert (stage.precision, stage.kernel) == ("uint3 x bits", "avx2 4-weight lookup")
    for stage in (summary_of("4", "4", 256, 256, 3), summary_of("2", "4", 16, 8, 1)):
        assert stage.precision == "int8 x int8"
        assert "is widened to int8" in stage.note
