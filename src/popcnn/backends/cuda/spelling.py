"""A stage's geometry as the types of kernels/geometry.cuh."""

from __future__ import annotations

from popcnn.backends.cuda.layouts import instantiate
from popcnn.graph.tensor import TensorType
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import border_classes

NO_POOL = Window((1, 1))


def slides(window: Window) -> list[str]:
    axes = zip(window.size, window.stride, window.pad_before, window.dilation, strict=True)
    return [instantiate("Slide", *axis) for axis in axes]


def domain(tensor: TensorType, pool: Window = NO_POOL) -> str:
    axes = zip(tensor.extent, pool.output_extent(tensor.extent), slides(pool), strict=True)
    return instantiate("::Domain", tensor.channels, *(instantiate("Axis", *axis) for axis in axes))


def borders(conv: Convolution) -> str:
    axes = [(axis.first_inner, axis.last_inner, axis.count) for axis in border_classes(conv)]
    return instantiate("::Borders", *(instantiate("Classes", *axis) for axis in axes))
