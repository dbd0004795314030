"""Small networks of awkward shapes, and their comparison with the reference."""

import numpy as np

from benchmarks.integer.trainers import EVERY_OPTION, assert_matches_reference, trainer  # noqa: F401
from popcnn import integer


def residual():
    net = integer.Network((3, 9, 7))
    x = net.relu(net.scale(net.batch_norm(net.conv(net.input, 5, padding=1))))
    y = net.scale(net.batch_norm(net.conv(x, 5, padding=1)))
    x = net.relu(net.add(y, x))
    y = net.scale(net.batch_norm(net.conv(x, 19, stride=2, padding=1)))
    net.dense(net.mean_pool(net.relu(net.add(y, net.conv(x, 19, 1, stride=2)))), 3)
    return net


def pooled():
    """Batch norm after pools, with no scale; overlapping and padded windows; a dense map."""
    net = integer.Network((1, 13, 12))
    x = net.conv(net.input, 33, (2, 5), stride=(1, 2), padding=(1, 3, 0, 2))
    x = net.batch_norm(net.mean_pool(net.max_pool(x, 3, 2, 1), 2, 1))
    net.dense(net.relu(net.batch_norm(net.max_pool(net.relu(x), 2))), 17)
    return net


def flat():
    net = integer.Network((3, 5, 3))
    x = net.relu(net.dense(net.input, 70))
    net.scale(net.add(net.dense(x, 4), net.dense(net.input, 4)))
    return net


def forked():
    """Layers on the input itself, a fork of three, and a mean too large for one pass."""
    net = integer.Network((2, 9, 10))
    x = net.scale(net.add(net.batch_norm(net.input), net.input))
    x = net.add(net.add(net.batch_norm(x), net.relu(x)), net.add(x, x))
    net.dense(net.mean_pool(net.conv(x, 300, 1)), 2)
    return net


NETWORKS = {make.__name__: make for make in (residual, pooled, flat, forked)}


def random_network(seed):
    random = np.random.default_rng(seed)
    net = integer.Network((int(random.integers(1, 5)), *random.integers(3, 14, 2)))
    made = [net.input]
    for _ in range(random.integers(3, 10)):
        x, kind = made[-1], random.integers(9)
        size = [int(random.integers(1, min(length, 4) + 1)) for length in x.extent]
        stride, padding = random.integers(1, 4, 2), [int(random.integers(n)) for n in size]
        if kind < 2:
            y = net.conv(x, random.choice([1, 7, 16, 24, 32, 40, 64]), size, stride, padding)
        elif kind < 5:
            y = (net.batch_norm, net.scale, net.relu)[kind - 2](x)
        elif kind == 5:
            y = net.max_pool(x, size, stride, padding)
        elif kind == 6:
            y = net.mean_pool(x, size, stride)
        else:
            y = net.add(x, random.choice([other for other in made if other.shape == x.shape]))
        made.append(y)
    net.dense(made[-1], int(random.integers(2, 20)))
    return net


def random_options(seed):
    random = np.random.default_rng([seed, 1])
    options = {name: value for name, value in EVERY_OPTION.items() if random.integers(2)}
    return options | {"shift": seed % 3, "flip": seed % 2, "rate": random.choice([1, 10, 300])}


def on_machine(monkeypatch, machine):
    """Makes the device `cpu` run on it."""
    monkeypatch.setattr("popcnn.integer.trainer.open_machine", lambda device, threads: machine)
