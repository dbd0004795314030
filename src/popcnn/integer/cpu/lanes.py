"""The order of a vector's 64-bit lanes.

On x86 the even channels come first, and then the odd ones. They are the low and the high halves of
the 32-bit vector's pairs, so widening, narrowing and `pmuldq` move nothing across lanes.
"""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.cpu.ir import I32, I64, Index, Type, Value, concatenate
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE

LANES = CHANNEL_MULTIPLE
_HALF = LANES // 2
_SPLIT = (*range(0, LANES, 2), *range(1, LANES, 2))
_JOINED = tuple(map(_SPLIT.index, range(LANES)))


@dataclass(frozen=True)
class LaneOrder:
    splits: bool = False

    def arranged(self, x: Value, bits: int) -> Value:
        """From the channels' order to that of values with so many bits."""
        return x.shuffle(_SPLIT) if self._applies(x, bits) else x

    def natural(self, x: Value, bits: int) -> Value:
        """The inverse."""
        return x.shuffle(_JOINED) if self._applies(x, bits) else x

    def position(self, channel: Index, bits: int) -> Index:
        if not self.splits or bits < I64.bits:
            return channel
        return (channel & -LANES) + channel % 2 * _HALF + channel % LANES // 2

    def cast(self, x: Value, element: Type) -> Value:
        if x.type.bits == element.bits or not self._applies(x, I64.bits):
            return x.to(element)
        if element is I64:
            pairs = x.as_lanes(I64)
            return concatenate([half.binary("ashr", 32) for half in (pairs << 32, pairs)])
        even, odd = x.shuffle(range(_HALF)), x.shuffle(range(_HALF, LANES))
        picks = (lane + lane % 2 * LANES for lane in range(LANES))
        return even.as_lanes(I32).shuffle(picks, (odd << 32).as_lanes(I32))

    def _applies(self, x: Value, bits: int) -> bool:
        return self.splits and bits == I64.bits and x.type.lanes > 0
