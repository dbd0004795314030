"""Integer trainers on seeded random images, and their comparison with the reference."""

import numpy as np

from popcnn import integer

EVERY_OPTION = {"exponents": "lagging", "generator": "lfsr", "weights": "int8"}


def trainer(
    network, device, steps=5, batch=5, images=13, threads=None, distributed=False, **options
):
    random = np.random.default_rng(images)
    pixels = random.integers(0, 256, (images, *network.input.shape), np.uint8)
    classes = random.integers(0, network.layers[-1].channels, images)
    recipe = integer.Recipe(steps, batch, **{"seed": 7, "shift": 1, "flip": True} | options)
    return integer.Trainer(network, pixels, classes, recipe, device, threads, distributed)


def assert_matches_reference(network, device, threads=None, **options):
    """In the whole state after each step, then in an evaluation."""
    expected = trainer(network, "reference", **options)
    found = trainer(network, device, threads=threads, **options)
    while expected.step < expected.recipe.steps:
        expected.train(1), found.train(1)
        wanted, state = expected.state(), found.state()
        differing = [name for name in wanted if not np.array_equal(wanted[name], state[name])]
        assert not differing, f"after step {found.step}"
    shape = (expected.recipe.batch + 2, *network.input.shape)
    pixels = np.random.default_rng(1).integers(0, 256, shape, np.uint8)
    np.testing.assert_array_equal(found.logits(pixels), expected.logits(pixels))
