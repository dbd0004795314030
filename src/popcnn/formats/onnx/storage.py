"""Brings variables into the stored orders that operations need, moving as little as it can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.variables import MixesImages, Tensor, Variable
from popcnn.formats.onnx.views import Run, View, from_axes
from popcnn.graph.operations import Resample
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array

_LONGEST_SUM = 128  # taps that are added in order: float32's error grows with their number


def settled(x: Variable) -> Variable:
    """The same values, as a view that visits each value of its tensor once."""
    tensor, stored = x.tensor, x.view.by_stride()
    if stored == View.whole([tensor.batch * tensor.type.size], tensor.batch):
        return x
    channels, left_over = divmod(x.size, tensor.batch * tensor.plane)
    is_dense = not left_over and stored.runs == View.whole([x.size], tensor.batch).runs
    if is_dense and stored.offset % tensor.plane == 0:
        return _restored(x, (), (channels, *tensor.shape[1:]))
    strides = [abs(run.stride) for run in x.view.runs if run.stride]
    is_in_order = x.has_images_apart and strides == sorted(strides, reverse=True)
    return x.in_order() if is_in_order else _restored(x, ())


def on_channels(x: Variable, axes: Sequence[int]) -> Variable:
    """The same values, settled in a tensor whose channels are `axes`."""
    x, runs = x.with_axes()
    if any(run.crosses_images for axis in axes for run in runs[axis]):
        raise MixesImages
    channels = math.prod(x.shape[axis] for axis in axes)
    rest = [run for axis in range(x.ndim) if axis not in axes for run in runs[axis]]
    rest.sort(key=lambda run: -abs(run.stride))
    lengths = [run.length for run in rest if not run.crosses_images]
    if math.prod(lengths) == x.tensor.plane:
        return _restored(x, axes, (channels, *x.tensor.shape[1:]))
    return _restored(x, axes, (channels, *_as_map(lengths)))


def in_stored_order(x: Variable, like: Variable) -> Variable:
    """`x`, which has the shape of the settled `like`, with its axes in the order that stores."""
    runs = [run for runs in like.view.by_axis() or [list(like.view.runs)] for run in runs]
    order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
    return x.reshape([run.length for run in runs]).transpose(order)


def channel_view(x: Variable, like: Variable) -> View | None:
    """The (batch, channels) values of `x`, if it is the same at every pixel of `like`'s tensor."""
    tensor = like.tensor
    ordered = in_stored_order(x, like).reshape((tensor.batch, tensor.type.channels, tensor.plane))
    axes = ordered.view.by_axis()
    if ordered.tensor is not x.tensor or axes is None or any(run.stride for run in axes[2]):
        return None
    return from_axes(axes[:2], ordered.view.offset)


@dataclass(frozen=True)
class Along:
    """A settled variable, one of whose axes is an axis of its tensor."""

    x: Variable
    axis: int
    stored_axis: int

    @classmethod
    def channels(cls, x: Variable, axis: int) -> Along:
        return cls(on_channels(x, [axis]), axis, 0)

    @classmethod
    def any_axis(cls, x: Variable, axis: int) -> Along:
        x, axes = settled(x).with_axes()
        shape, after = x.tensor.shape, math.prod(x.shape[axis + 1 :])
        is_in_order = x.view == View.whole(x.shape, x.tensor.batch)
        for stored_axis, length in enumerate(shape):
            stride = math.prod(shape[stored_axis + 1 :])
            is_lone = is_in_order and (length, x.shape[axis], stride) == (1, 1, after)
            if is_lone or axes[axis] == [Run(length, stride)]:
                return cls(x, axis, stored_axis)
        if axis > 0 and x.image_shape == x.shape[1:] and x.has_images_apart:
            return cls(x.in_order(), axis, axis - 1)
        return cls.channels(x, axis)

    @property
    def tensor(self) -> Tensor:
        return self.x.tensor

    def result(self, tensor: Tensor) -> Variable:
        """The variable for a tensor that differs from this one only along the axis."""
        old, new = self.tensor.shape[self.stored_axis], tensor.shape[self.stored_axis]
        stride = math.prod(tensor.shape[self.stored_axis + 1 :])

        def spaced(run: Run) -> Run:
            is_outside = run.stride >= stride * old and not run.crosses_images
            return Run(run.length, run.stride // old * new) if is_outside else run

        axes = [[spaced(run) for run in runs] for runs in self.x.with_axes()[1]]
        axes[self.axis] = [Run(new, stride)]
        return Variable(tensor, from_axes(axes, 0), self.x.dtype)


def require_table_size(entries: float) -> None:
    """To be called before a table for `resampled` is made."""
    if not entries >= 1:
        raise ModelError(f"it needs a table of {entries:,} positions, so its result is empty")
    limits.ONNX_TABLE.require(entries, f"it needs a table of {entries:,} along one axis, which")


def resampled(
    x: Variable, axis: int, positions: Array, weights: Array | None = None, fill: float = 0.0
) -> Variable:
    """`Resample` along an axis of `x`. `positions` is (results, taps), or (results,) for a copy."""
    table = np.ascontiguousarray(positions, np.int32).reshape(len(positions), -1)
    copies = weights is None or bool((weights == 1).all())
    keeps_length = len(table) == x.shape[axis]
    if copies and keeps_length and np.array_equal(table, np.arange(len(table))[:, None]):
        return x
    factors = None if weights is None else np.full(table.shape, weights, np.float32)
    if factors is not None and not fill and table.shape[1] > _LONGEST_SUM:
        return _summed_in_blocks(x, axis, table, factors)
    along, fill = Along.any_axis(x, axis), float(np.float32(fill))
    return along.result(along.tensor.then(Resample(along.stored_axis, table, factors, fill)))


def _summed_in_blocks(x: Variable, axis: int, positions: Array, weights: Array) -> Variable:
    """Sums blocks of each row's taps, and then the blocks."""
    results, taps = positions.shape
    size = min(math.isqrt(taps) + 1, _LONGEST_SUM)
    padding = ((0, 0), (0, -taps % size))
    blocks = np.pad(positions, padding, constant_values=OUTSIDE).reshape(-1, size)
    sums = resampled(x, axis, blocks, np.pad(weights, padding).reshape(-1, size))
    return resampled(sums, axis, np.arange(len(blocks)).reshape(results, -1), np.ones(1))


def _restored(x: Variable, first: Sequence[int], shape: Sequence[int] | None = None) -> Variable:
    """Stores the axes `first` outermost, and the others in the order that they have now."""
    whole = x.shape
    if not first and x.view.by_axis() is None:
        x = x.reshape([run.length for run in x.view.runs])
    runs = [(axis, run) for axis, runs in enumerate(x.with_axes()[1]) for run in runs]

    def place(index: int) -> tuple[int, int]:
        axis, run = runs[index]
        if axis in first:
            return 1, list(first).index(axis)
        return (0 if run.crosses_images else 2), -abs(run.stride)

    order = sorted(range(len(runs)), key=place)
    ordered = x.reshape([run.length for _, run in runs]).transpose(order)
    if shape is None:
        lengths = [runs[index][1].length for index in order if place(index)[0]] or [1]
        shape = (lengths[0], *_as_map(lengths[1:]))
    stored = Variable.of(ordered.stored_as(shape), ordered.shape)
    return replace(stored.transpose(np.argsort(order).tolist()).reshape(whole), dtype=x.dtype)


def _as_map(lengths: Sequence[int]) -> tuple[int, ...]:
    return (math.prod(lengths[:-1]), lengths[-1]) if lengths else ()
