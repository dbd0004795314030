"""Builds a graph layer by layer, checking each layer as it is added."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import ModelError
from popcnn.graph import operations as ops
from popcnn.graph.bits import Signs
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import Array, Kind, TensorType
from popcnn.graph.window import Pair, Window

Size = int | Sequence[int]


@dataclass(frozen=True)
class Tensor:
    """A layer's output, to pass to later layers. Its shape leaves out the batch."""

    name: str
    shape: tuple[int, ...]


class GraphBuilder:
    def __init__(self) -> None:
        self._inputs: dict[str, TensorType] = {}
        self._nodes: list[Node] = []
        self._types: dict[str, TensorType] = {}
        self._tensors: dict[str, Tensor] = {}

    def input(self, shape: Sequence[int], *, name: str | None = None) -> Tensor:
        """A float32 input of shape (C, H, W) or (C,)."""
        name = self._name(name, "input")
        if name in self._types:
            raise ModelError(f"input {name!r}: an earlier layer has the same name")
        self._inputs[name] = self._types[name] = TensorType(Kind.FLOAT, _integers(shape, "shape"))
        return self._tensor(name)

    def binary_conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        *,
        stride: Size = 1,
        padding: Size = 0,
        name: str | None = None,
    ) -> Tensor:
        """Convolves with the signs of `weights`, which are (out, in, height, width).

        `padding` is one number, (vertical, horizontal) or (top, left, bottom, right); taps outside
        the map contribute 0. Bits give exact integer sums, and floats give floats.
        """

        def make() -> ops.Conv:
            positive = _positive(weights, ("out", "in", "height", "width")).transpose(0, 2, 3, 1)
            pads = _integers(padding, "padding")
            if len(pads) not in (1, 2, 4):
                raise ModelError(f"padding is one, two or four numbers, not {padding!r}")
            before, after = (pads[:2], pads[2:]) if len(pads) == 4 else (padding, padding)
            window = Window(
                positive.shape[1:3],
                _pair(stride, "stride"),
                _pair(before, "padding"),
                _pair(after, "padding"),
            )
            return ops.Conv(Signs.from_positive(positive), window)

        return self._add(self._name(name, "conv"), make, x)

    def binary_dense(self, x: Tensor, weights: ArrayLike, *, name: str | None = None) -> Tensor:
        """Multiplies by the signs of `weights`, (out, in). A map is flattened in C, H, W order."""

        def make() -> ops.Dense:
            positive, source = _positive(weights, ("out", "in")), self._types[x.name]
            if positive.shape[1] != source.size:
                raise ModelError(
                    f"its weights take {positive.shape[1]} values, but its input "
                    f"of shape {source.shape} has {source.size}"
                )
            filters = positive.reshape(len(positive), source.channels, *source.extent)
            return ops.Dense(Signs.from_positive(filters.transpose(0, 2, 3, 1)))

        return self._add(self._name(name, "dense"), make, x)

    def sign(self, x: Tensor, threshold: ArrayLike = 0.0, *, name: str | None = None) -> Tensor:
        """+1 where `x >= threshold`, else -1. There is one threshold, or one a channel."""
        name = self._name(name, "sign")
        return self._add(name, lambda: ops.Threshold(_per_channel(threshold, x)), x)

    def affine(
        self, x: Tensor, scale: ArrayLike = 1.0, bias: ArrayLike = 0.0, *, name: str | None = None
    ) -> Tensor:
        """`x * scale + bias` in float32, such as a batch norm."""
        name = self._name(name, "affine")
        return self._add(name, lambda: ops.Affine(_per_channel(scale, x), _per_channel(bias, x)), x)

    def max_pool(
        self,
        x: Tensor,
        size: Size,
        *,
        stride: Size | None = None,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """The maximum of each window. With `ceil_mode`, partial windows at the edge count too."""

        def make() -> ops.MaxPool:
            sizes = _pair(size, "size")
            window = Window(sizes, sizes if stride is None else _pair(stride, "stride"))
            if ceil_mode:
                axes = zip(self._types[x.name].extent, sizes, window.stride, strict=True)
                bottom, right = itertools.starmap(_overhang, axes)
                window = Window(sizes, window.stride, pad_after=(bottom, right))
            return ops.MaxPool(window)

        return self._add(self._name(name, "pool"), make, x)

    def add(
        self, x: Tensor, shortcut: Tensor, *, channels: int | None = None, name: str | None = None
    ) -> Tensor:
        """Adds the first `channels` channels of `shortcut` (by default, all) to those of `x`."""

        def make() -> ops.Add:
            counts = shortcut.shape[:1] if channels is None else _integers(channels, "channels")
            if len(counts) != 1:
                raise ModelError(f"channels is one number, not {channels!r}")
            return ops.Add(counts[0])

        return self._add(self._name(name, "add"), make, x, shortcut)

    def truncate(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """Floats to integers, toward zero."""
        return self._add(self._name(name, "truncate"), ops.Truncate, x)

    def _graph(self, outputs: Sequence[Tensor]) -> Graph:
        if not all(map(self._owns, outputs)):
            raise ModelError("each output must be a tensor that this builder returned")
        return Graph(dict(self._inputs), tuple(self._nodes), tuple(x.name for x in outputs))

    def _add(self, name: str, make: Callable[[], ops.Operation], *operands: Tensor) -> Tensor:
        try:
            if not all(map(self._owns, operands)):
                raise ModelError("its input must be a tensor that this builder returned")
            node = Node(name, make(), tuple(x.name for x in operands))
        except ModelError as error:
            raise ModelError(f"layer {name!r}: {error}") from None
        self._types[name] = node.infer(self._types)
        self._nodes.append(node)
        return self._tensor(name)

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.setdefault(name, Tensor(name, self._types[name].shape))

    def _owns(self, x: object) -> bool:
        # By identity: two builders give their layers the same names.
        return isinstance(x, Tensor) and self._tensors.get(x.name) is x

    def _name(self, given: str | None, stem: str) -> str:
        if given is not None:
            return str(given)
        numbered = (f"{stem}{number}" for number in itertools.count(1))
        return next(name for name in numbered if name not in self._types)


def build_graph(builder: GraphBuilder, *outputs: Tensor) -> Graph:
    return builder._graph(outputs)


def _overhang(length: int, size: int, stride: int) -> int:
    """How far the last window reaches past the map. It always starts inside it."""
    last = min(-(-max(length - size, 0) // stride), (length - 1) // stride)
    return max(last * stride + size - length, 0)


def _integers(value: Size, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, np.atleast_1d(np.array(value, object))))
    except TypeError:
        raise ModelError(f"{what} must be whole numbers, not {value!r}") from None


def _pair(value: Size, what: str) -> Pair:
    values = _integers(value, what)
    if len(values) not in (1, 2):
        raise ModelError(f"{what} is one number or (vertical, horizontal), not {value!r}")
    return values[0], values[-1]


def _numbers(values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"its parameters are not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ModelError(f"its parameters must be real numbers, not {array.dtype}")
    return array


def _positive(weights: ArrayLike, axes: tuple[str, ...]) -> Array:
    array = _numbers(weights)
    if array.ndim != len(axes):
        raise ModelError(f"its weights must be ({', '.join(axes)}), not of shape {array.shape}")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ModelError("its weights hold NaN, which has no sign. Did training diverge?")
    return array if array.dtype == np.bool_ else array >= 0


def _per_channel(values: ArrayLike, x: Tensor) -> Array:
    with np.errstate(over="ignore"):
        array = _numbers(values).astype(np.float32).reshape(-1)
    return array.repeat(x.shape[0]) if array.size == 1 else array
