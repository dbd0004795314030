"""Strided views without data: what a chain of reshapes, transposes and slices comes to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]

# Images lie this far apart, so the batch's run never merges with another and is always known.
IMAGE_STRIDE = 2**48


class Run(NamedTuple):
    length: int
    stride: int

    @property
    def crosses_images(self) -> bool:
        return abs(self.stride) >= IMAGE_STRIDE


@dataclass(frozen=True)
class View:
    """Nested loops, one a run, that visit stored values in the order of an array of `shape`."""

    shape: Shape
    runs: tuple[Run, ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Iterable[int], runs: Iterable[Run], offset: int = 0) -> View:
        """With as few runs as possible, so that equal orders have equal runs."""
        merged: list[Run] = []
        for run in runs:
            if merged and merged[-1].stride == run.length * run.stride:
                merged[-1] = Run(merged[-1].length * run.length, run.stride)
            elif run.length != 1:
                merged.append(run)
        return cls(tuple(map(int, shape)), tuple(merged), offset)

    @classmethod
    def whole(cls, shape: Sequence[int], batch: int = 1) -> View:
        return cls.of(shape, [Run(batch, IMAGE_STRIDE), Run(math.prod(shape) // batch, 1)])

    def by_axis(self) -> list[list[Run]] | None:
        """Each axis's runs; None if a reshape has put an axis's end inside a run's step."""
        waiting, axes = list(reversed(self.runs)), []
        for length in self.shape:
            runs = []
            while length > 1:
                run = waiting.pop()
                if run.length % length == 0 and run.length > length:
                    waiting.append(Run(run.length // length, run.stride))
                    run = Run(length, run.stride * waiting[-1].length)
                elif length % run.length:
                    return None
                runs.append(run)
                length //= run.length
            axes.append(runs)
        return axes

    def by_stride(self) -> View:
        """The same values in the order in which they are stored."""
        runs = sorted(self.runs, key=lambda run: -abs(run.stride))
        return View.of([math.prod(self.shape)], runs, self.offset)


def from_axes(axes: Sequence[Sequence[Run]], offset: int) -> View:
    shape = [math.prod(run.length for run in runs) for runs in axes]
    return View.of(shape, (run for runs in axes for run in runs), offset)
