"""Layers that work value by value."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

from popcnn.graph import operations as ops
from popcnn.graph.builder import arguments
from popcnn.graph.builder.core import Core, Tensor


class Elementwise(Core):
    def sign(self, x: Tensor, threshold: ArrayLike = 0.0, *, name: str | None = None) -> Tensor:
        """+1 where `x >= threshold`, else -1. There is one threshold, or one a channel."""
        name = self._name(name, "sign")
        return self._add(
            name, lambda: ops.Threshold(arguments.per_channel(threshold, x.shape[0])), x
        )

    def affine(
        self, x: Tensor, scale: ArrayLike = 1.0, bias: ArrayLike = 0.0, *, name: str | None = None
    ) -> Tensor:
        """`x * scale + bias` in float32, such as a batch norm."""

        def make() -> ops.Affine:
            return ops.Affine(*(arguments.per_channel(v, x.shape[0]) for v in (scale, bias)))

        return self._add(self._name(name, "affine"), make, x)

    def add(
        self, x: Tensor, shortcut: Tensor, *, channels: int | None = None, name: str | None = None
    ) -> Tensor:
        """Adds the first `channels` channels of `shortcut` (by default, all) to those of `x`."""

        def make() -> ops.Add:
            return ops.Add(
                shortcut.shape[0] if channels is None else arguments.integer(channels, "channels")
            )

        return self._add(self._name(name, "add"), make, x, shortcut)

    def multiply(self, x: Tensor, factor: Tensor, *, name: str | None = None) -> Tensor:
        """By a tensor of the same shape, or by a gate of shape (C,) or (C, 1, 1)."""
        return self._add_on_floats(
            self._name(name, "multiply"), lambda: ops.Combine("multiply"), x, factor
        )

    def truncate(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """Floats to integers, toward zero."""
        return self._add(self._name(name, "truncate"), ops.Truncate, x)

    def relu(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.clip(x, 0.0, name=self._name(name, "relu"))

    def clip(
        self, x: Tensor, low: float = -math.inf, high: float = math.inf, *, name: str | None = None
    ) -> Tensor:
        """Limits values to [low, high]. ReLU6 is `clip(x, 0, 6)`."""

        def make() -> ops.Clip:
            least, most = arguments.real(low, "low"), arguments.real(high, "high")
            return ops.Clip(
                None if least == -math.inf else least, None if most == math.inf else most
            )

        return self._add_on_floats(self._name(name, "clip"), make, x)

    def leaky_relu(self, x: Tensor, slope: ArrayLike = 0.1, *, name: str | None = None) -> Tensor:
        """`x * slope` below 0. With one slope a channel, it is PReLU."""
        name = self._name(name, "leaky")
        return self._add_on_floats(
            name, lambda: ops.Leaky(arguments.per_channel(slope, x.shape[0])), x
        )

    def sigmoid(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self._activation("sigmoid", x, name)

    def tanh(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self._activation("tanh", x, name)

    def swish(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """`x * sigmoid(x)`, also called SiLU."""
        return self._activation("swish", x, name)

    def mish(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """`x * tanh(softplus(x))`."""
        return self._activation("mish", x, name)

    def _activation(self, function: str, x: Tensor, name: str | None) -> Tensor:
        return self._add_on_floats(self._name(name, function), lambda: ops.Activation(function), x)
