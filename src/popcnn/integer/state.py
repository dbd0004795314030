"""All that a run carries from step to step, as named integer arrays.

Names are `step`, `loss`, and a layer's index followed by:

    .weight, .bias          int32 masters, or int8; filters are (out, row, column, in)
    .weight.momentum, ...   int32
    .mean, .variance        batch norm's running statistics, int64
    .ROLE.exponent          the exponent that a site last rounded to
    .ROLE.target            the next one, if exponents lag
"""

from __future__ import annotations

import math

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.integer import draws
from popcnn.integer.layers import Add, BatchNorm, Conv, Layer
from popcnn.integer.numbers import MASTER_EXPONENT, VARIANCE_EXPONENT
from popcnn.integer.recipe import Recipe
from popcnn.integer.reference.arithmetic import Fixed, requantise
from popcnn.integer.wiring import Role, Site, Wiring, parameters

State = dict[str, Array]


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
        if isinstance(layer, Add):
            state[Site(layer, Role.SUM).name("exponent")] = np.zeros(1, np.int32)
        if isinstance(layer, BatchNorm):
            mean, variance = statistics_names(layer)
            state[mean] = np.zeros(layer.channels, np.int64)
            state[variance] = np.full(layer.channels, 1 << VARIANCE_EXPONENT, np.int64)
    return state


def statistics_names(layer: Layer) -> tuple[str, str]:
    return f"{layer.index}.mean", f"{layer.index}.variance"


def _rounding_sites(layer: Layer, wiring: Wiring, recipe: Recipe) -> list[Site]:
    owned = parameters(layer)
    present = {
        Role.OUTPUT: wiring.rounds_output(layer),
        Role.INPUT: isinstance(layer, BatchNorm),
        Role.GRADIENT: wiring.rounds_gradient(layer),
        Role.WEIGHT: bool(owned),
        Role.BIAS: Site(layer, Role.BIAS) in owned and recipe.weights == "int8",
    }
    return [Site(layer, role) for role, is_present in present.items() if is_present]


def _initial_master(site: Site, shape: tuple[int, ...], seed: int) -> Array:
    if site.role is Role.BIAS:
        return np.zeros(shape, np.int64)
    if not isinstance(site.layer, Conv):
        return np.full(shape, 1 << MASTER_EXPONENT, np.int64)
    # He's uniform range, the square root of 6 / fan-in.
    reach = math.isqrt((6 << 2 * MASTER_EXPONENT) // site.layer.fan_in)
    key = draws.key(seed, draws.INITIAL_STEP, site.number)
    return np.reshape((draws.counter_draws(key, math.prod(shape)) - 2**31) * reach >> 31, shape)
