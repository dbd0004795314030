"""What the GPU benchmark runs: the six networks, and three with awkward shapes."""

from __future__ import annotations

import functools

from benchmarks.networks import SeededNetwork, named_network, seeded_network
from popcnn.formats.sbnn.architecture import Architecture, Conv, Dense, Output

AWKWARD = {
    "96-on-50x38": Architecture(
        (3, 50, 38),
        (
            Conv(96, (3, 3)),
            Conv(96, (3, 3)),
            Conv(96, (3, 3), pool=(2, 2)),
            Conv(200, (3, 3), pool=(2, 2)),
            Dense(300),
            Output(37),
        ),
    ),
    "narrow-on-97x61": Architecture(
        (1, 97, 61),
        (
            Conv(24, (5, 5), stride=(2, 1), save_shortcut=True),
            Conv(40, (1, 7), add_shortcut=True, pool=(3, 3)),
            Conv(72, (5, 3), padding="valid"),
            Conv(33, (1, 1)),
            Output(11),
        ),
    ),
    "wide-on-13x11": Architecture(
        (5, 13, 11),
        (
            Conv(130, (3, 3), save_shortcut=True),
            Conv(330, (1, 1), add_shortcut=True),
            Conv(650, (3, 3), stride=(2, 2)),
            Conv(650, (5, 5), pool=(2, 2)),
            Dense(1000),
            Output(101),
        ),
    ),
}
BIG_BATCH = {
    "mnist-mlp": 16384,
    "cifar10-vgg": 1024,
    "cifar10-resnet14": 1024,
    "imagenet-alexnet": 256,
    "imagenet-resnet18": 256,
    "imagenet-vgg16": 64,
} | dict.fromkeys(AWKWARD, 256)


@functools.cache
def network_called(name: str) -> SeededNetwork:
    return seeded_network(AWKWARD[name]) if name in AWKWARD else named_network(name)
