"""Layers that sum up windows of a map."""

from __future__ import annotations

from popcnn.graph import operations as ops
from popcnn.graph.builder import arguments
from popcnn.graph.builder.arguments import Size
from popcnn.graph.builder.core import Core, Tensor
from popcnn.graph.window import Window


class Pools(Core):
    def max_pool(
        self,
        x: Tensor,
        size: Size,
        *,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """The maximum of each window. With `ceil_mode`, partial windows at the edge count too."""

        def make() -> ops.MaxPool:
            window, extent = _window(size, stride, padding), self._types[x.name].extent
            window.require_plain()
            return ops.MaxPool(
                arguments.with_partial_windows(window, extent) if ceil_mode else window
            )

        return self._add(self._name(name, "pool"), make, x)

    def mean_pool(
        self,
        x: Tensor,
        size: Size,
        *,
        stride: Size | None = None,
        padding: Size = 0,
        count_padding: bool = True,
        name: str | None = None,
    ) -> Tensor:
        """The mean of each window. Padded cells count as zeros, unless `count_padding` is off."""

        def make() -> ops.MeanPool:
            return ops.MeanPool(_window(size, stride, padding), bool(count_padding))

        return self._add_on_floats(self._name(name, "pool"), make, x)

    def global_pool(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """The mean of each channel, of shape (C, 1, 1)."""
        name = self._name(name, "pool")
        return self._add_on_floats(
            name, lambda: ops.MeanPool(Window(self._types[x.name].extent)), x
        )


def _window(size: Size, stride: Size | None, padding: Size) -> Window:
    return arguments.window(size, size if stride is None else stride, padding)
