"""All that a run carries from step to step, as named integer arrays; and its checkpoints.

Names are `step`, `loss`, and a layer's index followed by:

    .weight, .bias          int32 masters, or int8; filters are (out, row, column, in)
    .weight.momentum, ...   int32
    .mean, .variance        batch norm's running statistics, int64
    .ROLE.exponent          the exponent that a site last rounded to
    .ROLE.target            the next one, if exponents lag
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from popcnn.data import Dataset, Split
from popcnn.errors import ModelError
from popcnn.graph.tensor import Array
from popcnn.integer import draws, layers, numbers
from popcnn.integer.layers import Layer, Role, Site, State, Wiring, parameters
from popcnn.integer.numbers import MASTER_EXPONENT
from popcnn.integer.recipe import Feed, Recipe
from popcnn.integer.reference import Fixed, requantise
from popcnn.training.checkpoint import START_AGAIN, Checkpoint

_KIND = "integer"  # of training, in a checkpoint
_MAX_EXPONENT = 2**24  # no run comes near it, and sums of a few still fit 32 bits


def initial_state(wiring: Wiring, recipe: Recipe) -> State:
    state: State = {"step": np.zeros(1, np.int32), "loss": np.zeros(1, np.int64)}
    for layer in wiring.layers:
        for site in _rounding_sites(layer, wiring, recipe):
            state[site.name("exponent")] = np.zeros(1, np.int32)
            if recipe.exponents == "lagging":
                state[site.name("target")] = np.zeros(1, np.int32)
        for site, shape in parameters(layer).items():
            master = _initial_master(site, shape, recipe.seed)
            state[site.name()] = master.astype(np.int32)
            state[site.name("momentum")] = np.zeros(shape, np.int32)
            if recipe.weights == "int8":
                rounded = requantise(Fixed(master, MASTER_EXPONENT))
                state[site.name()] = rounded.q.astype(np.int8)
                state[site.name("exponent")][0] = rounded.s
        if isinstance(layer, layers.Add):
            state[Site(layer, Role.SUM).name("exponent")] = np.zeros(1, np.int32)
        if isinstance(layer, layers.BatchNorm):
            mean, variance = layers.statistics_names(layer)
            state[mean] = np.zeros(layer.channels, np.int64)
            state[variance] = np.full(layer.channels, 1 << numbers.VARIANCE_EXPONENT, np.int64)
    return state


def loss_in_nats(loss: int, recipe: Recipe) -> float:
    """The sum of all steps' mean losses, from the state's `loss`, which sums bits over images."""
    return math.ldexp(loss, -numbers.SOFTMAX_EXPONENT) * math.log(2) / recipe.batch


def _rounding_sites(layer: Layer, wiring: Wiring, recipe: Recipe) -> list[Site]:
    owned = parameters(layer)
    present = {
        Role.OUTPUT: wiring.rounds_output(layer),
        Role.INPUT: isinstance(layer, layers.BatchNorm),
        Role.GRADIENT: wiring.rounds_gradient(layer),
        Role.WEIGHT: bool(owned),
        Role.BIAS: Site(layer, Role.BIAS) in owned and recipe.weights == "int8",
    }
    return [Site(layer, role) for role, is_present in present.items() if is_present]


def _initial_master(site: Site, shape: tuple[int, ...], seed: int) -> Array:
    if site.role is Role.BIAS:
        return np.zeros(shape, np.int64)
    if not isinstance(site.layer, layers.Conv):
        return np.full(shape, 1 << MASTER_EXPONENT, np.int64)
    # He's uniform range, the square root of 6 / fan-in.
    reach = math.isqrt((6 << 2 * MASTER_EXPONENT) // site.layer.fan_in)
    key = draws.key(seed, draws.INITIAL_STEP, site.number)
    return np.reshape((draws.counter_draws(key, math.prod(shape)) - 2**31) * reach >> 31, shape)


class Checkpoints:
    """Those of one run. They are the same for every device, thread count and worker count."""

    def __init__(self, wiring: Wiring, feed: Feed) -> None:
        self._wiring, self._feed, self._recipe = wiring, feed, feed.recipe

    def of(self, state: State) -> Checkpoint:
        return Checkpoint(self._settings, int(state["step"][0]), self._recipe.steps, state, _KIND)

    def state_in(self, found: Checkpoint, path: Path, like: State) -> State:
        """It refuses a checkpoint of another run, and any state that no run could reach."""
        steps = self._recipe.steps
        found.require_run(_KIND, self._settings, path)
        if found.steps != steps:
            raise ModelError(
                f"{path} is from a run of {found.steps:,} steps, not {steps:,}. Each step's "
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
        wiring, recipe = self._wiring, dataclasses.asdict(self._recipe)
        del recipe["steps"]
        return {
            "layer_count": len(wiring.layers) - 1,
            "input_shape": (wiring.input.channels, *wiring.input.extent),
            "class_count": wiring.logits.channels,
            "layer_checksum": zlib.crc32(json.dumps([*map(_described, wiring.layers)]).encode()),
            "data_checksum": data_checksum(self._feed.pixels, self._feed.classes),
            **recipe,
        }


def data_checksum(pixels: Array, classes: Array) -> int:
    """A data set's own checksum, but of `int32` classes, as released checkpoints have it."""
    split = Split(pixels, classes.astype(np.int32))
    return Dataset(split, split, ()).checksum()


def _described(layer: Layer) -> list[object]:
    parts: list[object] = [type(layer).__name__, [x.index for x in layer.inputs], layer.shape]
    if isinstance(layer, layers.Windowed):
        parts += [layer.window.size, layer.window.stride, layer.window.pad_before]
    return parts


def _fault(name: str, array: Array | None, like: Array | None, step: int) -> str | None:
    if array is None or like is None:
        return "is missing" if array is None else "belongs to no layer"
    if (array.dtype, array.shape) != (like.dtype, like.shape):
        return f"is {array.dtype} of {array.shape}, not {like.dtype} of {like.shape}"
    most = _MAX_EXPONENT if name.endswith(("exponent", "target")) else np.iinfo(like.dtype).max
    least = 0 if name.endswith("variance") else -most
    if name.endswith((".input.exponent", ".input.target")):
        most = numbers.NORM_INPUT_EXPONENT
    if name == "step":
        least = most = step
    return None if least <= array.min() and array.max() <= most else "has impossible values"
