"""Quantizers with learnt steps, as in LSQ: each rounds to `step * level`, for a few whole levels.

A step is kept as its logarithm, so it stays positive and one learning rate suits all. No call reads
a value on the host or changes any state, so they can be compiled and captured in a CUDA graph.
"""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor, nn

from popcnn.nn.signs import with_gradient_of

BitWidth = int | Literal["ternary"]
BIT_WIDTHS: tuple[BitWidth, ...] = (1, "ternary", 2, 3, 4, 8)

_SHARES_TRIED = [0.85**power for power in range(24)]  # of the step that clips nothing
_MOST_FITTED = 2**16  # values of a tensor; a sample stands for more


class Quantizer(nn.Module):
    """The levels, which run from `low` to `high`. One signed bit has no level at 0."""

    def __init__(self, bit_width: BitWidth, signed: bool, steps: tuple[int, ...]) -> None:
        super().__init__()
        self.bit_width, self.signed = require_bit_width(bit_width), signed
        count = 3 if bit_width == "ternary" else 2**bit_width
        self.is_sign = signed and count == 2
        self.low = -(count // 2) if signed else 0
        self.high = 1 if self.is_sign else self.low + count - 1
        # A quarter more than the step with the least error on values of deviation 1.
        reach = (count - 1) / 2 if signed else count - 1
        step = 1 if self.is_sign else (1.5 + 0.8 * math.log(reach)) / reach
        self.log_step = nn.Parameter(torch.full(steps, math.log(step)))

    def forward(self, x: Tensor) -> Tensor:
        levels, step = self.levels(x)
        return (levels * step).to(x.dtype)

    def levels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Whole numbers and their step, in float32, since bfloat16 would blur the thresholds."""
        raise NotImplementedError

    def nearest(self, scaled: Tensor) -> Tensor:
        """The level nearest to each value, which is given in steps."""
        if self.is_sign:
            return torch.where(scaled >= 0, 1.0, -1.0)
        return scaled.clamp(self.low, self.high).round()

    def best_steps(self, rows: Tensor) -> Tensor:
        """For each row, the step with the least squared error."""
        largest = rows.abs().amax(1, keepdim=True)
        widest = torch.where(largest > 0, largest, 1) / self.high
        steps = [widest * share for share in _SHARES_TRIED]
        errors = [(self.nearest(rows / step) * step - rows).square().sum(1) for step in steps]
        return torch.cat(steps, 1).gather(1, torch.stack(errors, 1).argmin(1, keepdim=True))[:, 0]

    def extra_repr(self) -> str:
        return f"bit_width={self.bit_width!r}, signed={self.signed}"


class QuantIdentity(Quantizer):
    """Rounds activations to `bit_width` bits: 1 to 4, 8 or "ternary". It learns one step.

    The first step suits the output of a batch norm. `fit` sets it for other values.
    """

    def __init__(self, bit_width: BitWidth = 8, *, signed: bool = True) -> None:
        super().__init__(bit_width, signed, ())

    def levels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # In float64, so that every library and device rounds them to the same float32.
        step = self.log_step.double().exp()
        scaled = (x.float() * (1 / step).float()).clamp(self.low, self.high)
        levels = self.nearest(scaled.detach()) if self.is_sign else scaled.detach().round()
        return with_gradient_of(levels, scaled), step.float()

    def fit(self, x: Tensor) -> None:
        """Sets the step to the one with the least squared error on `x`."""
        values = x.detach().flatten().float()
        if len(values) > _MOST_FITTED:
            chosen = torch.randint(len(values), (_MOST_FITTED,), generator=torch.Generator())
            values = torch.cat([values[chosen.to(x.device)], values.abs().amax()[None]])
        self.log_step.detach().copy_(self.best_steps(values[None])[0].log())


class QuantReLU(QuantIdentity):
    """A ReLU whose result has `bit_width` bits."""

    def __init__(self, bit_width: BitWidth = 8) -> None:
        super().__init__(bit_width, signed=False)


class KernelQuantizer(Quantizer):
    """Rounds a layer's weights to `bit_width` signed bits: 1 to 4, 8 or "ternary".

    A filter's step is the mean magnitude of its weights (at 8 bits, the largest) times a learnt
    factor, so it follows weights that grow or are loaded. There is one factor, or one for each of
    `filters`. Every weight gets a gradient, even beyond the last level.
    """

    def __init__(self, bit_width: BitWidth = 8, filters: int = 1) -> None:
        super().__init__(bit_width, True, (filters,))
        if bit_width == 8:
            nn.init.constant_(self.log_step, -math.log(self.high))

    def levels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.float()
        step = (self._sizes(x) * self.log_step.double().exp()).float()
        step = step.reshape([-1] + [1] * (x.dim() - 1))
        scaled = x.detach() / step
        stand_in = x / step.detach()
        if not self.is_sign:  # a sign does not depend on its step
            stand_in = stand_in + scaled.clamp(self.low, self.high)
        return with_gradient_of(self.nearest(scaled.detach()), stand_in), step

    def fit(self, x: Tensor) -> None:
        """Sets the steps to those with the least squared error on the weights `x`."""
        rows = x.detach().flatten(1).float()
        rows = (rows / self._sizes(rows)[:, None].float()).reshape(len(self.log_step), -1)
        self.log_step.detach().copy_(self.best_steps(rows).log())

    def _sizes(self, weight: Tensor) -> Tensor:
        """In eval mode it sums in float64, so that the order moves no weight to another level."""
        sizes = weight.detach().flatten(1).abs()
        sizes = sizes if self.training else sizes.double()
        return (sizes.amax(1) if self.bit_width == 8 else sizes.mean(1)).clamp(min=1e-12)


def require_bit_width(bit_width: BitWidth) -> BitWidth:
    if type(bit_width) not in (int, str) or bit_width not in BIT_WIDTHS:
        raise ValueError(f"a bit width is 1, 2, 3, 4, 8 or 'ternary', not {bit_width!r}")
    return bit_width
