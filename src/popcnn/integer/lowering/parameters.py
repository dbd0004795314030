"""Parameters: their int8 forms, and the optimiser."""

from __future__ import annotations

from popcnn.integer.layers import Conv
from popcnn.integer.lowering.arithmetic import divide, round_wide, saturate
from popcnn.integer.lowering.context import Context
from popcnn.integer.lowering.stored import filter_shape
from popcnn.integer.lowering.tensors import Tensor
from popcnn.integer.numbers import INT8, INT32, MASTER_EXPONENT
from popcnn.integer.program.kernel import Level, padded
from popcnn.integer.program.recorder import Domain
from popcnn.integer.program.values import Value, clamp, constant, maximum, minimum, setting
from popcnn.integer.recipe import MOMENTUM_SCALE
from popcnn.integer.wiring import Role, Site


class Parameter:
    def __init__(self, context: Context, site: Site) -> None:
        self._context, self._site = context, site
        self._is_int8 = context.recipe.weights == "int8"
        self._level, self.domain = Level.CHANNEL, Domain(1, site.layer.channels)
        if isinstance(site.layer, Conv) and site.role is Role.WEIGHT:
            filters, taps, channels = filter_shape(site.layer, context.wiring)
            self._level, self.domain = Level.ELEMENT, Domain(padded(filters) * taps, channels)
        self._stored = context.read(site.name(), self._level)

    def rounded(self) -> Tensor:
        context, site = self._context, self._site
        if self._is_int8:
            return Tensor(self._stored, context.read(site.name("exponent")), INT8, self.domain)
        with context.apart():
            return context.round(site, self._as_tensor(self._stored))

    def add_to(self, x: Tensor) -> Tensor:
        """As a bias. Clamping `x` first saturates the sum within 32 bits."""
        bias = saturate(round_wide(self._master(), MASTER_EXPONENT - x.exponent), 2 * INT32)
        least, most = maximum(-INT32 - bias, -INT32).cast(32), minimum(INT32 - bias, INT32).cast(32)
        low = bias.cast(32)
        return x.map_channels(lambda value: clamp(value, least, most) + low, x.exponent, INT32)

    def update(self, total: Value, exponent: Value) -> None:
        """From its gradient's sum over the batch."""
        context, site, recipe = self._context, self._site, self._context.recipe
        master, before = self._master(), context.read(site.name("momentum"), self._level)
        push = divide(round_wide(total, exponent - MASTER_EXPONENT), recipe.batch)
        if site.role is Role.WEIGHT and recipe.decay:
            push += divide(master, recipe.decay)
        kept = divide(before.times_wide(constant(recipe.momentum)), MOMENTUM_SCALE)
        momentum = saturate(kept + push, INT32).cast(32)
        master = saturate(master.cast(64) - divide(momentum, self._rate()), INT32).cast(32)
        with context.apart():
            context.write(site.name("momentum"), momentum, self.domain)
            if self._is_int8:
                unrounded = self._as_tensor(context.keep(master, self.domain))
                context.round(site, unrounded, stochastic=True, into=site.name())
            else:
                context.write(site.name(), master, self.domain)

    def _rate(self) -> Value:
        recipe = self._context.recipe
        steps = setting(recipe.steps)
        rate = divide(steps.times_wide(setting(recipe.rate)), steps - self._context.step)
        return minimum(rate, INT32).cast(32)

    def _master(self) -> Value:
        if not self._is_int8:
            return self._stored
        k = self._context.read(self._site.name("exponent")) - MASTER_EXPONENT
        return saturate(round_wide(self._stored, k), INT32).cast(32)

    def _as_tensor(self, master: Value) -> Tensor:
        return Tensor(master, constant(MASTER_EXPONENT), INT32, self.domain)
