"""Quantizers with learnt steps, as in LSQ: each rounds to `step * level`, for a few whole levels.

A step is kept as its logarithm, so it stays positive and one learning rate suits all. No call reads
a value on the host or changes any state, so they can be compiled and captured in a CUDA graph.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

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
        if torch.is_grad_enabled():
            return _Rounding.apply(x, self.step(x), self)  # type: ignore[no-any-return, no-untyped-call]
        levels, step = self.levels(x)
        return (levels * step).to(x.dtype)

    def step(self, x: Tensor) -> Tensor:
        """It is computed in float64, so that every library and device gives the same float32."""
        return self.log_step.double().exp().float()

    def levels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Whole numbers, which have no gradient, and their step."""
        step = self.step(x)
        return self.nearest(x * step.reciprocal()), step

    def nearest(self, scaled: Tensor) -> Tensor:
        """The level nearest to each value, which is given in steps."""
        if self.is_sign:
            return torch.where(scaled >= 0, 1.0, -1.0).to(scaled.dtype)
        return scaled.clamp(self.low, self.high).round_()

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

    def step(self, x: Tensor) -> Tensor:
        steps = self._sizes(x).float() * super().step(x)
        return steps.reshape([-1] + [1] * (x.dim() - 1))

    def fit(self, x: Tensor) -> None:
        """Sets the steps to those with the least squared error on the weights `x`."""
        rows = x.detach().flatten(1).float()
        rows = (rows / self._sizes(rows)[:, None].float()).reshape(len(self.log_step), -1)
        self.log_step.detach().copy_(self.best_steps(rows).log())

    def _sizes(self, weight: Tensor) -> Tensor:
        """In eval mode it sums in float64, so that the order moves no weight to another level."""
        sizes, axes = weight.detach().abs(), tuple(range(1, weight.dim()))
        sizes = sizes if self.training else sizes.double()
        return (sizes.amax(axes) if self.bit_width == 8 else sizes.mean(axes)).clamp(min=1e-12)


class _Rounding(torch.autograd.Function):
    """With LSQ's gradients. It makes half as many passes over memory as autograd would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Tensor, quantizer: Quantizer) -> Tensor:
        scaled = x * step.reciprocal()
        levels = quantizer.nearest(scaled)
        ctx.save_for_backward(scaled, levels)
        ctx.range, ctx.step_shape = (quantizer.low, quantizer.high), step.shape
        ctx.is_kernel, ctx.is_sign = isinstance(quantizer, KernelQuantizer), quantizer.is_sign
        rounded = levels * step
        # After a `to` that changes nothing, PyTorch 2.11's compiler gives gradients of 0.
        return rounded if rounded.dtype == x.dtype else rounded.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        scaled, levels = ctx.saved_tensors
        of_step, inside = gradient * levels, gradient
        if not (ctx.is_kernel and ctx.is_sign):  # a weight's sign does not depend on its step
            inside = torch.ops.aten.hardtanh_backward(gradient, scaled, *ctx.range)
            of_step = torch.addcmul(of_step, inside, scaled, value=-1)
        if not ctx.is_kernel:
            return inside, of_step.sum(dtype=torch.float32), None
        return gradient, of_step.sum_to_size(ctx.step_shape), None


def require_bit_width(bit_width: BitWidth) -> BitWidth:
    if type(bit_width) not in (int, str) or bit_width not in BIT_WIDTHS:
        raise ValueError(f"a bit width is 1, 2, 3, 4, 8 or 'ternary', not {bit_width!r}")
    return bit_width
