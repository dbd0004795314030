"""What the networks with float shortcuts share."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor, nn


def chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total


def halving_pool() -> nn.Module:
    """It rounds an odd size up, as the strided convolution beside it does."""
    return nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)


def classifier(channels: int, classes: int) -> nn.Module:
    return chain(
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), dense=nn.Linear(channels, classes)
    )
