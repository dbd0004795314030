"""An ONNX tensor that is computed at run time: a view of a tensor of the graph.

Reshapes, transposes, slices and broadcasts change only the view. Values move when an operation
needs them in an order in which they are not stored.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.allowance import allowance
from popcnn.formats.onnx.views import IMAGE_STRIDE, Run, Shape, View, from_axes
from popcnn.graph.operations import Operation, Rearrange, Slice
from popcnn.graph.tensor import MAX_RANK, Array, TensorType

FLOAT = np.dtype(np.float32)
_serials = itertools.count()


class MixesImages(ModelError):
    """What an image gives depends on the others, so the first axis is no batch."""

    def __init__(self, where: str = "an output") -> None:
        super().__init__(f"{where} works across the first axis")


@dataclass(eq=False)
class Tensor:
    """A node of the graph to be. It is named once the ONNX node that made it is done."""

    type: TensorType
    batch: int  # how many images the ONNX shapes count
    operation: Operation | None = None
    operands: tuple[Tensor, ...] = field(default=(), repr=False)
    name: str | None = None
    serial: int = field(default_factory=lambda: next(_serials))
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
        allowance().weights.add(sum(array.nbytes for array in arrays))
        return Tensor(operation.infer([x.type for x in operands]), self.batch, operation, operands)


@dataclass(frozen=True, eq=False)
class Variable:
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
        """The same values, moved if need be so that each axis has runs of its own; and those."""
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


Value = Variable | Array


def require_size(shape: Sequence[int], images: int = 1) -> None:
    limits.DECLARED_AXES.require(len(shape), "a tensor")
    limits.TENSOR_VALUES.require(math.prod(shape) // images, f"a tensor of shape {tuple(shape)}")


def require_constant_size(shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    require_size(shape)
    allowance().require_room(math.prod(shape) * dtype.itemsize)


def ancestors(tensors: Iterable[Tensor], stop_at_names: bool = False) -> list[Tensor]:
    """In the order in which they were made."""
    waiting, found = list(tensors), set()
    while waiting:
        tensor = waiting.pop()
        if tensor not in found and not (stop_at_names and tensor.name):
            found.add(tensor)
            waiting += tensor.operands
    return sorted(found, key=lambda tensor: tensor.serial)


def storable(shape: Sequence[int]) -> Shape:
    """`shape`, with as many axes as the graph's tensors may have."""
    if len(shape) <= MAX_RANK:
        return tuple(shape) or (1,)
    return (*shape[: MAX_RANK - 1], math.prod(shape[MAX_RANK - 1 :]))


def _moved(tensor: Tensor, shape: Shape, runs: tuple[Run, ...], offset: int) -> Tensor:
    size, plane = math.prod(shape), tensor.plane
    if runs == (Run(size, 1),) and offset % plane == 0 and math.prod(shape[1:]) == plane:
        if size < tensor.type.size:
            tensor = tensor.then(Slice(offset // plane, (offset + size) // plane))
        return tensor if tensor.shape == shape else tensor.then(Rearrange.reshaping(shape))
    lengths, strides = zip(*runs, strict=True)
    return tensor.then(Rearrange(shape, lengths, strides, offset))
