"""An ONNX tensor that is computed at run time: a strided view of a tensor of the graph.

Reshapes, transposes, slices and broadcasts change only the view. Values move when an operation
needs them in an order in which they are not stored, and then as little as possible.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import budget, require_size
from popcnn.graph.operations import Operation, Rearrange, Resample, Slice
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import MAX_RANK, Array, TensorType

Shape = tuple[int, ...]
FLOAT = np.dtype(np.float32)
# Images lie this far apart, so the batch's run never merges with another and is always known.
IMAGE_STRIDE = 2**48
_LONGEST_SUM = 128  # the most taps to add in one pass: float32's error grows with their number
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Variable:
    """It has the shape, `reshape` and `transpose` of the NumPy array that a constant is."""

    tensor: Tensor
    view: View
    dtype: np.dtype[Any] = FLOAT  # as ONNX sees it; the tensor holds float32

    @classmethod
    def of(cls, tensor: Tensor, shape: Sequence[int], dtype: np.dtype[Any] = FLOAT) -> Variable:
        """All of `tensor`, in its stored order."""
        return cls(tensor, View.whole(shape, tensor.batch), dtype)

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def image_shape(self) -> Shape:
        """The shape in which one image's values are stored, if they keep this order."""
        first, *rest = self.shape or (1,)
        if first % self.tensor.batch:
            return (max(self.size // self.tensor.batch, 1),)
        first //= self.tensor.batch
        return storable(rest if first == 1 else (first, *rest))

    @property
    def has_images_apart(self) -> bool:
        """Whether all of one image's values come before the next image's."""
        batch, view = self.tensor.batch, self.view
        is_outermost = view.runs[:1] == (Run(batch, IMAGE_STRIDE),) and view.offset < IMAGE_STRIDE
        return batch == 1 or is_outermost

    def reshape(self, shape: Sequence[int]) -> Variable:
        if math.prod(shape) != self.size or min(shape, default=1) < 1:
            raise ModelError(f"it cannot reshape {self.shape} to {tuple(shape)}")
        return replace(self, view=replace(self.view, shape=tuple(map(int, shape))))

    def transpose(self, order: Sequence[int]) -> Variable:
        if list(order) == list(range(self.ndim)):
            return self
        x, axes = self.with_axes()
        return replace(x, view=from_axes([axes[axis] for axis in order], x.view.offset))

    def broadcast_to(self, shape: Sequence[int]) -> Variable:
        x = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        if x.shape == tuple(shape):
            return x
        require_size(shape, self.tensor.batch)
        x, axes = x.with_axes()
        spread = [runs or [Run(length, 0)] for runs, length in zip(axes, shape, strict=True)]
        return replace(x, view=from_axes(spread, x.view.offset))

    def pick(self, axis: int, positions: range) -> Variable:
        """A slice of one axis."""
        if positions == range(self.shape[axis]):
            return self
        if not positions:
            raise ModelError(f"it takes nothing of axis {axis} of {self.shape}")
        x, axes = self.with_axes()
        if any(run.crosses_images for run in axes[axis]):
            raise MixesImages
        if len(axes[axis]) > 1:
            x, axes = x.in_order().with_axes()
        stride = axes[axis][0].stride
        axes[axis] = [Run(len(positions), stride * positions.step)]
        return replace(x, view=from_axes(axes, x.view.offset + positions.start * stride))

    def with_axes(self) -> tuple[Variable, list[list[Run]]]:
        """The same values, moved if need be so that no run spans two axes, and each axis's runs."""
        if (axes := self.view.by_axis()) is not None:
            return self, axes
        x = self.in_order()
        if (axes := x.view.by_axis()) is None:
            raise MixesImages
        return x, axes

    def in_order(self) -> Variable:
        """The same values, stored in the order of their axes."""
        return Variable.of(self.stored_as(self.image_shape), self.shape, self.dtype)

    def stored_as(self, shape: Sequence[int]) -> Tensor:
        """A tensor of `shape` that holds each image's values in this order."""
        if not self.has_images_apart:
            raise MixesImages
        tensor, offset = self.tensor, self.view.offset
        runs = tuple(run for run in self.view.runs if not run.crosses_images)
        key = (tuple(shape), runs, offset)
        if key not in tensor.copies:
            tensor.copies[key] = _moved(tensor, tuple(shape), runs or (Run(1, 1),), offset)
        return tensor.copies[key]


Value = Variable | Array  # an array is a constant


@dataclass(eq=False)
class Tensor:
    """A node of the graph under construction. It is named after the ONNX node that made it."""

    type: TensorType
    batch: int  # how many images the ONNX shapes count
    operation: Operation | None = None
    operands: tuple[Tensor, ...] = field(default=(), repr=False)
    name: str | None = None
    serial: int = field(default_factory=lambda: next(_serials))
    # What `Variable.stored_as` has made of it, so that no move runs twice.
    copies: dict[tuple[Any, ...], Tensor] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def plane(self) -> int:
        """How many values a channel has."""
        return math.prod(self.shape[1:])

    def then(self, operation: Operation, *others: Tensor) -> Tensor:
        operands = (self, *others)
        arrays = (x for x in vars(operation).values() if isinstance(x, np.ndarray))
        budget().weights.add(sum(array.nbytes for array in arrays))
        return Tensor(operation.infer([x.type for x in operands]), self.batch, operation, operands)


class MixesImages(ModelError):
    """One image's result depends on other images, so the first axis is not a batch."""

    def __init__(self, where: str = "an output") -> None:
        super().__init__(f"{where} works across the first axis")


class DependsOnBatch(MixesImages):
    """The result for a batch is only numbered or rounded differently from that for each image."""


class Run(NamedTuple):
    """One loop over stored values."""

    length: int
    stride: int

    @property
    def crosses_images(self) -> bool:
        return abs(self.stride) >= IMAGE_STRIDE


@dataclass(frozen=True)
class View:
    """Nested loops, one a run, that visit stored values in the order of an array of `shape`."""

    shape: Shape
    runs: tuple[Run, ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Iterable[int], runs: Iterable[Run], offset: int = 0) -> View:
        """With as few runs as possible, so that equal orders have equal runs."""
        merged: list[Run] = []
        for run in runs:
            if merged and merged[-1].stride == run.length * run.stride:
                merged[-1] = Run(merged[-1].length * run.length, run.stride)
            elif run.length != 1:
                merged.append(run)
        return cls(tuple(map(int, shape)), tuple(merged), offset)

    @classmethod
    def whole(cls, shape: Sequence[int], batch: int = 1) -> View:
        return cls.of(shape, [Run(batch, IMAGE_STRIDE), Run(math.prod(shape) // batch, 1)])

    def by_axis(self) -> list[list[Run]] | None:
        """Each axis's runs; None if, after a reshape, the axes do not split the runs evenly."""
        waiting, axes = list(reversed(self.runs)), []
        for length in self.shape:
            runs = []
            while length > 1:
                run = waiting.pop()
                if run.length % length == 0 and run.length > length:
                    waiting.append(Run(run.length // length, run.stride))
                    run = Run(length, run.stride * waiting[-1].length)
                elif length % run.length:
                    return None
                runs.append(run)
                length //= run.length
            axes.append(runs)
        return axes

    def by_stride(self) -> View:
        """The same values in the order in which they are stored."""
        runs = sorted(self.runs, key=lambda run: -abs(run.stride))
        return View.of([math.prod(self.shape)], runs, self.offset)


def from_axes(axes: Sequence[Sequence[Run]], offset: int) -> View:
    shape = [math.prod(run.length for run in runs) for runs in axes]
    return View.of(shape, (run for runs in axes for run in runs), offset)


def _moved(tensor: Tensor, shape: Shape, runs: tuple[Run, ...], offset: int) -> Tensor:
    size, plane = math.prod(shape), tensor.plane
    if runs == (Run(size, 1),) and offset % plane == 0 and math.prod(shape[1:]) == plane:
        if size < tensor.type.size:
            tensor = tensor.then(Slice(offset // plane, (offset + size) // plane))
        return tensor if tensor.shape == shape else tensor.then(Rearrange.reshaping(shape))
    lengths, strides = zip(*runs, strict=True)
    return tensor.then(Rearrange(shape, lengths, strides, offset))


def retyped(x: Value, dtype: np.dtype[Any] = FLOAT) -> Value:
    """The same values. At run time they are float32 whatever their type, so this costs nothing."""
    return x.astype(dtype) if isinstance(x, np.ndarray) else replace(x, dtype=dtype)


def ancestors(tensors: Iterable[Tensor], stop_at_names: bool = False) -> list[Tensor]:
    """In the order in which they were made."""
    waiting, found = list(tensors), set()
    while waiting:
        tensor = waiting.pop()
        if tensor not in found and not (stop_at_names and tensor.name):
            found.add(tensor)
            waiting += tensor.operands
    return sorted(found, key=lambda tensor: tensor.serial)


def name_new_tensors(result: Tensor, name: str) -> None:
    for step, tensor in enumerate(ancestors([result], stop_at_names=True), 1):
        tensor.name = name if tensor is result else f"{name}.{step}"


def storable(shape: Sequence[int]) -> Shape:
    """`shape`, with as many axes as the graph's tensors may have."""
    if len(shape) <= MAX_RANK:
        return tuple(shape) or (1,)
    return (*shape[: MAX_RANK - 1], math.prod(shape[MAX_RANK - 1 :]))


# The stored orders that operations need


def as_dense(x: Variable) -> Variable:
    """The same values, as a dense view: one that visits each value of its tensor once."""
    tensor, stored = x.tensor, x.view.by_stride()
    if stored == View.whole([tensor.batch * tensor.type.size], tensor.batch):
        return x
    channels, left_over = divmod(x.size, tensor.batch * tensor.plane)
    has_no_gaps = not left_over and stored.runs == View.whole([x.size], tensor.batch).runs
    if has_no_gaps and stored.offset % tensor.plane == 0:
        return _reordered(x, (), (channels, *tensor.shape[1:]))
    strides = [abs(run.stride) for run in x.view.runs if run.stride]
    is_in_order = x.has_images_apart and strides == sorted(strides, reverse=True)
    return x.in_order() if is_in_order else _reordered(x, ())


def on_channels(x: Variable, axes: Sequence[int]) -> Variable:
    """The same values, dense in a tensor whose channels are `axes`."""
    x, runs = x.with_axes()
    if any(run.crosses_images for axis in axes for run in runs[axis]):
        raise MixesImages
    channels = math.prod(x.shape[axis] for axis in axes)
    rest = [run for axis in range(x.ndim) if axis not in axes for run in runs[axis]]
    rest.sort(key=lambda run: -abs(run.stride))
    lengths = [run.length for run in rest if not run.crosses_images]
    if math.prod(lengths) == x.tensor.plane:
        return _reordered(x, axes, (channels, *x.tensor.shape[1:]))
    return _reordered(x, axes, (channels, *_as_map(lengths)))


def _reordered(x: Variable, first: Sequence[int], shape: Sequence[int] | None = None) -> Variable:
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


def in_stored_order(x: Variable, like: Variable) -> Variable:
    """`x`, of the shape of the dense `like`, with its axes in the order that `like` is stored."""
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
    """A dense variable, one of whose axes is an axis of its tensor."""

    x: Variable
    axis: int
    stored_axis: int

    @classmethod
    def channels(cls, x: Variable, axis: int) -> Along:
        return cls(on_channels(x, [axis]), axis, 0)

    @classmethod
    def any_axis(cls, x: Variable, axis: int) -> Along:
        x, axes = as_dense(x).with_axes()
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
