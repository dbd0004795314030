"""Whole runs: that they learn, what they keep, and that the lowering matches the reference."""

import numpy as np
import pytest

from benchmarks.integer.memory import saved_by_popcnn, saved_by_pytorch
from popcnn import integer
from tests.integer import cases
from tests.integer.interpreter import Interpreter

EACH_RECIPE = pytest.mark.parametrize(
    "options", [{}, cases.EVERY_OPTION], ids=["defaults", "every option"]
)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    cases.on_machine(monkeypatch, Interpreter())


def stripes(count, seed):
    """Noisy, in three directions and of any phase, so no linear model tells them apart."""
    random, (rows, columns) = np.random.default_rng(seed), np.indices((6, 6))
    classes, phases = random.integers(3, size=count), random.uniform(0, 7, (count, 1, 1))
    waves = np.sin(2 * np.array([rows, columns, rows + columns])[classes] + phases)
    return np.uint8(128 + 60 * waves + random.uniform(-60, 60, waves.shape)), classes


def small():
    net = integer.Network((1, 6, 6))
    x = net.relu(net.scale(net.batch_norm(net.conv(net.input, 6))))
    net.dense(net.mean_pool(net.relu(net.add(net.conv(x, 6, 1), x))), 3)
    return net


@EACH_RECIPE
def test_a_small_network_learns(options):
    recipe, (pixels, classes) = integer.Recipe(80, 16, **options), stripes(200, 1)
    trainer = integer.Trainer(small(), *stripes(400, 0), recipe, "reference")
    first, _, last = trainer.train(5), trainer.train(65), trainer.train()
    assert last < first / 5
    assert np.mean(trainer.predict(pixels) == classes) > 0.95


@EACH_RECIPE
def test_a_prediction_does_not_depend_on_its_batch(options):
    trainer = cases.trainer(small(), "reference", **options)
    trainer.train()
    pixels = np.uint8([*stripes(5, 0)[0], *(np.full((6, 6), x) for x in (0, 128, 255))])
    before, alone = trainer.state(), [trainer.logits(image[None])[0] for image in pixels]
    np.testing.assert_array_equal(trainer.logits(pixels), alone)
    np.testing.assert_equal(trainer.state(), before)


@pytest.mark.parametrize("exponents", ["exact", "lagging"])
def test_resnet20_saves_at_most_half_of_float32s_activations(exponents):
    network, batch = integer.build("resnet20", 10, (3, 32, 32)), 128
    trainer = cases.trainer(network, "cpu", batch=batch, images=batch, exponents=exponents)
    floats = saved_by_pytorch(network, 8) * batch // 8
    assert floats / 4 < saved_by_popcnn(trainer) <= floats / 2


@EACH_RECIPE
@pytest.mark.parametrize("name", cases.NETWORKS)
def test_awkward_networks_match_the_reference(name, options):
    cases.assert_matches_reference(cases.NETWORKS[name](), "cpu", **options)


@pytest.mark.parametrize("seed", range(16))
def test_random_networks_match_the_reference(seed):
    cases.assert_matches_reference(cases.random_network(seed), "cpu", **cases.random_options(seed))


def assert_same_steps(trainers, steps, pixels):
    for _ in range(steps):
        assert trainers[0].train(1) == trainers[1].train(1)
        np.testing.assert_equal(*(x.state() for x in trainers))
    np.testing.assert_equal(*(x.logits(pixels) for x in trainers))


@EACH_RECIPE
@pytest.mark.parametrize(("grey", "batch"), [(128, 2), (0, 1)])
def test_blank_images_and_a_diverging_run_match_the_reference(grey, batch, options):
    """Variances are zero, and so are whole tensors."""
    recipe = integer.Recipe(1000, batch, rate=1, momentum=99, **options)
    examples = np.full((3, 6, 6), grey, np.uint8), np.arange(3)
    trainers = [integer.Trainer(small(), *examples, recipe, x) for x in ("reference", "cpu")]
    assert_same_steps(trainers, 4, stripes(2, 0)[0])


@EACH_RECIPE
def test_extreme_states_match_the_reference(options):
    """What long runs may reach: saturated or vanished weights, dead ReLUs, far-off targets."""
    random = np.random.default_rng(0)
    trainers = [cases.trainer(small(), x, 100, 2, rate=1, **options) for x in ("reference", "cpu")]
    start = trainers[0].train(1) and trainers[0].state()
    for _ in range(12):
        state = dict(start)
        for name, x in start.items():
            if random.random() > 0.3:
                continue
            if name.endswith("target"):
                state[name] = np.minimum(
                    x + np.int32(random.integers(-40, 41)), 24 if "input" in name else 60
                )
            elif name.endswith(("weight", "bias", "momentum")):
                signs = random.integers(-1, 2, x.shape if random.integers(2) else 1)
                size = np.iinfo(x.dtype).max if random.integers(2) else 1
                state[name] = np.full_like(x, signs * size)
        for trainer in trainers:
            trainer._set_state(state)
        assert_same_steps(trainers, 1, stripes(2, 0)[0])
