"""The one block of GPU memory that holds a program's filters and tables."""

from __future__ import annotations

import math

import numpy as np

from popcnn.backends.rounding import pad_last, round_up
from popcnn.graph.tensor import Array

# The widest tile. Filters and tables are filled up to it, so that no tile reads past them.
CHANNEL_GRAIN = 128
_ALIGNMENT = 256


def padded_channels(channels: int) -> int:
    return round_up(channels, CHANNEL_GRAIN)


def band_of(filters: int, groups: int) -> int:
    """How many neighbouring filters read the same channels. No tile is wider."""
    return CHANNEL_GRAIN if groups == 1 else max(math.gcd(filters // groups, CHANNEL_GRAIN), 32)


def constant(value: float) -> str:
    """The C++ type that holds this float32 at every index."""
    return f"Constant<{np.float32(value).view(np.uint32):#x}>"


class Constants:
    def __init__(self) -> None:
        self.content = bytearray(_ALIGNMENT)  # never empty: CUDA cannot allocate nothing

    def add(self, array: Array) -> int:
        """Appends an array, and returns its offset in bytes."""
        offset = len(self.content)
        self.content += array.tobytes()
        self.content += bytes(-len(self.content) % _ALIGNMENT)
        return offset

    def add_table(self, table: Array) -> int:
        """Appends a table whose last axis is the channel."""
        return self.add(pad_last(table, CHANNEL_GRAIN))
