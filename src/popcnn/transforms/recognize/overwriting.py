"""Signs that are made by assignment, as in `x[x >= 0] = 1` and then `x[x < 0] = -1`.

Until the last one, some levels of the staircase still hold the source's own value. NaN marks them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.tensor import Array
from popcnn.transforms.recognize.stairs import Stair, after_step, of_comparison
from popcnn.transforms.recognize.steps import COMPARISONS

_UNTOUCHED = np.full((1, 1), np.nan, np.float32)


class Overwriting:
    def __init__(self, stairs: Mapping[str, Stair], constants: Mapping[str, Array]) -> None:
        self._stairs, self._constants = stairs, constants
        self._partial: dict[str, Stair] = {}

    def stair_of(self, node: Node) -> Stair | None:
        """The step's staircase, if none of the source's own values is left in it."""
        first = node.operands[0]
        match node.operation:
            case ops.Select() if first in self._stairs:
                return self._selected(node, self._stairs[first])
            case ops.WithConstant(function) as step if function in COMPARISONS:
                return _compared(self._partial[first], step) if first in self._partial else None
            case ops.Clip(low, high) if first in self._partial:  # `x[x <= 0] = 0` has become one
                return self._if_whole(node.name, _clipped(self._partial[first], low, high))
        return None

    def _selected(self, node: Node, mask: Stair) -> Stair | None:
        branches = [x for name in node.operands[1:] if (x := self._branch(name, mask)) is not None]
        stair = after_step(node.operation, [mask, *branches]) if len(branches) == 2 else None
        return self._if_whole(node.name, stair)

    def _if_whole(self, name: str, stair: Stair | None) -> Stair | None:
        if stair and np.isnan(stair.values).any():
            self._partial[name] = stair
            return None
        return stair

    def _branch(self, name: str, mask: Stair) -> Stair | Array | None:
        if name == mask.source:
            return _UNTOUCHED
        known = self._stairs.get(name) or self._constants.get(name)
        if known is None:
            return self._partial.get(name)
        return (
            None if np.isnan(known.values if isinstance(known, Stair) else known).any() else known
        )


def _compared(partial: Stair, comparison: ops.WithConstant) -> Stair | None:
    untouched = replace(partial, values=np.isnan(partial.values).astype(np.float32))
    of_source = of_comparison(partial.source, comparison)
    of_assigned = after_step(comparison, [partial])
    if of_source is None or of_assigned is None:
        return None
    return after_step(ops.Select(), [untouched, of_source, of_assigned])


def _clipped(partial: Stair, low: float | None, high: float | None) -> Stair | None:
    stair: Stair | None = partial
    for limit, is_upper in ((low, False), (high, True)):
        if stair and limit is not None:
            value = np.full((1, 1), limit, np.float32)
            beyond = _compared(stair, ops.WithConstant("less_equal", value[0], is_upper))
            stair = beyond and after_step(ops.Select(), [beyond, value, stair])
    return stair
