"""Indices that are computed at run time, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from popcnn import ModelError
from tests.formats.onnx.graphs import Sketch, as_list, assert_as_runtime, imported, runtime_outputs

WILD = np.int64([[5, -6, 2**40, -(2**40), 2, -1]])


def indices(s, length, *shape):
    return s.random.integers(-length, length, shape)


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_elements_of_a_batch(axis):
    s, shape = Sketch(), [3, 3, 2, 4]
    x, places = s.input("n", 4, 3, 5), s.input("n", *shape[1:], dtype=np.int64)
    taken = s.GatherElements(x, places, axis=axis)
    kinds = ("add", "mul", "max", "min")
    scatters = [s.ScatterElements(x, places, s.Neg(taken), axis=axis, reduction=k) for k in kinds]
    inputs = s.normal(3, 4, 3, 5), indices(s, (0, 4, 3, 5)[axis], *shape)
    assert_as_runtime(s.model(taken, *scatters), *inputs)


def test_a_constant_table_and_constant_indices_serve_every_image():
    s = Sketch()
    x, places = s.input("n", 4, 3), s.input("n", 5, dtype=np.int64)
    rows = s.GatherND(x, s.Unsqueeze(places, [2]), batch_dims=1)
    table = s.Gather(s.normal(4, 6), places)
    assert_as_runtime(s.model(rows, table), s.normal(3, 4, 3), indices(s, 4, 3, 5), device="cpu")


def test_points_with_repeats_and_negative_indices():
    s = Sketch()
    x, places = s.input(4, 3, 2), s.input(9, 2, dtype=np.int64)
    rows = s.GatherND(x, places)
    sums = s.ScatterND(x, s.Abs(places), rows, reduction="add")
    columns = s.Gather(x, places, axis=1)
    assert_as_runtime(s.model(rows, sums, columns), s.normal(4, 3, 2), indices(s, 2, 9, 2))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_an_index_out_of_range_reads_zero_and_writes_nothing(device):
    s = Sketch()
    x, places = s.input(1, 5), s.input(1, 6, dtype=np.int64)
    taken = s.GatherElements(x, places, axis=1)
    written = s.ScatterElements(x, places, np.full((1, 6), 9, np.float32), axis=1)
    pairs = s.Concat(s.Mul(s.Transpose(places), 0), s.Transpose(places), axis=1)
    points = s.GatherND(s.Concat(x, x, axis=0), pairs)  # 5 is not the second row's first
    engine = imported(s.model(taken, written, points)).compile(device)
    results = [y.ravel().tolist() for y in engine(np.float32([[1, 2, 3, 4, 5]]), WILD)]
    assert results == [[0, 0, 0, 0, 3, 5], [1, 2, 9, 4, 9], [0, 0, 0, 0, 3, 5]]


def test_indices_past_float32_are_refused():
    s = Sketch()
    y = s.GatherElements(s.input(1, 2**24 + 1), s.input(1, 2, dtype=np.int64), axis=1)
    with pytest.raises(ModelError, match="16,777,216 values that run-time indices"):
        imported(s.model(y))


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    [*itertools.product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1))],
)
def test_grid_samples(mode, padding, aligned):
    s = Sketch(20)
    settings = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    y = s.GridSample(s.input("n", 3, 4, 5), s.input("n", 6, 7, 2), **settings)
    assert_as_runtime(s.model(y), s.normal(2, 3, 4, 5), 2 * s.normal(2, 6, 7, 2))


def test_a_constant_grid_and_a_constant_volume():
    s = Sketch(20)
    x = s.input(1, 2, 3, 4, 3)
    results = s.GridSample(x, s.normal(1, 2, 2, 5, 3)), s.GridSample(s.normal(1, 2, 3, 4, 5), x)
    assert_as_runtime(s.model(*results), s.normal(1, 2, 3, 4, 3))


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "storage_order": 1},
        {"kernel_shape": [2, 3], "strides": [2, 2], "dilations": [2, 1], "ceil_mode": 1},
        {"kernel_shape": [3], "strides": [2], "pads": [1, 1]},
        {"kernel_shape": [2, 2, 3], "storage_order": 1},
    ],
)
def test_a_max_pool_gives_the_first_maximum(window):
    s, shape = Sketch(), (2, 3, *(6, 7, 4)[: len(window["kernel_shape"])])
    proto = s.model(*s.MaxPool(s.input(*shape), outputs=2, **window))
    assert_as_runtime(proto, s.normal(*shape).round())


def test_unpooling_keeps_a_symbolic_batch():
    s, window = Sketch(), {"kernel_shape": [2, 2], "strides": [2, 2]}
    y, places = s.MaxPool(s.input("n", 3, 6, 8), outputs=2, **window)
    proto = s.model(s.MaxUnpool(s.Neg(y), places, **window))
    assert_as_runtime(proto, s.normal(3, 3, 6, 8), device="cpu")


def test_unread_indices_of_a_max_pool_cost_nothing():
    s = Sketch()
    y, _ = s.MaxPool(s.input(2, 1, 4096, 4096), outputs=2, kernel_shape=[2, 2])
    assert imported(s.model(y)).input_shapes == ((1, 4096, 4096),)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_sums(exclusive, reverse):
    s = Sketch()
    x, settings = s.input("n", 9, 70, 1), {"exclusive": exclusive, "reverse": reverse}
    sums = [s.CumSum(x, axis, **settings) for axis in (1, -2, 3)]
    assert_as_runtime(s.model(*sums), s.normal(2, 9, 70, 1))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bchw,kc->bkhw", [(2, 6, 4, 3), (5, 6)]),
        ("bmchw, bnmc -> bmhwn", [(2, 2, 3, 4, 2), (2, 5, 2, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (2, 3, 4, 5)]),
        ("bii,bij,jk->bk", [(2, 3, 3), (2, 3, 4), (4, 5)]),
        ("ba,bZ", [(2, 3), (2, 4)]),
        ("biji->b", [(2, 3, 4, 3)]),
        ("i,j,k->kij", [(2,), (3,), (1,)]),
    ],
)
@pytest.mark.parametrize("variables", [1, 3])
def test_einsum(equation, shapes, variables):
    s = Sketch()
    arrays = [s.normal(*shape) for shape in shapes]
    operands = [s.input(*x.shape) for x in arrays[:variables]] + arrays[variables:]
    engine = imported(s.model(s.Einsum(*operands, equation=equation))).compile("reference")
    np.testing.assert_allclose(engine(*arrays[:variables]), np.einsum(equation, *arrays), atol=1e-5)


@pytest.mark.parametrize("equation", ["ab->c", "a->a", "ab->aa", "a.b", "aa", "ab,b"])
def test_a_wrong_equation_is_named(equation):
    s = Sketch()
    with pytest.raises(ModelError, match="its equation"):
        imported(s.model(s.Einsum(s.input(2, 3), equation=equation)))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_sines_of_any_size(device):
    s = Sketch()
    x = s.input(1, 512)
    angles = s.normal(1, 512) * np.float32(np.logspace(-30, 37.5, 512))
    angles[0, :4] = 0, np.pi, np.inf, np.nan
    results = imported(s.model(s.Sin(x), s.Cos(x))).compile(device)(angles)
    with np.errstate(invalid="ignore"):
        expected = [function(angles.astype(np.float64)) for function in (np.sin, np.cos)]
    np.testing.assert_allclose(results, expected, rtol=2e-7)


def test_dynamic_quantization_takes_each_image_alone():
    s = Sketch()
    levels, scale, zero = s.DynamicQuantizeLinear(s.input("n", 3, 5, 6), outputs=3)
    weights = s.random.integers(0, 256, (4, 3, 3, 3), np.uint8)
    sums = s.ConvInteger(levels, weights, zero, np.uint8(120), pads=[1] * 4)
    proto = s.model(s.Mul(s.Cast(sums, to=1), scale))
    x = s.normal(3, 3, 5, 6) * np.float32([1, 0, 9]).reshape(3, 1, 1, 1)
    expected = np.concatenate([runtime_outputs(proto, image[None])[0] for image in x])
    np.testing.assert_allclose(as_list(imported(proto).compile("cpu")(x))[0], expected, rtol=1e-6)
