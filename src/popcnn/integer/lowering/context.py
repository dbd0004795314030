"""What all parts of one program share, and the rounding at its sites."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from popcnn.integer import draws
from popcnn.integer.layers import Layer
from popcnn.integer.lowering import arithmetic
from popcnn.integer.lowering.stored import StoredState
from popcnn.integer.lowering.tensors import Tensor
from popcnn.integer.numbers import INT8
from popcnn.integer.program import values
from popcnn.integer.program.kernel import Level
from popcnn.integer.program.recorder import Domain, Recorder
from popcnn.integer.program.values import CHANNEL, PIXEL, Value, if_less, maximum, minimum
from popcnn.integer.recipe import Recipe
from popcnn.integer.wiring import Role, Site, Wiring


class Mode(Enum):
    """Where exponents come from."""

    EXACT = auto()
    LAGGING = auto()
    EVALUATION = auto()


@dataclass(frozen=True)
class Share:
    """One worker's images of each batch."""

    first: int
    count: int


class Context(Recorder):
    def __init__(
        self, wiring: Wiring, recipe: Recipe, stored: StoredState, mode: Mode, share: Share
    ) -> None:
        super().__init__()
        self.wiring, self.recipe, self.mode, self.share = wiring, recipe, mode, share
        self.trains = mode is not Mode.EVALUATION
        self.step = stored.now["step"].load()
        # Of a gradient, and of its product with an activation.
        self.gradient_sums: dict[tuple[Tensor, Tensor], tuple[Value, Value]] = {}
        self._stored = stored
        self._step_key = mix(mix(values.setting(recipe.seed) + draws.GOLDEN) ^ self.step)
        self._lfsr = values.table(draws.LFSR_STATES)

    def domain(self, positions: int, channels: int) -> Domain:
        return Domain(self.share.count * positions, channels, self.share.first * positions, True)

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
        fits = self.mode is Mode.EXACT or (not self.trains and site.role is Role.WEIGHT)
        if fits:
            k = maximum(x.peak(self).bit_length() - site.limit.bit_length(), 0)
            k = maximum(k, x.exponent - site.cap) if site.role is Role.INPUT else k
            exponent = x.exponent - k
        else:
            exponent = self.read(site.name("target" if self.trains else "exponent"))
            k = x.exponent - exponent
        if self.trains and self.recipe.exponents == "lagging":
            self._aim(site, x.peak(self), k, exponent)

        def requantise(value: Value) -> Value:
            if stochastic:
                draw = self._draw(site, x)
                shifted = arithmetic.shift_stochastic(value, k, draw, fits and value.bits == 32)
            else:
                shifted = arithmetic.shift_nearest(value, k, x.bound)
            if fits:
                return arithmetic.saturate(shifted.cast(32), site.limit)
            return arithmetic.shift_left_saturating(shifted, k, site.limit)

        rounded = (replace(x, ends=()) if stochastic else x).map(requantise, exponent, site.limit)
        if into:
            rounded.value = self.write(into, rounded.value, x.domain)
        else:
            dtype = "int8" if site.limit == INT8 else "int16"
            rounded.value = self.keep(rounded.value, x.domain, dtype)
        # Stored, an exponent is not derived again from all the earlier layers'.
        if self.trains:
            written = self.write(site.name("exponent"), exponent)
            rounded.exponent = written if fits else exponent
        elif fits:
            rounded.exponent = self.keep(exponent, x.domain)
        return rounded

    def _aim(self, site: Site, peak: Value, k: Value, exponent: Value) -> None:
        now, finer = (arithmetic.round_wide(peak, shift) for shift in (k, k - 1))
        change = if_less(site.limit, now, -1, if_less(site.limit, finer, 0, 1))
        with self.apart():
            self.write(site.name("target"), minimum(exponent + change, site.cap))

    def _draw(self, site: Site, x: Tensor) -> Value:
        """An element's index is `row + CHANNEL`. The parts stay apart, so that few are summed."""
        key, domain = self.key(site), x.domain
        has_pixels = Level.PIXEL in x.value.level
        row = (PIXEL + domain.first_pixel) * domain.channels if has_pixels else values.constant(0)
        if self.recipe.generator == "lfsr":
            start = key % draws.LFSR_PERIOD + row
            return self._lfsr.gather((start + CHANNEL) % draws.LFSR_PERIOD) << 24
        return mix(key + row * draws.GOLDEN + CHANNEL * draws.GOLDEN)


def mix(x: Value) -> Value:
    for shift, factor in draws.MIXING:
        x = (x ^ x.shift_unsigned(shift)) * factor
    return x
