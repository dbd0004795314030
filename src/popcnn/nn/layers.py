"""Binary and low-bit layers for PyTorch. They keep float weights to learn with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from popcnn.nn.quantizers import BitWidth, KernelQuantizer, Quantizer
from popcnn.nn.signs import Estimator, find_estimator, straight_through_sign


class Sign(nn.Module):
    """+1 where the input is `>= 0`, else -1.

    The gradient is that of `estimator`: "clipped" (1 from -1 to 1), "identity", "polynomial"
    (2 - 2|x| from -1 to 1), "tanh", or a function of a tensor.
    """

    def __init__(self, estimator: str | Estimator = "clipped") -> None:
        super().__init__()
        self.estimator = find_estimator(estimator)

    def forward(self, x: Tensor) -> Tensor:
        return straight_through_sign(x, self.estimator)


class RSign(nn.Module):
    """ReActNet's sign: +1 where the input is at least its channel's learnt threshold, else -1."""

    def __init__(self, channels: int, estimator: str | Estimator = "polynomial") -> None:
        super().__init__()
        self.threshold = nn.Parameter(torch.zeros(channels))
        self.sign = Sign(estimator)

    def forward(self, x: Tensor) -> Tensor:
        signs: Tensor = self.sign(x - _along_channels(self.threshold, x))
        return signs


class RPReLU(nn.Module):
    """ReActNet's activation: `prelu(x - threshold, slope) + shift`, each learnt per channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.threshold = nn.Parameter(torch.zeros(channels))
        self.slope = nn.Parameter(torch.full((channels,), 0.25))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        bent = torch.prelu(x - _along_channels(self.threshold, x), self.slope.to(x.dtype))
        return bent + _along_channels(self.shift, bent)


class BinaryConv2d(nn.Conv2d):
    """A `Conv2d` that uses the signs of its weights. Put a `Sign` before it for binary input.

    `pad_value` is 0, +1 or -1. With `scaled`, each filter's sums are multiplied by the mean
    magnitude of its weights.
    """

    pad_value: int
    scaled: bool

    def __init__(
        self, *arguments: Any, pad_value: int = 0, scaled: bool = False, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        if pad_value not in (0, 1, -1):
            raise ValueError(f"pad_value is 0, 1 or -1, not {pad_value!r}")
        if pad_value and self.padding_mode != "zeros":
            raise ValueError(f"give a pad_value or padding_mode={self.padding_mode!r}, not both")
        self.pad_value, self.scaled = int(pad_value), scaled

    def forward(self, input: Tensor) -> Tensor:
        signs, bias = straight_through_sign(self.weight), None if self.scaled else self.bias
        sums = _convolve(self, input, signs, bias, self.pad_value)
        return _rescaled(self, sums, filter_scales(self.weight)) if self.scaled else sums

    def extra_repr(self) -> str:
        usual: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{usual}, pad_value={self.pad_value}, scaled={self.scaled}"


class BinaryLinear(nn.Linear):
    """A `Linear` that uses the signs of its weights. Put a `Sign` before it for binary input.

    With `scaled`, each output's sums are multiplied by the mean magnitude of its weights.
    """

    scaled: bool

    def __init__(self, *arguments: Any, scaled: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.scaled = scaled

    def forward(self, input: Tensor) -> Tensor:
        signs, bias = straight_through_sign(self.weight), None if self.scaled else self.bias
        sums = nn.functional.linear(input, signs, bias)
        return _rescaled(self, sums, filter_scales(self.weight)) if self.scaled else sums

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scaled={self.scaled}"


class _QuantLayer(nn.Module):
    """What `QuantConv2d` and `QuantLinear` add to their float layers."""

    weight: Tensor
    bias: Any  # or None. `Conv2d` and `Linear` declare it differently

    def __init__(
        self,
        *arguments: Any,
        weight_bit_width: BitWidth | None = None,
        kernel_quantizer: nn.Module | None = None,
        input_quantizer: nn.Module | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        if weight_bit_width is not None and kernel_quantizer is not None:
            raise ValueError("give a weight_bit_width or a kernel_quantizer, not both")
        for quantizer in (kernel_quantizer, input_quantizer):
            if not isinstance(quantizer, nn.Module | None):
                raise TypeError(f"a quantizer is a module, such as Sign(), not {quantizer!r}")
        if kernel_quantizer is None:
            bit_width = 8 if weight_bit_width is None else weight_bit_width
            kernel_quantizer = KernelQuantizer(bit_width, len(self.weight))
        self.kernel_quantizer = kernel_quantizer.to(self.weight.device)
        self.input_quantizer = nn.Identity() if input_quantizer is None else input_quantizer

    def _multiply(self, input: Tensor, product: Callable[..., Tensor]) -> Tensor:
        if torch.is_grad_enabled():  # scaling the weights costs less than scaling the sums
            weight = self.kernel_quantizer(self.weight)
            return product(self.input_quantizer(input), weight, self.bias)
        levels, step = _levels_and_step(self.input_quantizer, input)
        weight, steps = _levels_and_step(self.kernel_quantizer, self.weight)
        return _rescaled(self, product(levels, weight, None), step * steps)


class QuantConv2d(_QuantLayer, nn.Conv2d):
    """A `Conv2d` whose weights have `weight_bit_width` bits: 1 to 4, 8 (the default) or "ternary".

    A `kernel_quantizer` may round them instead. For low-bit input, put a `QuantReLU` or a
    `QuantIdentity` before the layer, or give it as `input_quantizer`.
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input, lambda *operands: _convolve(self, *operands))


class QuantLinear(_QuantLayer, nn.Linear):
    """A `Linear` with low-bit weights. It takes the options of `QuantConv2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input, nn.functional.linear)


def clip_weights(module: nn.Module) -> None:
    """Clamps the binary layers' weights to [-1, 1], past which they would get no gradient.

    Call it after each step of the optimiser.
    """
    for layer in module.modules():
        if isinstance(layer, BinaryConv2d | BinaryLinear):
            layer.weight.detach().clamp_(-1, 1)


def padding_of(conv: nn.Conv2d) -> list[int]:
    """At the left, right, top and bottom."""
    if isinstance(conv.padding, str):
        reaches = zip(conv.dilation, conv.kernel_size, strict=True)
        totals = [step * (size - 1) if conv.padding == "same" else 0 for step, size in reaches]
    else:
        totals = [2 * pad for pad in conv.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def filter_scales(weight: Tensor) -> Tensor:
    """The mean magnitude of each filter's weights."""
    return weight.detach().flatten(1).abs().mean(1)


def _convolve(
    conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None, pad_value: int = 0
) -> Tensor:
    padding: Any = conv.padding
    if pad_value or conv.padding_mode != "zeros":
        mode = "constant" if pad_value else conv.padding_mode
        x, padding = nn.functional.pad(x, padding_of(conv), mode, pad_value), 0
    return torch.conv2d(x, weight, bias, conv.stride, padding, conv.dilation, conv.groups)


def _levels_and_step(quantizer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(quantizer, Quantizer):
        return quantizer(x), x.new_ones(())
    levels, step = quantizer.levels(x)
    return levels.to(x.dtype), step


def _rescaled(layer: nn.Conv2d | nn.Linear | _QuantLayer, sums: Tensor, scales: Tensor) -> Tensor:
    """Scaling the sums, not the weights, keeps them whole numbers in any order of adding."""
    shape = [-1] + [1] * (layer.weight.dim() - 2)
    scaled = sums * scales.to(sums.dtype).reshape(shape)
    return scaled if layer.bias is None else scaled + layer.bias.to(sums.dtype).reshape(shape)


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    """In the type of `x`, since float32 parameters would undo autocast."""
    return values.to(x.dtype).reshape([-1] + [1] * (x.dim() - 2))
