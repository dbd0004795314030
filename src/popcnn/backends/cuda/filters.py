"""Filters as every product kernel reads them: [block][column][lane of the quad][4 words].

A filter is first laid out like the window that it meets (see `Haloed`), and cut into blocks of 16
words. A sum does not care about order, so within a block each lane takes the words that it can
load `unit` at a time:

    word of the block    0 1 2 3 4 5 6 7 8 9 a b c d e f
    lane, for unit 4     0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3
    lane, for unit 2     0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3
    lane, for unit 1     0 1 2 3 0 1 2 3 0 1 2 3 0 1 2 3

Lane t of a quad gets the sums of columns 2t and 2t + 1 of every eight, and should hold channels 8t
to 8t + 7 of every 32. So filters are dealt to the columns in this order:

    0 1 8 9 16 17 24 25   2 3 10 11 18 19 26 27   4 5 ...
"""

from __future__ import annotations

import math

import numpy as np

from popcnn.backends.cuda.constants import padded_channels
from popcnn.backends.cuda.layouts import Gathered, ImageWords
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8, Array
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution

STEP_WORDS = 8
BLOCK_WORDS = 16
_BFLOAT16_ONE, _BFLOAT16_MINUS_ONE = np.uint16(0x3F80), np.uint16(0xBF80)


def gathered_window(conv: Convolution, source: Gathered) -> Window:
    return source.in_words(conv.window) if isinstance(source, ImageWords) else conv.window


def runs_binary(conv: Convolution) -> bool:
    """A group must fill whole words of a pixel, and whole tiles of filters."""
    filters, *_, depth = conv.weights.shape
    return conv.groups == 1 or (depth % 32 == 0 and filters // conv.groups % 32 == 0)


def tap_words(conv: Convolution, source: Gathered) -> int:
    return source.pixel_words if conv.groups == 1 else conv.weights.shape[3] // 32


def window_words(conv: Convolution, source: Gathered) -> int:
    return gathered_window(conv, source).taps * tap_words(conv, source)


def load_unit(conv: Convolution, source: Gathered) -> int:
    """How many words a lane loads at once."""
    # Units of four spread a last half block over two steps, where one would do.
    half_block_left = 0 < window_words(conv, source) % BLOCK_WORDS <= STEP_WORDS
    return math.gcd(source.pixel_words, tap_words(conv, source), 2 if half_block_left else 4)


def pack_filters(conv: Convolution, source: Gathered) -> Array:
    words = _as_windows(conv, source)
    filters, count = words.shape
    words = np.pad(words, [(0, padded_channels(filters) - filters), (0, -count % BLOCK_WORDS)])
    unit = load_unit(conv, source)
    by_lane = words.reshape(len(words), -1, 4 // unit, 4, unit).transpose(1, 0, 3, 2, 4)
    by_column = by_lane.reshape(len(by_lane), -1, 4, 4, 2, BLOCK_WORDS).transpose(0, 1, 3, 2, 4, 5)
    return by_column.reshape(-1, len(words), 4, 4)


def _as_windows(conv: Convolution, source: Gathered) -> Array:
    weights = conv.weights
    if isinstance(source, ImageWords):
        rows = weights.values().reshape(*weights.shape[:2], -1)
        rows = np.pad(rows, [(0, 0), (0, 0), source.extra_bytes(conv.window)])
        return rows.reshape(len(rows), -1).view(np.uint32)
    if source.format == UINT8:
        taps = weights.values()
    elif source.format == FLOAT32:
        taps = np.where(weights.positive(), _BFLOAT16_ONE, _BFLOAT16_MINUS_ONE).repeat(3, axis=-1)
    else:
        taps = weights.tap_bytes()
    tap_bytes = 4 * tap_words(conv, source)
    padded = np.zeros((*taps.shape[:-1], tap_bytes // taps.itemsize), taps.dtype)
    padded[..., : taps.shape[-1]] = taps
    if source.format == BINARY:
        padded = source.interleave(padded)
    return padded.reshape(len(padded), -1).view(np.uint32)
