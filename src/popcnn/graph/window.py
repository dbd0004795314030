"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.tensor import MAX_ELEMENTS, Array

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """A window that slides over a padded map. Every pair is (vertical, horizontal)."""

    size: Pair
    stride: Pair = (1, 1)
    pad_before: Pair = (0, 0)
    pad_after: Pair = (0, 0)

    def __post_init__(self) -> None:
        if not all(1 <= length <= MAX_ELEMENTS for length in self.size + self.stride):
            raise ModelError(
                f"a window's size and stride are from 1 to {MAX_ELEMENTS:,}, "
                f"not {self.size} and {self.stride}"
            )
        for padding in (self.pad_before, self.pad_after):
            if not all(0 <= pad < size for pad, size in zip(padding, self.size, strict=True)):
                raise ModelError(
                    f"padding is at least 0 and less than the window's size {self.size}, "
                    f"not {padding}"
                )

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def output_extent(self, extent: Pair) -> Pair:
        height, width = (
            (extent[axis] + self.pad_before[axis] + self.pad_after[axis] - self.size[axis])
            // self.stride[axis]
            + 1
            for axis in (0, 1)
        )
        if min(height, width) < 1:
            raise ModelError(
                f"its {self.size[0]}x{self.size[1]} window is larger than its "
                f"{extent[0]}x{extent[1]} input. Use a smaller window, padding or a larger input"
            )
        return height, width

    def slide(self, x: Array) -> Iterator[tuple[int, int, Array]]:
        """For each tap: its row, its column, and the NCHW values that it meets. Padding is 0."""
        height, width = self.output_extent((x.shape[2], x.shape[3]))
        padding = [(0, 0), (0, 0), *zip(self.pad_before, self.pad_after, strict=True)]
        padded = np.pad(x, padding)
        for row, column in np.ndindex(self.size):
            met = padded[:, :, row :: self.stride[0], column :: self.stride[1]]
            yield row, column, met[:, :, :height, :width]
