import numpy as np
import pytest

from popcnn import InputError, pack_bits, unpack_bits
from popcnn.graph.weights import Weights


def test_the_first_value_is_the_most_significant_bit():
    values = [1, -1, 0.0, *[-1] * 29, 2.5]
    assert pack_bits(values).tolist() == [0xA000_0000, 0x8000_0000]
    assert pack_bits(values, 64).tolist() == [0xA000_0000_8000_0000]


@pytest.mark.parametrize("word_bits", [32, 64])
@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 64, 130])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unpack_inverts_pack(word_bits, count, axis):
    values = np.moveaxis(np.random.default_rng(0).choice([-1, 1], (count, 2, 3)), 0, axis)
    words = pack_bits(values, word_bits, axis)
    assert (words.itemsize * 8, words.shape[axis]) == (word_bits, -(-count // word_bits))
    np.testing.assert_array_equal(unpack_bits(words, count, axis), values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_bits([1], 16), "32 or 64"),
        (lambda: unpack_bits(np.int32([1])), "uint32 or uint64"),
        (lambda: unpack_bits(np.uint32([1]), 33), "hold 32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_signs_take_one_bit_each():
    positive = np.random.default_rng(0).random((3, 5, 7)) < 0.5
    signs = Weights.of(positive)
    assert signs.data.nbytes == 14
    np.testing.assert_array_equal(signs.values(), np.where(positive, 1, -1))
