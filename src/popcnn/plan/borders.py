"""Border classes: output pixels whose windows lose the same taps to the padding.

    rows     0 1 2 3 4 5 6      a 5-tap window with padding 2
    class    0 1 2 2 2 3 4      first_inner = 2, last_inner = 4

Kernels pad with stored zeros and correct the sums from a table with a row for each class.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.plan.convolutions import Convolution


@dataclass(frozen=True, eq=False)
class AxisClasses:
    """Position `p` is of class `min(p, first_inner) + max(p - last_inner, 0)`."""

    first_inner: int
    last_inner: int
    inside: Array  # (classes, taps): whether the tap falls on the map

    @property
    def count(self) -> int:
        return len(self.inside)

    def class_of(self, position: int) -> int:
        return min(position, self.first_inner) + max(position - self.last_inner, 0)


def border_classes(conv: Convolution) -> tuple[AxisClasses, AxisClasses]:
    """The classes of the output's rows and of its columns."""
    return _axis_classes(conv, 0), _axis_classes(conv, 1)


def _axis_classes(conv: Convolution, axis: int) -> AxisClasses:
    window, extent = conv.window, conv.source_type.extent
    if conv.source_pool:
        extent = conv.source_pool.output_extent(extent)
    span, stride, pad = window.span[axis], window.stride[axis], window.pad_before[axis]
    last = window.output_extent(extent)[axis] - 1
    first_inner = min(-(-pad // stride), last)
    last_inner = min(max((extent[axis] + pad - span) // stride, first_inner), last)
    examples = np.r_[: first_inner + 1, last_inner + 1 : last + 1]
    taps = examples[:, None] * stride - pad + np.arange(0, span, window.dilation[axis])
    return AxisClasses(first_inner, last_inner, (taps >= 0) & (taps < extent[axis]))
