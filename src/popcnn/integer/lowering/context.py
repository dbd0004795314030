"""What all parts of one program share: the state's buffers, and the rounding at each site."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from popcnn.backends.rounding import round_up
from popcnn.graph.tensor import Array
from popcnn.integer import draws
from popcnn.integer.layers import Conv, Dense, Layer, Role, Site, State, Wiring
from popcnn.integer.lowering import arithmetic
from popcnn.integer.lowering.arithmetic import Tensor, mix
from popcnn.integer.numbers import INT8
from popcnn.integer.program import values
from popcnn.integer.program.fusion import Domain, Recorder
from popcnn.integer.program.kernel import ALIGNMENT, Level, padded
from popcnn.integer.program.values import Buffer, Region, Value, if_less, maximum, minimum
from popcnn.integer.recipe import Recipe

_SCALARS = ("step", "loss", "exponent", "target")  # how the names of the state's scalars end


class Mode(Enum):
    """Where exponents come from."""

    EXACT = auto()  # this step's values
    LAGGING = auto()  # the targets that the last step set
    EVALUATION = auto()  # those that the last step used


@dataclass(frozen=True)
class Shard:
    """One worker's images of each batch."""

    first: int
    count: int


class Context(Recorder):
    """Records one program, for one worker."""

    def __init__(
        self, wiring: Wiring, recipe: Recipe, stored: StoredState, mode: Mode, shard: Shard
    ) -> None:
        super().__init__()
        self.wiring, self.recipe, self.mode, self.shard = wiring, recipe, mode, shard
        self.trains = mode is not Mode.EVALUATION
        self.step = stored.now["step"].load()
        # For a gradient and an activation: each channel's sums of the first, and of their product.
        self.gradient_sums: dict[tuple[Tensor, Tensor], tuple[Value, Value]] = {}
        self._stored = stored
        self._step_key = mix(mix(values.setting(recipe.seed) + draws.GOLDEN) ^ self.step)
        self._lfsr = values.table(draws.LFSR_STATES)

    def domain(self, positions: int, channels: int) -> Domain:
        return Domain(self.shard.count * positions, channels, self.shard.first * positions, True)

    def domain_of(self, layer: Layer) -> Domain:
        return self.domain(layer.positions, layer.channels)

    def read(self, name: str, level: Level = Level.SCALAR) -> Value:
        return self._stored.now[name].load(level)

    def write(self, name: str, value: Value, domain: Domain | None = None) -> Value:
        """To the next state."""
        return self.store(self._stored.next[name], value, value.level, domain)

    def key(self, site: Site) -> Value:
        return mix(self._step_key ^ values.setting(site.number))

    def round(self, site: Site, x: Tensor, stochastic: bool = False, into: str = "") -> Tensor:
        """The result is kept, or written to the state's array `into`."""
        # A fitted exponent comes from the values themselves, and so never shifts them left.
        is_fitted = self.mode is Mode.EXACT or (not self.trains and site.role is Role.WEIGHT)
        if is_fitted:
            k = maximum(x.peak(self).bit_length() - site.limit.bit_length(), 0)
            k = maximum(k, x.exponent - site.cap) if site.role is Role.INPUT else k
            exponent = x.exponent - k
        else:
            exponent = self.read(site.name("target" if self.trains else "exponent"))
            k = x.exponent - exponent
        if self.trains and self.recipe.exponents == "lagging":
            self._write_next_target(site, x.peak(self), k, exponent)

        def requantise(value: Value) -> Value:
            if stochastic:
                is_short = is_fitted and value.bits == 32
                shifted = arithmetic.shift_stochastic(value, k, self._draw(site, x), is_short)
            else:
                shifted = arithmetic.shift_nearest(value, k, x.bound)
            if is_fitted:
                return arithmetic.saturate(shifted.cast(32), site.limit)
            return arithmetic.shift_left_saturating(shifted, k, site.limit)

        source = replace(x, extremes=()) if stochastic else x  # draws make it not monotone
        rounded = source.map(requantise, exponent, site.limit)
        if into:
            rounded.value = self.write(into, rounded.value, x.domain)
        else:
            dtype = "int8" if site.limit == INT8 else "int16"
            rounded.value = self.keep(rounded.value, x.domain, dtype)
        # The exponent is stored, or later kernels would compute it again from all earlier layers'.
        if self.trains:
            written = self.write(site.name("exponent"), exponent)
            rounded.exponent = written if is_fitted else exponent
        elif is_fitted:
            rounded.exponent = self.keep(exponent, x.domain)
        return rounded

    def _write_next_target(self, site: Site, peak: Value, k: Value, exponent: Value) -> None:
        now, finer = (arithmetic.round_wide(peak, shift) for shift in (k, k - 1))
        change = if_less(site.limit, now, -1, if_less(site.limit, finer, 0, 1))
        with self.separately():
            self.write(site.name("target"), minimum(exponent + change, site.cap))

    def _draw(self, site: Site, x: Tensor) -> Value:
        """An element's index is `row + CHANNEL`. Each part is computed at its own level."""
        key, domain = self.key(site), x.domain
        row = values.constant(0)
        if Level.PIXEL in x.value.level:
            row = (values.PIXEL + domain.first_pixel) * domain.channels
        if self.recipe.generator == "lfsr":
            start = key % draws.LFSR_PERIOD + row
            return (self._lfsr.gather((start + values.CHANNEL) % draws.LFSR_PERIOD) << 24) + key
        return mix(key + row * draws.GOLDEN + values.CHANNEL * draws.GOLDEN)


class StoredState:
    """The state's arrays as padded buffers. A step reads the copy `now`, and writes `next`."""

    def __init__(self, wiring: Wiring, like: State) -> None:
        self._given_shapes = {name: array.shape for name, array in like.items()}
        self._shapes = dict(self._given_shapes)  # as they are stored, but without padding
        for layer in wiring.layers:
            if isinstance(layer, Conv):
                names = map(Site(layer, Role.WEIGHT).name, ("", "momentum"))
                self._shapes.update(dict.fromkeys(names, filter_shape(layer, wiring)))
        self.now, self.next = (
            {
                name: Buffer(Region.OUTER, array.dtype.name, math.prod(self._padded(name)))
                for name, array in like.items()
            }
            for _ in range(2)
        )
        self.offsets, self.size = {}, 0
        for name, buffer in self.now.items():
            self.offsets[name] = self.size
            self.size += round_up(buffer.size, ALIGNMENT)

    def addresses(self, now: int, following: int) -> dict[Buffer, int]:
        """Given those of the two copies."""
        copies = ((self.now, now), (self.next, following))
        return {
            copy[name]: start + at for copy, start in copies for name, at in self.offsets.items()
        }

    def pack(self, state: State) -> Array:
        packed = np.zeros(self.size, np.uint8)
        for name, array in state.items():
            self._view(packed, name)[...] = array.reshape(self._shapes[name])
        return packed

    def unpack(self, packed: Array) -> State:
        return {
            name: self._view(packed, name).copy().reshape(shape)
            for name, shape in self._given_shapes.items()
        }

    def _view(self, packed: Array, name: str) -> Array:
        whole = packed[self.offsets[name] :][: self.now[name].size].view(self.now[name].dtype)
        return whole.reshape(self._padded(name))[tuple(map(slice, self._shapes[name]))]

    def _padded(self, name: str) -> tuple[int, ...]:
        """The first and the last axis count channels."""
        shape = list(self._shapes[name])
        if not name.endswith(_SCALARS):
            shape[0], shape[-1] = padded(shape[0]), padded(shape[-1])
        return tuple(shape)


def reads_flat_input(layer: Layer, wiring: Wiring) -> bool:
    """An input that only dense layers read is one long pixel, so its channels need no padding."""
    return layer is wiring.input and all(isinstance(x, Dense) for x in wiring.consumers[layer])


def filter_shape(layer: Conv, wiring: Wiring) -> tuple[int, int, int]:
    """Its filters, their taps and each tap's channels, as they are stored."""
    if reads_flat_input(layer.source, wiring):
        return layer.channels, 1, layer.fan_in
    return layer.channels, layer.window.taps, layer.source.channels
