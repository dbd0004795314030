"""What an integer run's checkpoint holds, and what one must hold to be resumed."""

from __future__ import annotations

import dataclasses
import functools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from popcnn.checkpoint import START_AGAIN, Checkpoint
from popcnn.errors import ModelError
from popcnn.graph.tensor import Array
from popcnn.integer.feed import Feed
from popcnn.integer.layers import Layer, Windowed
from popcnn.integer.numbers import NORM_INPUT_EXPONENT
from popcnn.integer.state import State
from popcnn.integer.wiring import Wiring

_KIND = "integer"
_WILDEST_EXPONENT = 2**24  # no run comes near it, and sums of a few still fit 32 bits


class Checkpoints:
    """Those of one run. No device, thread count or worker count leaves a trace in them."""

    def __init__(self, wiring: Wiring, feed: Feed) -> None:
        self._wiring, self._feed, self._steps = wiring, feed, feed.recipe.steps

    def of(self, state: State) -> Checkpoint:
        return Checkpoint(self._settings, int(state["step"][0]), self._steps, state, _KIND)

    def state_in(self, found: Checkpoint, like: State, path: Path) -> State:
        found.require_run(_KIND, self._settings, path)
        if found.steps != self._steps:
            raise ModelError(
                f"{path} is from a run of {found.steps:,} steps, not {self._steps:,}. Each step's "
                f"learning rate depends on the length, so another length is another run. Resume "
                f"with its --epochs or --steps. {START_AGAIN}"
            )
        for name in sorted({*like, *found.arrays}):
            if fault := _fault(name, found.arrays.get(name), like.get(name), found.step):
                raise ModelError(f"{path} is damaged: its array {name!r} {fault}. {START_AGAIN}")
        return {name: found.arrays[name] for name in like}

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        """The first that differs is reported, so causes come before their effects."""
        layers, feed = self._wiring.layers, self._feed
        height, width, channels = self._wiring.input.shape
        recipe = dataclasses.asdict(feed.recipe)
        del recipe["steps"]
        return {
            "layer_count": len(layers) - 1,
            "input_shape": (channels, height, width),
            "class_count": self._wiring.logits.channels,
            "layer_checksum": zlib.crc32(json.dumps(list(map(_described, layers))).encode()),
            "data_checksum": data_checksum(feed.pixels, feed.classes),
            **recipe,
        }


def data_checksum(pixels: Array, classes: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data, zlib.crc32(classes.astype(np.int32).data))


def _described(layer: Layer) -> list[object]:
    parts: list[object] = [type(layer).__name__, [x.index for x in layer.inputs], layer.shape]
    if isinstance(layer, Windowed):
        parts += [layer.window.size, layer.window.stride, layer.window.pad_before]
    return parts


def _fault(name: str, array: Array | None, like: Array | None, step: int) -> str | None:
    if array is None or like is None:
        return "is missing" if array is None else "belongs to no layer"
    if (array.dtype, array.shape) != (like.dtype, like.shape):
        return f"is {array.dtype} of {array.shape}, not {like.dtype} of {like.shape}"
    most = _WILDEST_EXPONENT if name.endswith(("exponent", "target")) else np.iinfo(like.dtype).max
    least = 0 if name.endswith("variance") else -most
    if name.endswith((".input.exponent", ".input.target")):
        most = NORM_INPUT_EXPONENT
    if name == "step":
        least = most = step
    return None if least <= array.min() and array.max() <= most else "has impossible values"
