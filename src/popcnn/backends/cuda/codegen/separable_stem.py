"""A stem at a large batch: float filters on pixels, a 3x3 depthwise layer and a 1x1 layer.

As in stem.py, a thread walks down two columns of the first layer. A depthwise window keeps the sums
of its earlier lines in registers, and takes its other columns from the next quad of lanes. So a
warp's last quad only serves its neighbour:

    quad        0     1     2    ...    7
    sums       x x   x x   x x         x x
    windows    '-----'                         kernels/separable_stem.cuh runs it.
                     '-----'

The windows' results are the rows of the 1x1 layer's product, just as they lie in the lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from popcnn.backends.cuda.codegen import stem
from popcnn.backends.cuda.codegen.float_int8 import float_label
from popcnn.backends.cuda.codegen.layouts import InRegisters, Place
from popcnn.backends.cuda.codegen.source import Constants, instantiate
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.rounding import divide_up, even_share, round_up
from popcnn.graph.operations import Elementwise
from popcnn.graph.tensor import FLOAT32
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.stage import Plan, Stage, Store
from popcnn.plan.summary import KernelChoice

_WARPS = 8
_WARP_COLUMNS = 7  # quads that store
_BAND_LINES = 14
# What fits the registers: the first layer's steps, the depthwise layer's channels, the last one's.
_MOST_STEPS, _MOST_INNER_CHANNELS, _MOST_CHANNELS = 3, 32, 64
_SETUP_CYCLES = 3000


@dataclass(frozen=True, eq=False)
class SeparableStem:
    stages: range  # three
    first: Convolution
    depthwise: Convolution
    pointwise: Convolution
    target: Target
    threads = 32 * _WARPS
    headers = ("float_int8", "depthwise", "stem", "separable_stem")

    @property
    def _lane_channels(self) -> int:
        """Of the two inner maps."""
        return 4 if self.depthwise.groups <= 16 else 8

    @property
    def _width(self) -> int:
        return round_up(self.pointwise.weights.shape[0], 32)

    @property
    def _band(self) -> int:
        """The lines of a warp's task. It takes two at a time."""
        return 2 * even_share(divide_up(self.pointwise.source_type.extent[0], 2), _BAND_LINES // 2)

    @property
    def shared_bytes(self) -> int:
        return self._width * 32 * self.target.stored(FLOAT32.dtype).itemsize

    @property
    def on_chip(self) -> Mapping[str, Place]:
        maps = {conv.source: conv.source_type for conv in (self.depthwise, self.pointwise)}
        return {
            name: Place(InRegisters(each.channels, each.extent, self._lane_channels), -1)
            for name, each in maps.items()
        }

    def emit(self, steps: Sequence[str], tensors: Mapping[str, Place], constants: Constants) -> str:
        windows = stem.windows(self.first, tensors, 4 * self._lane_channels, self.target, constants)
        lines = instantiate("StemLines", steps[0], windows, self._lane_channels)
        shape = (self.threads, self._width // 4, self._band)
        return instantiate("separable_stem", lines, *steps[1:], *shape)

    def _tasks(self, batch: int) -> int:
        height, width = self.pointwise.source_type.extent
        strips = divide_up(width, _WARP_COLUMNS * 2 // self.depthwise.window.stride[1])
        return batch * strips * divide_up(height, self._band)

    def grid(self, batch: int) -> int:
        return min(divide_up(self._tasks(batch), _WARPS), self.target.multiprocessors)

    def cycles(self, batch: int) -> float:
        stride = self.depthwise.window.stride[0]
        line, product = 140 * self._lane_channels, 20 * self._width
        task = (self._band * stride + 3) * line + self._band / stride * product
        return _SETUP_CYCLES + divide_up(self._tasks(batch), self.grid(batch) * _WARPS) * task

    def choices(self) -> Iterator[KernelChoice]:
        operand = float_label(self.target)
        yield KernelChoice(f"mma {operand} 16x{4 * self._lane_channels}, sliding")
        yield KernelChoice("depthwise f32, sliding")
        yield KernelChoice(f"mma {operand} 16x{self._width}, sliding")


def find_separable_stems(plan: Plan, target: Target) -> Iterator[SeparableStem]:
    for at in range(len(plan.stages)):
        stages = plan.stages[at : at + 3]
        match [stage.conv for stage in stages if stage.conv and not stage.pool]:
            case [first, depthwise, pointwise] if (
                stem.can_slide(first, _MOST_STEPS)
                and _are_separable(depthwise, pointwise)
                and all(map(partial(_only_feeds, plan), stages, (depthwise, pointwise)))
            ):
                yield SeparableStem(range(at, at + 3), first, depthwise, pointwise, target)


def _are_separable(depthwise: Convolution, pointwise: Convolution) -> bool:
    window = depthwise.window
    return (
        depthwise.kernel.weights == pointwise.kernel.weights == FLOAT32
        and depthwise.is_depthwise
        and not depthwise.source_pool
        and (window.size, window.dilation) == ((3, 3), (1, 1))
        and window.stride in ((1, 1), (2, 2))
        and (pointwise.window, pointwise.groups) == (Window((1, 1)), 1)
        and depthwise.groups <= _MOST_INNER_CHANNELS
        and pointwise.weights.shape[0] <= _MOST_CHANNELS
    )


def _only_feeds(plan: Plan, stage: Stage, conv: Convolution) -> bool:
    """Whether the stage is all float arithmetic on its sums, for that convolution alone."""
    return (
        stage.stores == (Store(conv.source),)
        and sum(other.reads.count(conv.source) for other in plan.stages) == 1
        and not stage.loads
        and all(isinstance(node.operation, Elementwise) for node in stage.nodes)
    )
