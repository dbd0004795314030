"""SBNN's networks in trainable form: a batch norm and a sign stand for each threshold."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn

from popcnn.formats.sbnn.architecture import Architecture, Layer
from popcnn.formats.sbnn.options import Output
from popcnn.graph.window import Window
from popcnn.nn.layers import BinaryConv2d, BinaryLinear, Sign
from popcnn.nn.signs import needs_gradient, with_gradient_of
from popcnn.nn.zoo.parts import chain


class SbnnNetwork(nn.Module):
    def __init__(self, paper: Architecture, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        options = (*paper.options[:-1], replace(paper.options[-1], channels=classes))
        layers = Architecture(input_shape, options).layers
        self.input = nn.Identity() if layers[0].window else Sign()
        self.layers = nn.ModuleDict(
            {layer.name: SbnnLayer(layer, is_first=layer is layers[0]) for layer in layers}
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.input(x)
        saved = None
        for layer in self.layers.values():
            y, saved = layer(y, saved)
        return y


class SbnnLayer(nn.Module):
    """From the last layer's result and the last shortcut saved, to the same for the next."""

    def __init__(self, layer: Layer, is_first: bool) -> None:
        super().__init__()
        self.product = _product(layer)
        self.shortcut_pool = _pool(layer.shortcut.pool if layer.shortcut else None)
        self.norm = (nn.BatchNorm2d if layer.window else nn.BatchNorm1d)(layer.channels)
        # The sign of a maximum is the OR of the signs, and this order passes a better gradient.
        self.pool = _pool(layer.pool)
        self.sign = nn.Identity() if isinstance(layer.options, Output) else Sign()
        self.shortcut_channels = layer.shortcut.channels if layer.shortcut else 0
        self.saves, self.is_first = layer.saves_shortcut, is_first

    def forward(self, x: Tensor, saved: Tensor | None) -> tuple[Tensor, Tensor | None]:
        sums = self.product(x)
        if self.shortcut_channels:
            added = self.shortcut_pool(saved)[:, : self.shortcut_channels]
            if missing := sums.shape[1] - self.shortcut_channels:
                added = nn.functional.pad(added, (0, 0, 0, 0, 0, missing))
            sums = sums + added
        if self.saves:
            saved = _truncated(sums) if self.is_first else sums
        return self.sign(self.pool(self.norm(sums))), saved


def _product(layer: Layer) -> nn.Module:
    window, inputs = layer.window, layer.input_shape[0]
    if window is None:
        dense = BinaryLinear(layer.fan_in, layer.channels, bias=False)
        return chain(flatten=nn.Flatten(), dense=dense)
    (top, left), (bottom, right) = window.pad_before, window.pad_after
    # Padding that no window reaches changes nothing, and even padding needs no copy.
    even = replace(window, pad_after=window.pad_before)
    if even.output_extent((layer.input_shape[1], layer.input_shape[2])) == layer.sums_shape[1:]:
        pad, padding = {}, (top, left)
    else:
        pad, padding = {"pad": nn.ZeroPad2d((left, right, top, bottom))}, (0, 0)
    conv = BinaryConv2d(inputs, layer.channels, window.size, window.stride, padding, bias=False)
    return chain(**pad, conv=conv)


def _pool(window: Window | None) -> nn.Module:
    return nn.MaxPool2d(window.size, ceil_mode=True) if window else nn.Identity()


def _truncated(sums: Tensor) -> Tensor:
    whole = sums.detach().trunc()
    return with_gradient_of(whole, sums) if needs_gradient(sums) else whole
