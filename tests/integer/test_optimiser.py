"""What moves between steps: the weights, the rate and the lagging exponents."""

import numpy as np
import pytest
import torch

from benchmarks.integer.twin import TwinTrainer
from popcnn.integer import Recipe
from popcnn.integer import reference as formulas
from popcnn.integer.numbers import INT32
from popcnn.integer.reference import Fixed, next_target
from tests.integer import cases


@pytest.mark.parametrize("decays", [False, True])
def test_descent_follows_pytorch(decays):
    random, recipe = np.random.default_rng(0), Recipe(steps=40, batch=7)
    master, momentum = random.integers(-(2**24), 2**24, 50), np.zeros(50, int)
    weights = torch.tensor(master, dtype=torch.float64)
    optimiser = torch.optim.SGD([weights], momentum=0.9, weight_decay=decays / 2000)
    for step in range(recipe.steps):
        total = Fixed(random.integers(-(2**30), 2**30, 50), 33)
        master, momentum = formulas.descend(master, momentum, total, recipe, step, decays)
        weights.grad = torch.tensor(total.q / 2**9 / 7)
        optimiser.param_groups[0]["lr"] = 1 / int(10 * 40 / (40 - step) + 0.5)
        optimiser.step()
    # Four half units a step build up tenfold in the momentum, of which a step takes a tenth or
    # less, and rounds once more.
    np.testing.assert_allclose(master, weights.numpy(), 0, 2.5 * recipe.steps)


def test_the_rate_falls_in_a_line_and_stays_in_32_bits():
    steps = (0, 100, 500, 999)
    assert [formulas.learning_divisor(Recipe(1000), x) for x in steps] == [10, 11, 20, 10_000]
    assert formulas.learning_divisor(Recipe(INT32), INT32 - 1) == INT32


def test_masters_and_momenta_saturate():
    ends, total = np.array([INT32, -INT32]), Fixed(np.array([-(2**40), 2**40]), -50)
    master, momentum = formulas.descend(ends, -ends, total, Recipe(1, 1, rate=1), 0, True)
    assert (master.tolist(), momentum.tolist()) == ([INT32, -INT32], [-INT32, INT32])


@pytest.mark.parametrize(
    ("peak", "change"),
    [(0, 1), (509, 1), (510, 0), (1019, 0), (1020, -1), (-1020, -1), (2**30, -1)],
)
def test_a_lagging_target_moves_when_the_peak_is_larger_or_smaller(peak, change):
    assert next_target(Fixed(np.array([peak]), 10), 127, 7) == 7 + change


def test_lagging_starts_from_the_data_and_then_uses_its_targets():
    exact, lagging = (
        cases.trainer(cases.residual(), "reference", exponents=x) for x in ("exact", "lagging")
    )
    exact.train(1), lagging.train(1)
    first = lagging.state()
    np.testing.assert_equal({name: first[name] for name in exact.state()}, exact.state())
    lagging.train(1)
    second, sites = lagging.state(), [x.removesuffix("target") for x in first if "target" in x]
    assert all(second[x + "exponent"] == first[x + "target"] for x in sites)
    assert {int((second[x + "target"] - first[x + "target"])[0]) for x in sites} == {-1, 0, 1}


def test_int8_weights_keep_updates_far_below_their_unit():
    """Rounded to the nearest, none of them would move."""
    moves = []
    for weights in ("int32", "int8"):
        trainer = cases.trainer(cases.flat(), "reference", rate=500, weights=weights)
        start = trainer.state()
        trainer.train(1)
        moves.append(trainer.state()["1.weight"].astype(int) - start["1.weight"])
    wanted, found = moves[0] * 2.0 ** (start["1.weight.exponent"] - 24), moves[1]
    assert abs(wanted).max() < 0.5
    expected = abs(wanted).sum()  # moves in the right direction, whose count is Poisson's
    assert abs((found * np.sign(wanted)).sum() - expected) < 4 * expected**0.5 < expected


def test_the_float_twin_takes_the_same_batches_and_the_same_path():
    network = cases.residual()
    trainer = cases.trainer(network, "reference", steps=7, batch=32, images=100, rate=50)
    feed, start = trainer._feed, trainer.state()
    twin = TwinTrainer(network, feed, "cpu", torch.channels_last)
    for step in range(7):
        expected = feed.batch(step, feed.order(step // feed.epoch_steps))
        np.testing.assert_equal([x.numpy() for x in twin.batch()], list(expected))
        twin.take_step()
    trainer.train()
    for site, x in twin.twin.owned.items():
        end = trainer.state()[site.name()].ravel()
        floats = (x.movedim(1, -1) if x.ndim == 4 else x).detach().flatten().numpy() * 2**24
        moved = np.linalg.norm(end - start[site.name()].ravel())
        assert np.linalg.norm(end - floats) < 0.26 * moved  # as for one step's gradients
