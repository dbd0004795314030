"""ReActNet-A (Liu et al., ECCV 2020), and small networks of the same blocks.

Every convolution but the first is binary. A block that doubles the channels adds its shortcut to
both halves.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn

from popcnn.nn.layers import BinaryConv2d, RPReLU, RSign
from popcnn.nn.zoo.parts import chain, classifier, halving_pool

_WIDTHS = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, scaled: bool) -> None:
        super().__init__()
        self.sign = RSign(inputs)
        self.conv = BinaryConv2d(
            inputs, outputs, kernel, stride, kernel // 2, bias=False, scaled=scaled
        )
        self.norm = nn.BatchNorm2d(outputs)
        self.pool = halving_pool() if stride == 2 else nn.Identity()
        self.activation = RPReLU(outputs)
        self.doubles = outputs == 2 * inputs

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.pool(x)
        if self.doubles:
            shortcut = torch.cat([shortcut, shortcut], dim=1)
        result: Tensor = self.activation(self.norm(self.conv(self.sign(x))) + shortcut)
        return result


def reactnet_a(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    blocks = []
    for inputs, outputs in pairwise(_WIDTHS):
        stride = 2 if outputs > inputs > _WIDTHS[0] else 1
        blocks.append(Block(inputs, inputs, 3, stride, scaled=True))
        blocks.append(Block(inputs, outputs, 1, 1, scaled=True))
    return _network(input_shape[0], 2, blocks, classes)


def small_reactnet(width: int, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    """For images of about 32x32: six 3x3 blocks, at a half and a quarter of that size."""
    widths = [width, *[2 * width] * 3, *[4 * width] * 3]
    # Before a batch norm a scale changes nothing that the network can learn, and it costs time.
    blocks = [Block(a, b, 3, stride=b // a, scaled=False) for a, b in pairwise(widths)]
    return _network(input_shape[0], 1, blocks, classes)


def _network(channels: int, stem_stride: int, blocks: list[Block], classes: int) -> nn.Module:
    first, last = blocks[0].conv.in_channels, blocks[-1].conv.out_channels
    stem = chain(
        conv=nn.Conv2d(channels, first, 3, stem_stride, padding=1, bias=False),
        norm=nn.BatchNorm2d(first),
    )
    return chain(stem=stem, blocks=nn.Sequential(*blocks), head=classifier(last, classes))
