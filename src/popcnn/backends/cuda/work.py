"""What one image asks of a step: all that the choice of a tile depends on."""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Format
from popcnn.graph.window import Pair, Window


@dataclass(frozen=True, kw_only=True)
class Work:
    channels: int
    extent: Pair  # after the pool
    taps: int = 1  # of the pool
    held_bytes: int = 0  # that the epilogue keeps in registers for each value, across the product
    table_bytes: int = 0  # that it loads for each value
    traffic_bytes: int = 0

    @property
    def pixels(self) -> int:
        """The rows of the matrix product."""
        return self.extent[0] * self.extent[1]


@dataclass(frozen=True, kw_only=True)
class ThreadWork(Work):
    """A step with no product."""

    function: str  # its template
    items: int  # that the template hands to threads
    shared_values: int = 1  # of each item, which a team of threads may share out


@dataclass(frozen=True, kw_only=True)
class SignWork(Work):
    operand: Format
    steps: int  # matrix instructions along one window
    band: int  # the widest tile

    @property
    def blocks(self) -> int:
        return divide_up(self.steps, 2)


@dataclass(frozen=True, kw_only=True)
class NumberWork(Work):
    value_bytes: int  # 4 for floats, 2 for halves, 1 for int8 and pixels
    slices: int  # bytes of a weight: 4 for two halves, 2 for one, 1 for int8
    steps: int  # of 32 values, along one window
    unit: int  # channels that a lane loads at once
    band: int  # the widest tile
    shares_columns: bool = False  # of its pool, with its neighbour: see `SharingColumns`
    useful_share: float  # of the weights that are multiplied; the rest are zeros between groups

    @property
    def instructions(self) -> int:
        """Matrix instructions in a step. Split floats meet the high slices twice."""
        return 6 if self.value_bytes == 4 else self.slices


@dataclass(frozen=True, kw_only=True)
class DepthwiseWork(Work):
    value_bytes: int
    window: Window
    pools_its_source: bool
