"""From a float network to a binary one that is ready to train."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from popcnn.errors import ModelError
from popcnn.nn.layers import BinaryConv2d, BinaryLinear
from popcnn.nn.signs import straight_through_sign

Module = TypeVar("Module", bound=nn.Module)


class BinarizedConv2d(BinaryConv2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_positive_or_not(input))


class BinarizedLinear(BinaryLinear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_positive_or_not(input))


def binarize(module: Module, keep: Iterable[str] | None = None) -> Module:
    """A copy whose `Conv2d` and `Linear` layers multiply signs by scaled signs. Train it next.

    The layers and blocks named in `keep` stay as they are; by default, the first and the last
    such layer, and depthwise convolutions. `ReLU` and `ReLU6` layers become `Hardtanh`, which keeps
    the negative values that a sign needs. The `state_dict` has the same keys and values.
    """
    binary = copy.deepcopy(module)
    chosen = layers_to_convert(binary, keep)
    for name, layer in chosen.items():
        if type(layer) in (nn.ReLU, nn.ReLU6):
            binary.set_submodule(name, nn.Hardtanh().train(layer.training))
        elif is_weighted(layer):
            # In place, so that hooks, tied weights and every reference to the layer stay.
            layer.__class__ = BinarizedConv2d if isinstance(layer, nn.Conv2d) else BinarizedLinear
            vars(layer).update(pad_value=0, scaled=True)
    return binary


def layers_to_convert(module: nn.Module, keep: Iterable[str] | None) -> dict[str, nn.Module]:
    """By name, all but the layers and blocks in `keep`, or else all but the sensitive layers."""
    layers = dict(module.named_modules(remove_duplicate=False))
    names = _sensitive(layers) if keep is None else [keep] if isinstance(keep, str) else list(keep)
    if unknown := [name for name in names if name not in layers]:
        raise ModelError(f"keep names {unknown}, which are not among the module's named_modules()")
    kept = {layer for name in names for layer in layers[name].modules()}
    chosen = {name: layer for name, layer in layers.items() if layer not in kept}
    if not any(map(is_weighted, chosen.values())):
        raise ModelError(
            f"there is no Conv2d or Linear to convert, apart from those kept: {names}. "
            f"Name fewer with keep="
        )
    return chosen


def is_weighted(layer: nn.Module) -> bool:
    """Exact types, since a subclass may compute anything."""
    return type(layer) in (nn.Conv2d, nn.Linear)


def _sensitive(layers: dict[str, nn.Module]) -> list[str]:
    """The layers that stay float by default."""
    weighted = {n: m for n, m in layers.items() if isinstance(m, nn.Conv2d | nn.Linear)}
    depthwise = [
        name
        for name, layer in weighted.items()
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1
    ]
    return list(dict.fromkeys([*list(weighted)[:1], *depthwise, *list(weighted)[-1:]]))


def _positive_or_not(x: Tensor) -> Tensor:
    """0 gives -1, since after a call of `relu` every value would otherwise give +1."""
    return -straight_through_sign(-x)
