"""Fixed-point tensors as expressions, and their rounding, division and roots.

Exponents change as a run goes on, so the counts of the shifts here are known only at run time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from popcnn.integer import draws
from popcnn.integer.numbers import CEILING, INT32
from popcnn.integer.program.fusion import Domain, Recorder
from popcnn.integer.program.kernel import Level
from popcnn.integer.program.values import Operand, Value, clamp, constant, if_less, maximum

_SIGN = -(2**31)


@dataclass(eq=False)
class Tensor:
    """The values `value` * 2**-`exponent`."""

    value: Value
    exponent: Value
    bound: int  # of its magnitudes
    domain: Domain
    # Its least and greatest values, over all channels or of each, where they are known. A monotone
    # step maps them too, so the result's largest magnitude needs no pass over the tensor.
    extremes: tuple[Value, ...] = ()
    is_unsigned: bool = False

    def map(self, step: Callable[[Value], Value], exponent: Value, bound: int) -> Tensor:
        """`step` is monotone, keeps 0 and the sign, and is the same for all channels."""
        extremes = tuple(map(step, self.extremes))
        return Tensor(step(self.value), exponent, bound, self.domain, extremes, self.is_unsigned)

    def map_channels(self, step: Callable[[Value], Value], exponent: Value, bound: int) -> Tensor:
        """`step` is monotone in each channel."""
        extremes = tuple(step(x) for x in self.extremes if x.level is Level.CHANNEL)
        return Tensor(step(self.value), exponent, bound, self.domain, extremes)

    def peak(self, recorder: Recorder) -> Value:
        """Its largest magnitude, which is measured unless its extremes are known."""
        if self.value.level is Level.CHANNEL:
            return abs(self.value).largest()
        if not self.extremes:
            self.extremes = (recorder.maximum(self.value, self.domain, Level.SCALAR),)
            if not self.is_unsigned:
                self.extremes += (-recorder.maximum(-self.value, self.domain, Level.SCALAR),)
        return functools.reduce(maximum, map(abs, self.extremes)).largest()


def width(bound: int) -> int:
    return 32 if bound <= INT32 else 64


def saturate(x: Value, limit: Operand) -> Value:
    return clamp(x, -limit, limit)


def shift_nearest(x: Value, k: Value, bound: int) -> Value:
    """x / 2**max(k, 0), with ties going up."""
    right = clamp(k, 0, x.bits - 1)
    if bound < 1 << x.bits - 2:
        return x + (constant(1, x.bits) << right).shift_unsigned(1) >> right
    return (x >> right) + (x >> clamp(k - 1, 0, x.bits - 1) & clamp(k, 0, 1))


def shift_stochastic(x: Value, k: Value, draw: Value, is_short: bool) -> Value:
    """x / 2**max(k, 0), rounded by a 32-bit draw. `is_short` promises that k is at most 32."""
    coarse = x if is_short else x >> clamp(k - 32, 0, x.bits - 1)
    if x.bits == 64:
        right = clamp(k, 0, 32)
        return coarse + (draw.cast(64) & 2**32 - 1).shift_unsigned(32 - right) >> right
    # The result goes up if the draw and the dropped bits, at the top of a word, carry out of it.
    dropped = coarse * (clamp(k, 0, 1) << clamp(32 - k, 0, 31))
    return (x >> clamp(k, 0, 31)) + if_less(dropped ^ INT32, draw ^ _SIGN, 1, 0)


def shift_left_saturating(x: Value, k: Value, limit: int) -> Value:
    """x * 2**max(-k, 0), in 32 bits. `limit` is one less than a power of two, and below 2**30."""
    left = clamp(-k, 0, limit.bit_length())
    return saturate(saturate(x, (constant(limit) >> left) + 1).cast(32) << left, limit)


def round_wide(x: Value, k: Value) -> Value:
    """x / 2**k in 64 bits, for any k."""
    left = clamp(-k, 0, CEILING.bit_length() - 1)
    rounded = shift_nearest(x.cast(64), k, CEILING)
    return saturate(rounded, constant(CEILING, 64) >> left) << left


def divide(a: Value, n: Operand) -> Value:
    """To the nearest, with ties going up. It cannot overflow."""
    sign = a >> a.bits - 1
    floor = (a ^ sign) // n ^ sign
    rest = a - floor * n
    return floor + if_less(rest, n - rest, 0, 1)


def square_root(x: Value, bits: int) -> Value:
    """The floor of the root of a 64-bit value, which has at most `bits` bits itself."""
    root = constant(0)
    for bit in reversed(range(bits)):
        trial = root + (1 << bit)
        root = if_less(x, trial.times_wide(trial), root, trial)
    return root


def mix(x: Value) -> Value:
    """`draws.mix`, as an expression."""
    for shift, factor in draws.MIXING:
        x = (x ^ x.shift_unsigned(shift)) * factor
    return x
