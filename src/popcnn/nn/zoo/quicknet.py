"""QuickNet (Bannink et al., MLSys 2021), as in version 1.0 of Larq Zoo, without the softmax."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from popcnn.nn.layers import BinaryConv2d, Sign
from popcnn.nn.zoo.parts import Residual, chain, classifier

_WIDTHS, _BLOCKS_A_SECTION = (64, 128, 256, 512), 4
_GRADIENT_LIMIT = 1.25
_STEM_EPSILON = 1e-3  # Keras's default, which only the stem keeps


class HalvingConv(nn.Conv2d):
    """3x3 with a stride of 2 and TensorFlow's "same" padding, which depends on the size."""

    def __init__(self, inputs: int, outputs: int, groups: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride=2, groups=groups, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[-2:]
        return super().forward(nn.functional.pad(input, (width % 2, 1, height % 2, 1)))


class BlurPool(nn.Module):
    """A 2x2 maximum at every pixel, then a fixed blur that halves the size."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.blur = HalvingConv(channels, channels, groups=channels).requires_grad_(False)
        taps = torch.tensor([0.25, 0.5, 0.25])
        self.blur.weight.copy_(torch.outer(taps, taps))

    def forward(self, x: Tensor) -> Tensor:
        window = [min(length, 2) for length in x.shape[-2:]]  # small images get down to a pixel
        blurred: Tensor = self.blur(nn.functional.max_pool2d(x, window, stride=1))
        return blurred


def quicknet(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    blocks = []
    for section, width in enumerate(_WIDTHS):
        if section:
            blocks.append(_transition(_WIDTHS[section - 1], width))
        blocks += [_block(width) for _ in range(_BLOCKS_A_SECTION)]
    return chain(
        stem=_stem(input_shape[0], _WIDTHS[0]),
        blocks=nn.Sequential(*blocks),
        relu=nn.ReLU(),
        head=classifier(_WIDTHS[-1], classes),
    )


def _stem(channels: int, width: int) -> nn.Module:
    narrow = width // 4
    return chain(
        conv=HalvingConv(channels, narrow),
        norm1=nn.BatchNorm2d(narrow, _STEM_EPSILON),
        relu=nn.ReLU(),
        depthwise=HalvingConv(narrow, narrow, groups=narrow),
        norm2=nn.BatchNorm2d(narrow, _STEM_EPSILON, affine=False),
        pointwise=nn.Conv2d(narrow, width, 1, bias=False),
        norm3=nn.BatchNorm2d(width, _STEM_EPSILON),
    )


def _block(width: int) -> nn.Module:
    branch = chain(
        sign=Sign(nn.Hardtanh(-_GRADIENT_LIMIT, _GRADIENT_LIMIT)),
        conv=BinaryConv2d(width, width, 3, padding=1, bias=False, pad_value=1),
        relu=nn.ReLU(),
        norm=nn.BatchNorm2d(width),
    )
    return Residual(branch)


def _transition(inputs: int, outputs: int) -> nn.Module:
    return chain(
        relu=nn.ReLU(),
        pool=BlurPool(inputs),
        conv=nn.Conv2d(inputs, outputs, 1, bias=False),
        norm=nn.BatchNorm2d(outputs),
    )
