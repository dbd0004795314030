"""The reference, against PyTorch and against values worked out by hand."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import popcnn


def apply(make, *arrays):
    b = popcnn.Builder()
    arrays = [np.asarray(x, np.float32) for x in arrays]
    model = b.build(make(b, *(b.input(x.shape[1:]) for x in arrays)))
    return model.compile("reference")(*arrays)


def signs(x):
    return torch.tensor(np.where(x >= 0, 1.0, -1.0))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_convolution(seed, binary):
    random = np.random.default_rng(seed)
    size, stride = random.integers(1, 6, 2), random.integers(1, 4, 2).tolist()
    top, left, bottom, right = padding = random.integers(0, [*size, *size]).tolist()
    x, weights = random.integers(-99, 99, (2, 3, 9, 7)) / 64, random.integers(-2, 2, (5, 3, *size))

    def make(b, x):
        return b.binary_conv(b.sign(x) if binary else x, weights, stride=stride, padding=padding)

    padded = functional.pad(signs(x) if binary else torch.tensor(x), (left, right, top, bottom))
    result = apply(make, x)
    assert result.dtype == (np.int32 if binary else np.float32)
    np.testing.assert_array_equal(result, functional.conv2d(padded, signs(weights), stride=stride))


def test_a_dense_layer_flattens_channels_first():
    random = np.random.default_rng(0)
    x, weights = random.integers(-99, 99, (2, 4, 3, 3)) / 64, random.normal(size=(5, 36))
    result = apply(lambda b, x: b.binary_dense(x, weights), x)
    np.testing.assert_array_equal(result, x.reshape(2, 36) @ signs(weights).numpy().T)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_max_pool(ceil_mode):
    x = np.random.default_rng(0).normal(-3, size=(2, 2, 7, 10)).astype(np.float32)
    for size, stride in itertools.product([1, 2, 3, (4, 2), 7], [None, 1, 2, (3, 5)]):
        b = popcnn.Builder()
        pooled = b.max_pool(b.input(x.shape[1:]), size, stride=stride, ceil_mode=ceil_mode)
        expected = functional.max_pool2d(torch.tensor(x), size, stride, ceil_mode=ceil_mode)
        np.testing.assert_array_equal(b.build(pooled).compile("reference")(x), expected)


def test_a_tie_is_positive_and_nan_is_negative():
    x = [[0.0, -0.0, np.nan, 0.5, 0.49, np.inf, -np.inf]]
    bits = apply(lambda b, x: b.sign(x, [0, 0, -np.inf, 0.5, 0.5, np.inf, -np.inf]), x)
    assert bits.tolist() == [[1, 1, -1, 1, -1, 1, 1]]


def test_affine_rounds_the_product_before_it_adds():
    near_one = 1 + 2**-12  # its square is 1 + 2**-11 + 2**-24, and float32 drops the last term
    assert apply(lambda b, x: b.affine(x, near_one, -1), [[near_one]]).item() == 2**-11


def test_add_takes_the_first_channels():
    total = apply(lambda b, x, y: b.add(x, y, channels=2), [[1, 2, 3]], [[10, 20, 30, 40]])
    assert total.tolist() == [[11, 22, 3]]


def test_truncate_goes_toward_zero_and_saturates():
    integers = apply(lambda b, x: b.truncate(x), [[1.9, -1.9, np.nan, np.inf, -1e30]])
    assert integers.tolist() == [[1, -1, 0, 2**24, -(2**24)]]


def test_pixels_are_normalised_by_channel():
    b = popcnn.Builder()
    model = b.build(b.affine(b.input((2, 1, 2)))).with_preprocessing(mean=[1, 2], scale=[2, -1])
    floats = model.compile("reference")(np.uint8([[[[0, 10], [255, 20]]]]))
    assert floats.tolist() == [[[[-2, 508]], [[-8, -18]]]]
