"""The named networks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from popcnn.errors import InputError
from popcnn.integer.layers import Layer
from popcnn.integer.network import Network


def _mlp(net: Network) -> Layer:
    x = net.input
    for _ in range(2):
        x = net.relu(_normalised(net, net.dense(x, 256)))
    return x


def _lenet(net: Network) -> Layer:
    x = net.input
    for channels in (6, 16):
        x = net.max_pool(net.relu(_normalised(net, net.conv(x, channels, 5, padding=2))))
    for channels in (120, 84):
        x = net.relu(_normalised(net, net.dense(x, channels)))
    return x


def _resnet(net: Network, blocks: int) -> Layer:
    x = net.relu(_normalised(net, net.conv(net.input, 16, padding=1)))
    for channels in (16, 32, 64):
        for _ in range(blocks):
            x = _block(net, x, channels)
    return net.mean_pool(x)


def _block(net: Network, x: Layer, channels: int) -> Layer:
    widens = channels != x.channels
    shortcut = _normalised(net, net.conv(x, channels, 1, stride=2)) if widens else x
    y = net.relu(_normalised(net, net.conv(x, channels, stride=2 if widens else 1, padding=1)))
    return net.relu(net.add(_normalised(net, net.conv(y, channels, padding=1)), shortcut))


def _normalised(net: Network, x: Layer) -> Layer:
    return net.scale(net.batch_norm(x))


_FEATURES: dict[str, Callable[[Network], Layer]] = {
    "mlp": _mlp,
    "lenet": _lenet,
    "resnet8": functools.partial(_resnet, blocks=1),
    "resnet20": functools.partial(_resnet, blocks=3),
}
NAMES = tuple(_FEATURES)


def require_known(name: str) -> str:
    """Returns its usual spelling."""
    if (known := str(name).strip().lower()) not in _FEATURES:
        raise InputError(f"unknown integer network {name!r}. Use {', '.join(NAMES)}")
    return known


def build(name: str, classes: int, input_shape: Sequence[int]) -> Network:
    """`mlp`, `lenet`, `resnet8` or `resnet20`, for images of (C, H, W)."""
    net = Network(input_shape)
    net.dense(_FEATURES[require_known(name)](net), classes)
    return net
