"""Winograd's transforms: close for floats and exact for int8, on odd shapes and at the extremes."""

import os

import numpy as np
import pytest

from popcnn.backends.cpu.kernels import winograd
from popcnn.backends.cpu.target import INSTRUCTION_SETS
from popcnn.graph import operations as ops
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from tests.support import Case, assert_close
from tests.support.number_cases import NumberSketch

SEEDS = int(os.environ.get("POPCNN_TEST_SEEDS", 4))
PATHS = list(INSTRUCTION_SETS)

pytestmark = pytest.mark.usefixtures("always_shared")


@pytest.fixture
def force(monkeypatch):
    """Every 3x3 layer of stride 1 takes one transform, with its weights light or heavy."""

    def force(size, heavy):
        def cost(conv, micro, transform):
            return 0 if transform.size == size else np.inf

        monkeypatch.setattr(winograd, "_cost", cost)
        monkeypatch.setattr(winograd, "_LIGHT_BYTES", 0 if heavy else 2**30)
        monkeypatch.setattr(winograd, "_CHUNK_BYTES", 36 * 128 * 8)

    return force


def kernels(engine):
    return [stage.kernel for stage in engine.summary().stages]


@pytest.mark.parametrize("number", range(SEEDS))
@pytest.mark.parametrize("int8", [False, True])
def test_odd_shapes(int8, number, isa, force, guards):
    int8 = int8 and isa != "neon"  # Arm's dot product has no 16-bit form
    force(size := 2 + number % 2 * 2, heavy=number // 2 % 2)
    b = NumberSketch(number * len(PATHS) + PATHS.index(isa))
    channels, filters, more = b.random.integers(2, 100, 3).tolist()
    x = b.input((channels, *b.random.integers(5, 30, 2)))
    padding, pool = b.random.integers(0, 3, 4).tolist(), int(b.random.integers(1, 4))
    if int8:
        x = b.max_pool(b.requantized(b.quantize(x), filters, padding=padding), pool)
        model = b.build(b.sums(x, more, padding=2))
    else:
        x = b.max_pool(b.relu(b.floats(x, filters, padding=padding)), pool)
        model = b.build(b.floats(x, more, padding=2))
    guards.at_start = number % 3 == 2
    (inputs,) = Case(model).floats(2)
    one, three = (model.compile("cpu", threads) for threads in (1, 3))
    assert all(kernel.endswith(f"winograd {size}x{size}") for kernel in kernels(one)[-2:])
    assert_close(one(inputs), model.compile("reference")(inputs), tolerance=0 if int8 else 1e-5)
    np.testing.assert_array_equal(three(inputs), one(inputs))


@pytest.mark.parametrize("heavy", [False, True])
@pytest.mark.parametrize("path", ["avx512", "generic"])
@pytest.mark.parametrize(("channels", "is_winograd"), [(114, True), (115, False)])
def test_the_largest_int8_sums_are_exact(channels, is_winograd, path, heavy, force, monkeypatch):
    """One channel more, and 64 times a sum would not fit in 32 bits."""
    monkeypatch.setenv("POPCNN_ISA", path)
    force(4, heavy)
    b = NumberSketch()
    signs = b.random.integers(0, 2, (40, 3, 3, 1)) * np.ones(channels, int)
    signs[0], signs[1] = 0, 1
    weights = Weights.of(np.where(signs, 127, -128).astype(np.int8))
    x = b.quantize(b.input((channels, 14, 14)), zero=0)
    model = b.build(b.raw(ops.Conv(weights, Window((3, 3))), x))
    inputs = 99 * b.random.integers(0, 2, (9, 1, 14, 14)) * np.ones((channels, 1, 1), np.float32)
    inputs[0] = 99
    engine = model.compile("cpu", 1)
    assert ("winograd" in kernels(engine)[-1]) == is_winograd
    assert engine(inputs)[0, 0, 0, 0] == -128 * 255 * 9 * channels
    np.testing.assert_array_equal(engine(inputs), model.compile("reference")(inputs))


@pytest.mark.parametrize(
    ("channels", "side", "options", "kernel"),
    [
        (64, 28, {}, "float32 winograd 4x4"),
        (64, 6, {}, "float32 winograd 2x2"),
        (2, 28, {}, "float32"),
        (64, 28, {"stride": 2}, "float32"),
        (64, 28, {"dilation": 2}, "float32"),
        (64, 28, {"groups": 2}, "float32"),
    ],
)
def test_it_is_taken_where_it_pays(channels, side, options, kernel, monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "avx2")
    b = NumberSketch()
    model = b.build(b.floats(b.input((channels, side, side)), 64, **options))
    assert kernels(model.compile("cpu", 1)) == [f"avx2 {kernel}"]


def test_nan_reaches_only_the_squares_over_it_and_no_other_image():
    b = NumberSketch()
    model = b.build(b.floats(b.input((48, 16, 16)), 48))
    (inputs,) = Case(model).floats(2)
    inputs[0, 0, 5, 5] = np.nan
    is_nan = np.isnan(model.compile("cpu", 1)(inputs))
    assert is_nan[0, :, 4:7, 4:7].all()
    is_nan[0, :, 4:8, 4:8] = False
    assert not is_nan.any()


@pytest.mark.parametrize("step", [1, 2**-9])
def test_float_sums_that_can_be_exact_stay_exact(step):
    """A low-bit layer that runs as floats has many sums right on a threshold."""
    b = NumberSketch()
    weights = step * b.random.integers(-127, 128, (64, 64, 3, 3))
    model = b.build(b.conv(b.input((64, 16, 16)), weights, padding=1))
    inputs = b.random.integers(-1, 2, (2, 64, 16, 16)).astype(np.float32)
    expected = model.compile("reference")(inputs)
    np.testing.assert_array_equal(model.compile("cpu", 1)(inputs), expected)
