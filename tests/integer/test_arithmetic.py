"""The lowering's arithmetic against the reference's, at the ends of its ranges."""

import math

import numpy as np
import pytest

from popcnn.integer import reference
from popcnn.integer.lowering import arithmetic
from popcnn.integer.numbers import ADD_LIMIT, CEILING, INT8, INT16, INT32
from popcnn.integer.program.fusion import Domain, Recorder, assemble
from popcnn.integer.program.kernel import Level
from popcnn.integer.program.values import Buffer, Region, table
from tests.integer.interpreter import run_kernel

SHIFTS = np.array([-1000, *range(-66, 100), 1000], np.int32)
WIDTHS = [("int32", 2**30 - 1), ("int32", INT32), ("int64", CEILING)]


def edges(bound, dtype):
    """Each power of two and its neighbours, ties among them, and some values at random."""
    near = [(m << bit) + step for bit in range(62) for m in (1, 3) for step in (-1, 0, 1)]
    values = [min(x, bound) for x in near] + np.random.default_rng(0).integers(
        bound, size=12
    ).tolist()
    return np.array(values + [-x for x in values], dtype)


def lowered(function, *operands):
    """Runs it on each element of the arrays, which broadcast together."""
    arrays = np.broadcast_arrays(*operands)
    count, recorder = arrays[0].size, Recorder()
    value = function(*(table(x.ravel()).load(Level.ELEMENT) for x in arrays))
    result, found = Buffer(Region.OUTER, "int64", count), np.zeros(count, np.int64)
    recorder.store(result, value.cast(64), Level.ELEMENT, Domain(1, count))
    ((use,),) = assemble(recorder)
    run_kernel(use.kernel, [found if x is result else x.content for x in use.buffers])
    return found.reshape(arrays[0].shape)


def assert_at_every_shift(function, expected, values, *others, shifts=SHIFTS):
    found = lowered(function, values, shifts[:, None], *others)
    for row, k in zip(found, shifts.tolist(), strict=True):
        np.testing.assert_array_equal(row, expected(values.astype(np.int64), k), f"shift {k}")


@pytest.mark.parametrize(("dtype", "bound"), WIDTHS)
def test_rounding_to_the_nearest(dtype, bound):
    assert_at_every_shift(
        lambda x, k: arithmetic.shift_nearest(x, k, bound),
        lambda x, k: reference.round_nearest(x, max(k, 0)),
        edges(bound, dtype),
    )


@pytest.mark.parametrize(("dtype", "bound"), WIDTHS[1:])
def test_rounding_either_way_in_64_bits(dtype, bound):
    assert_at_every_shift(arithmetic.round_wide, reference.round_nearest, edges(bound, dtype))


@pytest.mark.parametrize("limit", [INT8, INT16, ADD_LIMIT])
@pytest.mark.parametrize(("dtype", "bound"), WIDTHS[1:])
def test_requantising_to_a_given_exponent(dtype, bound, limit):
    def requantise(x, k):
        return arithmetic.shift_left_saturating(arithmetic.shift_nearest(x, k, bound), k, limit)

    assert_at_every_shift(
        requantise,
        lambda x, k: reference.requantise(reference.Fixed(x, k), limit, 0).q,
        edges(bound, dtype),
    )


@pytest.mark.parametrize("is_short", [False, True])
@pytest.mark.parametrize(("dtype", "bound"), WIDTHS[1:])
def test_stochastic_rounding(dtype, bound, is_short):
    values = edges(bound, dtype)
    for draw in (0, 1, 2**31 - 1, 2**31, 0x9153A1DE, 2**32 - 1):
        draws = np.full(len(values), draw)
        assert_at_every_shift(
            lambda x, k, r: arithmetic.shift_stochastic(x, k, r, is_short),
            lambda x, k, draws=draws: reference.round_stochastic(x, max(k, 0), draws),
            values,
            draws.astype(np.int32),
            shifts=SHIFTS[SHIFTS <= 32] if is_short else SHIFTS,
        )


@pytest.mark.parametrize(("dtype", "bound"), WIDTHS[1:])
def test_division(dtype, bound):
    values, divisors = edges(bound, dtype), [1, 2, 3, 10, 49, 2000, 2**20, 2**30 + 1, INT32]
    found = lowered(arithmetic.divide, values, np.int32(divisors)[:, None])
    expected = [reference.divide(values.astype(np.int64), n) for n in divisors]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("bits", [24, 31])
def test_square_roots(bits):
    roots = abs(edges(2**bits - 1, "int64"))
    values = np.array([np.maximum(roots**2 - 1, 0), roots**2, roots**2 + 2 * roots])
    found = lowered(lambda x: arithmetic.square_root(x, bits), values)
    np.testing.assert_array_equal(found, np.vectorize(math.isqrt)(values))
