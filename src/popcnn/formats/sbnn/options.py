"""A layer as its author states it. The field names are the keys of a `[[layer]]` in TOML."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from popcnn.graph.window import Pair


@dataclass(frozen=True)
class Conv:
    """Binary filters, then the shortcut, the threshold and the pool, in that order."""

    channels: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Literal["same", "valid"] = "same"
    pool: Pair | None = None
    save_shortcut: bool = False
    add_shortcut: bool = False
    shortcut_channels: int | None = None  # by default, all that were saved
    shortcut_pool: bool | None = None  # by default, if the saved map is the larger


@dataclass(frozen=True)
class Dense:
    channels: int


@dataclass(frozen=True)
class Output:
    """A dense layer with float results, and no threshold."""

    channels: int
    scale_bias: bool = True


LayerOptions = Conv | Dense | Output
