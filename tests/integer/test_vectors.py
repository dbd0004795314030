"""Worked examples of each formula. They pin the arithmetic that saved runs depend on."""

import numpy as np
import pytest

from popcnn.integer import Recipe, draws
from popcnn.integer import reference as formulas
from popcnn.integer.reference import (
    Fixed,
    divide,
    requantise,
    round_nearest,
    round_stochastic,
)


def column(values, s):
    """One channel of a batch."""
    return Fixed(np.reshape(values, (-1, 1, 1, 1)), s)


def plain(x):
    return x.q.ravel().tolist(), x.s


def test_requantising_rounds_ties_up_and_saturates():
    x = column([1000, -1000, 12, -12, 4, -4, 1023], 10)
    assert plain(requantise(x)) == ([125, -125, 2, -1, 1, 0, 127], 7)


@pytest.mark.parametrize("values", [[0, 0], [127, -127]])
def test_what_fits_is_left_alone(values):
    assert plain(requantise(column(values, 3))) == (values, 3)


def test_rounding_follows_its_definition_at_every_shift():
    values = [0, 1, -1, 5, -6, 12, -12, 2**31 - 1, 1 - 2**31, 2**61, -(2**61)]
    for k in range(1, 80):
        expected = [v + 2 ** (k - 1) >> k for v in values]
        assert round_nearest(np.array(values), k).tolist() == expected
        for r in (0, 0x9153A1DE, 2**32 - 1):
            short = min(k, 32)
            expected = [(v >> k - short) + (r >> 32 - short) >> short for v in values]
            assert round_stochastic(np.array(values), k, np.full(11, r)).tolist() == expected
    assert round_nearest(np.array([3, -3]), -4).tolist() == [48, -48]
    assert divide(np.array([-7, -6, -2, 2, 5, 6]), 4).tolist() == [-2, -1, 0, 1, 1, 2]


def test_counter_draws():
    key = draws.key(seed=1, step=0, site=1)
    drawn = draws.counter_draws(key, 4)
    assert key == 0x448016D4
    assert drawn.tolist() == [0xE9C57988, 0x20F00852, 0x9153A1DE, 0x608A8F6B]
    assert round_stochastic(np.array([1001, -1001, 12, -12]), 3, drawn).tolist() == [
        126,
        -125,
        2,
        -2,
    ]


def test_the_lfsr_visits_every_state_but_zero():
    states = draws.lfsr_draws(0, 510) >> 24
    assert states[:9].tolist() == [255, 254, 252, 248, 240, 225, 194, 133, 11]
    assert sorted(states[:255]) == list(range(1, 256))
    assert states[255:].tolist() == states[:255].tolist()


def test_the_lfsr_jumps_without_wrapping_its_key():
    assert (draws.lfsr_draws(2**32 - 1, 3) + 1 >> 24).tolist() == [255, 254, 252]


def test_scale_and_bias():
    gamma, beta = np.array([25165824]), np.array([-4194304])
    x8, gamma8 = requantise(column([300, -200, 77, 5], 8)), requantise(Fixed(gamma, 24))
    assert (plain(x8), plain(gamma8)) == (([75, -50, 19, 1], 6), ([96], 6))
    y = formulas.add_bias(formulas.multiply(x8, gamma8), Fixed(beta, 24))
    assert plain(y) == ([6176, -5824, 800, -928], 12)

    g8 = column([10, -20, 30, 4], 9)
    total = formulas.channel_sums(formulas.multiply(g8, x8))
    assert plain(formulas.multiply(g8, gamma8)) == ([960, -1920, 2880, 384], 15)
    assert (plain(total), plain(formulas.channel_sums(g8))) == (([2324], 15), ([24], 9))

    start, recipe = (gamma, np.zeros(1, int)), Recipe(steps=1, batch=4)
    assert formulas.descend(*start, total, recipe, 0, decays=False)[1] == 297472
    gamma, momentum = formulas.descend(*start, total, recipe, 0, decays=True)
    assert (gamma, momentum) == (25134818, 310055)
    assert plain(requantise(Fixed(gamma, 24))) == ([96], 6)


def test_an_add_aligns_each_operand():
    a, b = column([100, -7], 4), column([3, 5], 2)
    assert plain(formulas.add(a, b)) == plain(formulas.add(b, a)) == ([112, 13], 4)


def test_an_add_gives_up_bits_only_to_fit():
    total = formulas.add(column([100, -7], 0), column([384, -384], 30))
    assert plain(total) == ([(100 << 22) + 2, (-7 << 22) - 1], 22)


def test_batch_norm():
    z = column([10, 20, 30, 60], 4)
    statistics = formulas.Statistics.of(z)
    assert (statistics.mean.q, statistics.variance.q) == (30, 350)
    assert statistics.reciprocal.q == 57313992
    y = formulas.normalise(z, statistics)
    assert plain(y) == ([-4373, -2186, 0, 6559], 12)
    assert plain(requantise(y)) == ([-68, -34, 0, 102], 6)

    centred = formulas.centre_gradient(column([8, 0, 0, 0], 5), requantise(y))
    assert centred.q.ravel().tolist() == [958, -801, -512, 355]
    assert formulas.multiply(centred, statistics.reciprocal).s == 5 + 38 - 4

    running = statistics.fold_into(np.array([0]), np.array([2**32]))
    assert running == (30 << 12 - 3, (7 << 32 - 3) + (350 << 24 - 3))


def test_softmax():
    logits = Fixed(np.reshape([32, 16, 0], (1, 1, 1, 3)), 4)
    assert plain(formulas.cross_entropy(logits, np.array([0]))[0]) == ([-21937, 16052, 5885], 16)
