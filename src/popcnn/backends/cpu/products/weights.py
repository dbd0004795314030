"""How weights lie in memory: in panels, in the order in which an inner loop reads them.

    panel 0   step 0   | filter 0 | filter 1 | .. | filter width-1 |    one or more vectors
              step 1   | filter 0 | filter 1 | .. | filter width-1 |
              ..
    panel 1   step 0   | filter width | ..

An entry is what one step multiplies: 32 bits, a nibble, four bytes or a float.
"""

from __future__ import annotations

import numpy as np

from popcnn.backends.rounding import pad_last
from popcnn.graph.tensor import Array


def pack_panels(entries: Array, width: int) -> Array:
    """From (filters, steps) to (panels, steps, width). Spare filters are 0."""
    filled = pad_last(entries.T, width).T
    return filled.reshape(-1, width, entries.shape[1]).transpose(0, 2, 1)


def unpack_panels(panels: Array, filters: int) -> Array:
    return panels.transpose(0, 2, 1).reshape(-1, panels.shape[1])[:filters]


def as_words(runs: Array) -> Array:
    """From (filters, runs, bytes) to (filters, steps) of four bytes. A run ends in zeros."""
    return np.ascontiguousarray(pad_last(runs, 4)).view(np.int32).reshape(len(runs), -1)
