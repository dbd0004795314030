"""Grouped +-1 filters. Each block of channels lies in one group, whose input alone is gathered."""

from __future__ import annotations

from popcnn.backends.cpu.layouts import WORD
from popcnn.plan.convolutions import Convolution


def runs_binary(conv: Convolution) -> bool:
    """A group's input must start at a byte, and its filters at a word of the epilogue."""
    filters, *_, channels = conv.weights.shape
    return conv.groups == 1 or (channels % 8 == 0 and filters // conv.groups % WORD == 0)


def block_in_a_group(conv: Convolution, most: int) -> int:
    """The most whole words of channels that divide a group's filters."""
    filters = conv.weights.shape[0] // conv.groups
    return next(block for block in range(most, 0, -WORD) if filters % block == 0)
