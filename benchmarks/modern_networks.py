"""The zoo's networks with seeded weights, and their float32 twins, as PyTorch modules."""

from __future__ import annotations

import torch
from torch import nn

from popcnn.nn import BinaryConv2d, BinaryLinear, RPReLU, RSign, Sign, zoo

MODERN = ("bireal18", "quicknet", "reactnet-a")
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_CALIBRATION_IMAGES = 4


def binary_module(name: str, input_shape: tuple[int, ...] | None = None) -> nn.Module:
    """In eval mode. Each batch norm has the statistics of its own input, as after training."""
    return _seeded(name, input_shape, floats=False)


def float_twin(name: str, input_shape: tuple[int, ...] | None = None) -> nn.Module:
    """The same layers with float weights and zero padding, and a ReLU in place of each sign."""
    return _seeded(name, input_shape, floats=True)


def _seeded(name: str, input_shape: tuple[int, ...] | None, floats: bool) -> nn.Module:
    shape = input_shape or zoo.default_input_shape(name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        module = zoo.build(name, input_shape=shape)
        for layer in module.modules():
            _disturb(layer)
        images = torch.randn(_CALIBRATION_IMAGES, *shape)
        if floats:
            module = _as_floats(module)
        module(images)
        for norm in module.modules():
            if isinstance(norm, _NORMS):  # so few images leave some channels nearly constant
                norm.running_var.clamp_(min=norm.running_var.mean() / 4)
    return module.eval()


def _disturb(layer: nn.Module) -> None:
    """Moves parameters off their first values, which an engine could drop as having no effect."""
    if isinstance(layer, _NORMS):
        layer.momentum = 1.0
        if layer.affine:
            layer.weight.uniform_(0.5, 1.5)
    if isinstance(layer, (*_NORMS, RSign, RPReLU)):
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))


def _as_floats(layer: nn.Module) -> nn.Module:
    if isinstance(layer, (Sign, RSign)):
        return nn.ReLU()
    if isinstance(layer, (BinaryConv2d, BinaryLinear)):
        layer.__class__ = nn.Conv2d if isinstance(layer, BinaryConv2d) else nn.Linear
    for key, child in layer.named_children():
        setattr(layer, key, _as_floats(child))
    return layer
