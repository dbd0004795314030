"""Layers that compute with signs, and learn through them."""

from __future__ import annotations

from torch import Tensor, nn


def straight_through_sign(x: Tensor) -> Tensor:
    """+1 where `x >= 0`, else -1, with the gradient of `x` clipped to [-1, 1]."""
    signs = (x >= 0).to(x.dtype).mul_(2).sub_(1)
    if not x.requires_grad:
        return signs
    clipped = x.clamp(-1, 1)
    return signs + (clipped - clipped.detach())  # adds exactly 0, but carries the gradient


class Sign(nn.Module):
    """+1 where the input is `>= 0`, else -1. Gradients pass where it is from -1 to 1."""

    def forward(self, x: Tensor) -> Tensor:
        return straight_through_sign(x)


class BinaryConv2d(nn.Conv2d):
    """A `Conv2d` that uses the signs of its weights. Put a `Sign` before it for binary input."""

    def forward(self, input: Tensor) -> Tensor:
        sums: Tensor = self._conv_forward(input, straight_through_sign(self.weight), self.bias)
        return sums


class BinaryLinear(nn.Linear):
    """A `Linear` that uses the signs of its weights. Put a `Sign` before it for binary input."""

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, straight_through_sign(self.weight), self.bias)
