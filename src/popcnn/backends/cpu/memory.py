"""Memory that native code points to."""

from __future__ import annotations

import numpy as np

from popcnn.graph.tensor import Array

ALIGNMENT = 64  # a cache line, and the widest vector
UNCACHED_BYTES = 1024 * 1024  # a tensor this large has left the second-level cache when it is read


def allocate(size: int) -> Array:
    """Aligned bytes. They are 0, but only so that no junk float slows a spare lane."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -address(memory) % ALIGNMENT
    return memory[start : start + size]


def aligned_copy(array: Array) -> Array:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def address(array: Array) -> int:
    return int(array.ctypes.data)
