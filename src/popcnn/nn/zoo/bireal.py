"""Bi-Real 18 (Liu et al., ECCV 2018): a ResNet-18 with a float shortcut around each convolution."""

from __future__ import annotations

from itertools import pairwise

from torch import nn

from popcnn.nn.layers import BinaryConv2d, Sign
from popcnn.nn.zoo.parts import Residual, chain, classifier, halving_pool

_WIDTHS = [width for width in (64, 128, 256, 512) for _ in range(4)]


def bireal18(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    stem = chain(
        conv=nn.Conv2d(input_shape[0], _WIDTHS[0], 7, stride=2, padding=3, bias=False),
        norm=nn.BatchNorm2d(_WIDTHS[0]),
        pool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    blocks = [_block(*widths) for widths in pairwise([_WIDTHS[0], *_WIDTHS])]
    return chain(stem=stem, blocks=nn.Sequential(*blocks), head=classifier(_WIDTHS[-1], classes))


def _block(inputs: int, outputs: int) -> nn.Module:
    stride = 1 if inputs == outputs else 2
    branch = chain(
        sign=Sign("polynomial"),
        conv=BinaryConv2d(inputs, outputs, 3, stride, padding=1, bias=False, scaled=True),
        norm=nn.BatchNorm2d(outputs),
    )
    if stride == 1:
        return Residual(branch)
    widen = nn.Conv2d(inputs, outputs, 1, bias=False)
    return Residual(branch, chain(pool=halving_pool(), conv=widen, norm=nn.BatchNorm2d(outputs)))
