"""Integer tensors hold whole numbers, remainders are exact, and long sums stay accurate."""

import numpy as np
import pytest
from onnx import TensorProto

from popcnn import ModelError
from tests.formats.onnx.graphs import Sketch, imported, runtime_outputs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def seen_as_floats(write, x):
    """An integer output would be truncated, and so hide a fraction."""
    s = Sketch(19)
    proto = s.model(s.Cast(write(s, s.input(*x.shape, dtype=x.dtype)), to=TensorProto.FLOAT))
    return proto, imported(proto).compile("reference")(x)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize(
    ("size", "settings", "error"),
    [(12, {}, 0), (7, {}, 1), (4, {"antialias": 1}, 1)],
)
def test_a_linear_resize_of_integers(dtype, size, settings, error):
    x = np.random.default_rng(0).integers(0, 256, (1, 3, 6, 6)).astype(dtype)
    if settings:
        x &= 127  # ONNX Runtime's filter turns negative int8 results into 0
    write = lambda s, x: s.Resize(x, "", "", [1, 3, size, size], mode="linear", **settings)  # noqa: E731
    proto, y = seen_as_floats(write, x)
    assert not (y % 1).any()
    assert np.abs(y - runtime_outputs(proto, x)[0]).max() <= error


def test_a_resize_keeps_even_areas_and_the_range_of_bytes():
    x = np.arange(256, dtype=np.uint8).reshape(1, 256, 1, 1).repeat(3, 2).repeat(3, 3)
    _, y = seen_as_floats(lambda s, x: s.Resize(x, "", "", [1, 256, 7, 11], mode="linear"), x)
    assert (y == x[:, :, :1, :1]).all()
    edge = np.uint8([[0, 0, 255, 255]])
    _, y = seen_as_floats(lambda s, x: s.Resize(x, "", "", [1, 8], mode="cubic"), edge)
    assert y.tolist() == [[0, 0, 0, 58, 197, 255, 255, 255]]


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda s, x: s.Shrink(x, bias=0.5, lambd=1.0), [-6, 0, 2]),
        (lambda s, x: s.Gemm(x, np.eye(3, dtype=np.int32), alpha=0.5), [-3, 0, 1]),
        (lambda s, x: s.Div(x, np.int32(2)), [-3, 0, 1]),
        (lambda s, x: s.Pow(x, -1.0), [0, 1, 0]),
        (lambda s, x: s.ReduceMean(s.Add(x, np.int32([0, 0, -1])), [1]), [-1]),
        (lambda s, x: s.ReduceL2(x, [1]), [7]),
    ],
)
def test_fractions_are_dropped(write, expected):
    assert seen_as_floats(write, np.int32([[-7, 1, 3]]))[1].tolist() == [expected]


@pytest.mark.parametrize("op_type", ["Sigmoid", "Sqrt", "Mean", "GlobalAveragePool", "Softmax"])
def test_an_operator_for_floats_refuses_integers(op_type):
    with pytest.raises(ModelError, match=f"{op_type}.*uint8.*Cast to float"):
        seen_as_floats(lambda s, x: getattr(s, op_type)(x), np.ones((1, 2, 3), np.uint8))


def dividends():
    random = np.random.default_rng(0)
    anything = random.integers(0, 2**32, 64, np.uint32).view(np.float32)
    edges = [0, np.inf, np.nan, np.finfo(np.float32).max]
    return np.float32([[*np.arange(-32, 32) / 2, *anything, *edges]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("divisor", [-0.1, 4.0])
def test_a_remainder_by_a_constant(device, divisor):
    s, x = Sketch(), dividends()
    y = imported(s.model(s.Mod(s.input(*x.shape), divisor, fmod=1))).compile(device)(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y, np.fmod(x, np.float32(divisor)))


def test_a_remainder_by_an_input():
    s, x = Sketch(), dividends()
    proto = s.model(s.Mod(s.input(*x.shape), s.input(*x.shape), fmod=1))
    divisors = np.roll(x, 40)
    with np.errstate(invalid="ignore"):
        expected = np.fmod(x, divisors)
    np.testing.assert_array_equal(imported(proto).compile("reference")(x, divisors), expected)


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


LENGTH = 60_001
LONG = {
    "sum": (lambda s, x: s.ReduceSum(x, [1, 2]), lambda x: x.sum()),
    "norm": (lambda s, x: s.ReduceL2(x, [2]), lambda x: np.linalg.norm(x, axis=2)),
    "global pool": (lambda s, x: s.GlobalAveragePool(x), lambda x: x.mean(2)),
    "wide pool": (
        lambda s, x: s.AveragePool(x, kernel_shape=[LENGTH - 1]),
        lambda x: np.stack([x[..., :-1].mean(2), x[..., 1:].mean(2)], 2),
    ),
    "instance norm": (
        lambda s, x: s.InstanceNormalization(x, np.float32([1, 1]), np.float32([0, 0])),
        standardised,
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LONG)
def test_a_long_reduction(name, device):
    s, (write, exact) = Sketch(), LONG[name]
    x = s.normal(1, 2, LENGTH) + 10
    y = imported(s.model(write(s, s.input("N", 2, LENGTH)))).compile(device)(x)
    expected = np.ravel(exact(x.astype(np.float64)))
    assert np.abs(y.ravel() - expected).max() <= 8e-7 * max(np.abs(expected).max(), 10)
