"""Convolutions and dense layers."""

from __future__ import annotations

from numpy.typing import ArrayLike

from popcnn.graph import operations as ops
from popcnn.graph.builder import arguments
from popcnn.graph.builder.arguments import Size
from popcnn.graph.builder.core import Core, Tensor
from popcnn.graph.tensor import Array
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window


class Products(Core):
    def binary_conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        *,
        stride: Size = 1,
        padding: Size = 0,
        pad_value: int = 0,
        dilation: Size = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """Convolves with the signs of `weights`, which are (out, in / groups, height, width).

        `padding` is one number, (vertical, horizontal) or (top, left, bottom, right). It holds
        `pad_value`: 0, or for bits also -1 or 1. Bits give exact integer sums, and floats floats.
        """

        def make() -> ops.Conv:
            filters = arguments.filters(weights)
            window = arguments.window(filters.shape[1:3], stride, padding, dilation)
            fill = arguments.integer(pad_value, "pad_value")
            return ops.Conv(
                arguments.signs(filters),
                window,
                arguments.integer(groups, "groups"),
                pad_value=fill,
            )

        return self._add(self._name(name, "conv"), make, x)

    def binary_dense(self, x: Tensor, weights: ArrayLike, *, name: str | None = None) -> Tensor:
        """Multiplies by the signs of `weights`, (out, in). A map is flattened in C, H, W order."""

        def make() -> ops.Conv:
            return ops.Conv(
                arguments.signs(arguments.dense_filters(weights, self._types[x.name])), None
            )

        return self._add(self._name(name, "dense"), make, x)

    def conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        bias: ArrayLike = 0.0,
        *,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        flip: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """Float32 cross-correlation with `weights`, (out, in / groups, height, width), plus `bias`.

        `flip` mirrors the filters on both axes, which makes it a true convolution.
        """

        def make() -> ops.Conv:
            filters = arguments.filters(weights)
            window = arguments.window(filters.shape[1:3], stride, padding, dilation)
            filters = filters[:, ::-1, ::-1] if flip else filters
            return _float_conv(filters, bias, window, arguments.integer(groups, "groups"))

        return self._add_on_floats(self._name(name, "conv"), make, x)

    def depthwise_conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        bias: ArrayLike = 0.0,
        *,
        stride: Size = 1,
        padding: Size | None = None,
        dilation: Size = 1,
        name: str | None = None,
    ) -> Tensor:
        """A filter for each channel: `weights` are (C, height, width) or (C, 1, height, width).

        By default the padding is half the window.
        """

        def make() -> ops.Conv:
            array = arguments.numbers(weights)
            filters = arguments.filters(array[:, None] if array.ndim == 3 else array)
            size = filters.shape[1:3]
            half = [span // 2 for span in arguments.window(size, 1, 0, dilation).span]
            window = arguments.window(size, stride, half if padding is None else padding, dilation)
            return _float_conv(filters, bias, window, x.shape[0])

        return self._add_on_floats(self._name(name, "conv"), make, x)

    def dense(
        self, x: Tensor, weights: ArrayLike, bias: ArrayLike = 0.0, *, name: str | None = None
    ) -> Tensor:
        """Multiplies by float32 `weights`, (out, in). A map is flattened in C, H, W order."""

        def make() -> ops.Conv:
            filters = arguments.dense_filters(weights, self._types[x.name])
            return _float_conv(filters, bias, None, 1)

        return self._add_on_floats(self._name(name, "dense"), make, x)


def _float_conv(filters: Array, bias: ArrayLike, window: Window | None, groups: int) -> ops.Conv:
    weights = Weights.of(arguments.floats(filters))
    return ops.Conv(weights, window, groups, arguments.per_channel(bias, len(filters)))
