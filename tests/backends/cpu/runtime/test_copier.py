"""Copies on several threads, of any size and between any addresses."""

import itertools

import numpy as np
import pytest

from popcnn.backends.cpu.runtime.copier import Copier

SIZES = [0, 1, 63, 64, 65, 200, 2**17 - 1, 2**17, 2**17 + 1, 1_000_003]


@pytest.mark.parametrize("threads", [1, 3])
def test_it_writes_just_the_bytes_that_it_was_given(threads, monkeypatch):
    monkeypatch.setattr("popcnn.backends.cpu.runtime.copier.default_threads", lambda: threads)
    copier, source = Copier(), np.random.default_rng(0).integers(1, 256, 2**20, np.uint8)
    for size, past_a_line, start in itertools.product(SIZES, [0, 1, 16, 63], [0, 5]):
        found, expected = np.zeros((2, size + 256), np.uint8)
        at = 64 + -found.ctypes.data % 64 + past_a_line
        expected[at : at + size] = source[start : start + size]
        copier.copy(found.ctypes.data + at, source.ctypes.data + start, size)
        np.testing.assert_array_equal(found, expected)
