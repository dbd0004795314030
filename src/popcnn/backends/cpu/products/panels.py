"""A product's filters, cut into panels as wide as a register tile. Each group starts a new one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from popcnn.backends.cpu.ir import Function, Index
from popcnn.backends.cpu.products.weights import pack_panels
from popcnn.backends.rounding import divide_up, pad_last
from popcnn.graph.tensor import Array


@dataclass(frozen=True)
class Panel:
    number: Index
    first: Index  # filter
    count: int
    group: Index


@dataclass(frozen=True)
class Panels:
    width: int
    groups: int
    filters: int  # in a group

    def pack(self, entries: Array) -> Array:
        """From (filters, steps) to (panels, steps, width)."""
        by_group = entries.reshape(self.groups, self.filters, -1).swapaxes(1, 2)
        filled = pad_last(by_group, self.width).swapaxes(1, 2)
        return pack_panels(filled.reshape(-1, entries.shape[1]), self.width)

    def covering(self, code: Function, first: Index, count: int) -> Iterator[Panel]:
        """Those with any of `count` filters from `first`. It yields inside the loops it writes."""
        width, filters = self.width, self.filters
        if self.groups == 1:
            for offset, length in code.pieces(count, width):
                yield Panel((first + offset) // width, first + offset, length, 0)
            return
        each = divide_up(filters, width)
        start, last = (
            n // filters * each + n % filters // width for n in (first, first + count - 1)
        )
        with code.loop(start, last + 1) as number:
            group = number // each
            yield Panel(number, group * filters + number % each * width, min(width, filters), group)
