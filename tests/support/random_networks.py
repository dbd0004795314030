"""Seeded SBNN architectures with odd sizes and every option."""

import random
from dataclasses import replace

import numpy as np

from benchmarks.networks import SeededNetwork, seeded_network
from popcnn import ModelError
from popcnn.formats.sbnn.architecture import Architecture, Conv, Dense, Output
from tests.support.cases import Case

CHANNELS = (1, 3, 8, 17, 32, 33, 48, 64, 64, 96, 128, 128, 130, 256)


def random_sbnn(seed):
    return Case(random_seeded_network(seed).model, seed)


def random_seeded_network(seed):
    """Each threshold is near a sum that occurs, so bits stay mixed and some sums tie."""
    network = seeded_network(random_architecture(seed), seed)
    generator = np.random.default_rng(seed)
    floats = Case(network.model, seed).floats(2)
    arrays = list(network.arrays)
    for index, layer in enumerate(network.architecture.layers[:-1]):
        name = f"{layer.name}.total" if layer.shortcut else f"{layer.name}.sums"
        sums = network.model.compile("reference").trace(*floats, layers=[name])[name]
        # High thresholds before a pool, whose OR would otherwise give nearly all +1.
        middle = 0.5 ** (1 / layer.pool.taps) if layer.pool else 0.5
        arrays[index] = replace(
            arrays[index], vectors={"thresholds": levels_among(sums, generator, middle)}
        )
        network = SeededNetwork(network.architecture, tuple(arrays))
    return network


def levels_among(values, generator, quantile=0.5):
    """For each channel, one of its values near `quantile`, or that value plus or less a half."""
    ordered = np.sort(np.moveaxis(values, 1, 0).reshape(values.shape[1], -1), axis=1)
    channels, count = ordered.shape
    ranks = ((quantile + generator.uniform(-0.1, 0.1, channels)) * count).astype(int)
    levels = ordered[np.arange(channels), ranks.clip(0, count - 1)]
    return (levels + generator.choice([0, 0, 0.5, -0.5], channels)).astype(np.float32)


def random_architecture(seed):
    draw = random.Random(seed)
    shape = (draw.choice((1, 2, 3, 3, 3, 4, 5)), draw.randint(5, 26), draw.randint(5, 26))
    output = Output(draw.choice((1, 2, 10, 37, 130)), scale_bias=draw.random() < 0.7)
    convs = []
    wanted = draw.choice((0, 1, 2, 3, 3, 4, 4, 5))
    while len(convs) < wanted:
        # A shortcut fits few geometries, so one that is wanted gets several tries.
        adds = any(conv.save_shortcut for conv in convs) and draw.random() < 0.8
        for _ in range(8):
            conv = _random_conv(draw, adds)
            try:
                Architecture(shape, (*convs, conv, output))
            except ModelError:
                continue
            convs.append(conv)
            break
    hidden = [Dense(draw.choice(CHANNELS[2:])) for _ in range(draw.randint(0, 2))]
    return Architecture(shape, (*convs, *hidden, output))


def _random_conv(draw, adds):
    def pair(*usual, largest):
        if draw.random() < 0.7:
            return (draw.choice(usual),) * 2
        return draw.randint(1, largest), draw.randint(1, largest)

    return Conv(
        channels=draw.choice(CHANNELS),
        kernel=pair(1, 3, 3, 3, 5, largest=5),
        stride=pair(1, 1, 1, 2, largest=3),
        padding=draw.choice(("same", "same", "valid")),
        pool=pair(2, largest=3) if draw.random() < 0.35 else None,
        save_shortcut=draw.random() < 0.6,
        add_shortcut=adds,
        shortcut_channels=draw.choice((None, None, 1, 3, 33, 48)) if adds else None,
        shortcut_pool=draw.choice((None, None, True, False)) if adds else None,
    )
