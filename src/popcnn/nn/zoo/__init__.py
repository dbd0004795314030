"""Binary networks by name, untrained."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import nn

from popcnn.errors import ModelError
from popcnn.formats.sbnn import NAMED_NETWORKS
from popcnn.formats.sbnn.toml_file import read_architecture
from popcnn.graph.arguments import integers
from popcnn.nn.zoo.bireal import bireal18
from popcnn.nn.zoo.quicknet import quicknet
from popcnn.nn.zoo.reactnet import reactnet_a, small_reactnet
from popcnn.nn.zoo.sbnn import SbnnNetwork

__all__ = ["NAMES", "build", "default_input_shape"]

_Shape = tuple[int, ...]
_IMAGENET, _CIFAR = ((3, 224, 224), 1000), ((3, 32, 32), 10)
# How to make each for an input shape and a class count, and the two that it was designed for.
_NETWORKS: Mapping[str, tuple[Callable[[_Shape, int], nn.Module], _Shape, int]] = {
    "reactnet-tiny": (partial(small_reactnet, 32), *_CIFAR),
    "reactnet-small": (partial(small_reactnet, 64), *_CIFAR),
    "reactnet-a": (reactnet_a, *_IMAGENET),
    "bireal18": (bireal18, *_IMAGENET),
    "quicknet": (quicknet, *_IMAGENET),
    **{
        name: (partial(SbnnNetwork, paper), paper.input_shape, paper.layers[-1].channels)
        for name, path in NAMED_NETWORKS.items()
        for paper in [read_architecture(path)]
    },
}
NAMES = tuple(_NETWORKS)


def build(
    name: str, classes: int | None = None, input_shape: Sequence[int] | None = None
) -> nn.Module:
    """A new network from (N, C, H, W) floats to a score a class. The defaults are its paper's."""
    make, usual_shape, usual_classes = _entry(name)
    shape = usual_shape if input_shape is None else integers(input_shape, "input_shape")
    if len(shape) != 3 or min(shape) < 1:
        raise ModelError(f"input_shape is (channels, height, width), not {shape}")
    if classes is not None and classes < 1:
        raise ModelError(f"a network needs at least one class, not {classes}")
    try:
        return make(shape, usual_classes if classes is None else classes)
    except ModelError as error:
        raise ModelError(f"{name} cannot take images of shape {shape}: {error}") from None


def default_input_shape(name: str) -> tuple[int, ...]:
    """The (C, H, W) that the network was designed for."""
    return _entry(name)[1]


def _entry(name: str) -> tuple[Callable[[_Shape, int], nn.Module], _Shape, int]:
    if name not in _NETWORKS:
        raise ModelError(f"there is no network {name!r}. The networks are {', '.join(NAMES)}")
    return _NETWORKS[name]
