"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.tensor import MAX_ELEMENTS, Array

Pair = tuple[int, int]

MAX_REACH = 1024  # of dilation, and of padding past the window
# A fused pool's taps are computed one after another. Past this many, that leaves a device idle.
MAX_FUSED_TAPS = 16


@dataclass(frozen=True)
class Window:
    """A window that slides over a padded map. Every pair is (vertical, horizontal)."""

    size: Pair
    stride: Pair = (1, 1)
    pad_before: Pair = (0, 0)
    pad_after: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def __post_init__(self) -> None:
        if not all(1 <= length <= MAX_ELEMENTS for length in self.size + self.stride):
            raise ModelError(
                f"a window's size and stride are from 1 to {MAX_ELEMENTS:,}, "
                f"not {self.size} and {self.stride}"
            )
        if not all(1 <= step <= MAX_REACH for step in self.dilation):
            raise ModelError(f"dilation is from 1 to {MAX_REACH:,}, not {self.dilation}")
        for padding in (self.pad_before, self.pad_after):
            if not all(
                0 <= pad < max(size, MAX_REACH)
                for pad, size in zip(padding, self.size, strict=True)
            ):
                raise ModelError(
                    f"padding is at least 0 and less than {MAX_REACH:,}, not {padding}"
                )

    def require_overlap(self) -> None:
        """For pools and binary filters."""
        if not self.always_overlaps:
            raise ModelError(
                f"padding is at least 0 and less than the window's size {self.span}, "
                f"not {self.widest_padding}"
            )

    @property
    def widest_padding(self) -> Pair:
        """On each axis, that of the side which has more."""
        vertical, horizontal = map(max, self.pad_before, self.pad_after)
        return vertical, horizontal

    @property
    def is_padded(self) -> bool:
        return any(self.widest_padding)

    @property
    def always_overlaps(self) -> bool:
        """Whether no position lies wholly in the padding."""
        return all(self.widest_padding[axis] < self.span[axis] for axis in (0, 1))

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def span(self) -> Pair:
        """How many pixels lie from its first tap to its last."""
        height, width = ((self.size[axis] - 1) * self.dilation[axis] + 1 for axis in (0, 1))
        return height, width

    @property
    def is_tiling(self) -> bool:
        """Whether its positions lie side by side, from the map's first pixel on."""
        return self.stride == self.size and self.pad_before == (0, 0)

    def covers(self, extent: Pair) -> bool:
        """For a tiling: whether it drops no last row or column."""
        pooled = self.output_extent(extent)
        return all(pooled[axis] * self.size[axis] >= extent[axis] for axis in (0, 1))

    def output_extent(self, extent: Pair) -> Pair:
        height, width = (
            (extent[axis] + self.pad_before[axis] + self.pad_after[axis] - self.span[axis])
            // self.stride[axis]
            + 1
            for axis in (0, 1)
        )
        if min(height, width) < 1:
            raise ModelError(
                f"its {self.span[0]}x{self.span[1]} window is larger than its "
                f"{extent[0]}x{extent[1]} input. Use a smaller window, padding or a larger input"
            )
        return height, width

    def with_partial_windows(self, extent: Pair) -> Window:
        """Pads until a last, partial window fits. That one starts inside the map, as in PyTorch."""
        after = []
        for length, size, stride, before, least in zip(
            extent, self.size, self.stride, self.pad_before, self.pad_after, strict=True
        ):
            steps = -(-max(before + length + least - size, 0) // stride)
            last = min(steps, (before + length - 1) // stride)
            after.append(max(last * stride + size - before - length, 0))
        return replace(self, pad_after=(after[0], after[1]))

    def slide(self, x: Array, fill: int = 0) -> Iterator[tuple[int, int, Array]]:
        """For each tap: its row, its column, and the NCHW values that it meets."""
        height, width = self.output_extent((x.shape[2], x.shape[3]))
        padding = [(0, 0), (0, 0), *zip(self.pad_before, self.pad_after, strict=True)]
        padded = np.pad(x, padding, constant_values=fill)
        for row, column in np.ndindex(self.size):
            top, left = row * self.dilation[0], column * self.dilation[1]
            met = padded[:, :, top :: self.stride[0], left :: self.stride[1]]
            yield row, column, met[:, :, :height, :width]
