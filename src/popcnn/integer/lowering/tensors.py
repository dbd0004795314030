"""A tensor whose values and exponent are expressions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from popcnn.integer.program.kernel import Level
from popcnn.integer.program.recorder import Domain, Recorder
from popcnn.integer.program.values import Value, maximum


@dataclass(eq=False)
class Tensor:
    value: Value
    exponent: Value
    bound: int  # of its magnitudes
    domain: Domain
    # Uniform values among which its largest magnitude is: its least and its greatest, of all
    # channels or of each. A monotone step maps them too, which saves a pass over the tensor.
    ends: tuple[Value, ...] = ()
    is_unsigned: bool = False

    def map(self, step: Callable[[Value], Value], exponent: Value, bound: int) -> Tensor:
        """`step` is monotone, keeps 0 and the sign, and is the same for all channels."""
        ends = tuple(map(step, self.ends))
        return Tensor(step(self.value), exponent, bound, self.domain, ends, self.is_unsigned)

    def map_channels(self, step: Callable[[Value], Value], exponent: Value, bound: int) -> Tensor:
        """`step` is monotone in each channel."""
        ends = tuple(step(end) for end in self.ends if end.level is Level.CHANNEL)
        return Tensor(step(self.value), exponent, bound, self.domain, ends)

    def peak(self, recorder: Recorder) -> Value:
        """Its largest magnitude, which is measured if it does not follow from earlier ones."""
        if self.value.level is Level.CHANNEL:
            return abs(self.value).largest()
        if not self.ends:
            self.ends = (recorder.maximum(self.value, self.domain, Level.SCALAR),)
            if not self.is_unsigned:
                self.ends += (-recorder.maximum(-self.value, self.domain, Level.SCALAR),)
        return functools.reduce(maximum, map(abs, self.ends)).largest()


# From a layer's incoming gradient to the one that it passes back.
Backward = Callable[[Tensor], Tensor]
