import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu.kernels import elementwise as cpu
from popcnn.backends.cuda.codegen import epilogue as cuda
from popcnn.graph import expressions
from popcnn.graph import operations as ops
from popcnn.graph.expressions import call
from popcnn.graph.monotone import exact_slopes, is_monotone
from popcnn.graph.operations.elementwise import ACTIVATIONS, ARITHMETIC
from tests.support.number_cases import NumberSketch

SIGNS = np.array([2, 0, -0.5], np.float32)
UNARY = [
    *map(ops.Activation, ACTIVATIONS),
    *(ops.WithConstant(name, SIGNS, first) for name in ARITHMETIC for first in (False, True)),
    *map(ops.Leaky, (SIGNS, abs(SIGNS), np.full(3, 0.1, np.float32))),
    ops.Affine(SIGNS, SIGNS[::-1]),
    ops.Normalize(SIGNS[::-1], SIGNS),
    ops.Clip(-1.0, 2.0),
]
X = np.linspace(-30, 30, 2401, dtype=np.float32)[:, None].repeat(3, axis=1)


def results(operation, x=X):
    with np.errstate(all="ignore"):
        return operation.evaluate([x], None).astype(np.float32)


def test_every_back_end_has_every_primitive():
    assert cpu.PRIMITIVES.keys() == cuda.PRIMITIVES.keys() == expressions.PRIMITIVES.keys()


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("sigmoid", lambda x: 0.5 + np.tanh(x / 2) / 2),
        ("swish", lambda x: x * np.exp(-np.logaddexp(0, -x))),
        ("mish", lambda x: x * np.tanh(np.log1p(np.exp(x)))),
        ("ceil", np.ceil),
    ],
)
def test_activations_are_their_textbook_formulas(name, formula):
    np.testing.assert_allclose(results(ops.Activation(name)), formula(X.astype(float)), 2e-7, 1e-15)


def test_slopes_and_ranges_hold_for_every_operation():
    for operation in UNARY:
        slopes = expressions.slopes(operation.expression)
        with np.errstate(invalid="ignore"):
            steps = np.sign(np.diff(results(operation), axis=0))
        assert ((steps == 0) | (steps == slopes) | np.isnan(slopes)).all(), operation
        for ends in ((-30, 30), (-3, -1), (0.5, 7)):
            low, high = expressions.value_range(operation.expression, [ends])
            y = results(operation, X.clip(*ends))
            inside = (low.astype(np.float32) <= y) & (y <= high.astype(np.float32))
            assert (inside | ~np.isfinite(low) | ~np.isfinite(high)).all(), operation


def test_which_operations_keep_order():
    rising = {name for name in ACTIVATIONS if is_monotone(ops.Activation(name))}
    assert set(ACTIVATIONS) - rising == {"swish", "mish", "abs", "sqrt", "log", "sin", "cos"}
    np.testing.assert_array_equal(exact_slopes(ops.Affine(SIGNS, SIGNS)), [1, 0, -1])
    assert exact_slopes(ops.Activation("tanh")) is None  # devices round it differently
    assert is_monotone(ops.Leaky(abs(SIGNS))) and not is_monotone(ops.Leaky(SIGNS))
    assert exact_slopes(ops.Leaky(abs(SIGNS))) is None  # infinity times 0 is NaN


def test_one_definition_adds_an_activation(monkeypatch, tmp_path):
    """The example of docs/architecture.md."""
    monkeypatch.setitem(ACTIVATIONS, "softsign", lambda x: x / (call("abs", x) + 1))
    b = NumberSketch()
    b.build(b.raw(ops.Activation("softsign"), b.input((3,)))).save(tmp_path / "new.popcnn")
    for device in ("reference", "auto"):
        engine = popcnn.load(tmp_path / "new.popcnn").compile(device)
        np.testing.assert_array_equal(engine(X), X / (abs(X) + 1))
