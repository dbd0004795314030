"""Chains: runs of binary stages on one map that share a kernel, so that shortcuts stay on the chip.

A block walks down its images in pairs of pixels (`Pairs` in tiles.cuh), and each stage follows the
one before at the distance that a window reaches:

    pair       0 ................................ ->
    stage 1    ==========================####
    stage 2    ====================####                 # under way
    stage 3    ==============####                       = done
                             '---- ring -----'

Shared memory holds every stage's filters, one image of each map of bits, and a `Ring` of each
shortcut. kernels/chain.cuh runs it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from popcnn.backends.cuda.codegen.binary import window_steps
from popcnn.backends.cuda.codegen.layouts import (
    OPERANDS,
    CallerArray,
    Haloed,
    ImageWords,
    Layout,
    Place,
    Planes,
    Ring,
)
from popcnn.backends.cuda.codegen.source import Constants, instantiate
from popcnn.backends.cuda.codegen.table import kernel_of
from popcnn.backends.cuda.codegen.target import MEMORY_BYTES_PER_CYCLE, REGISTERS, Target
from popcnn.backends.rounding import divide_up, even_share, round_up
from popcnn.graph.tensor import BINARY, Format
from popcnn.plan.buffers import share_buffers
from popcnn.plan.convolutions import Convolution
from popcnn.plan.stage import Plan, Stage
from popcnn.plan.summary import KernelChoice

_TILE_PAIRS = 32
_MOST_STAGES = 6
# As measured on an H100: for a count of warpgroups, the share of cycles in which an instruction
# issues or the tensor cores work. And what a stage loses to its filters, or to a launch of its own.
_BUSY_SHARE = {3: 0.68, 4: 0.78, 5: 0.84}
_SETUP_CYCLES = 2500
_FULL_LOAD_PAIRS = 800  # of a block, at which chains are compared
_WORTHWHILE = 0.9  # of the time apart


@dataclass(frozen=True)
class Link:
    """A stage of a chain."""

    operand: Format
    lag: int  # in pairs, behind the first stage
    filters: int  # their offset in shared memory
    depth: int


@dataclass(frozen=True, eq=False)
class Chain:
    stages: range
    target: Target
    teams: int  # tiles under way
    width: int  # filters of a warpgroup
    groups: int  # warpgroups of a team
    links: Sequence[Link]
    on_chip: Mapping[str, Place]
    maps_end: int  # in shared memory
    shared_bytes: int
    pairs: int  # of an image
    pair_cycles: float
    headers = ("binary", "chain")

    @property
    def threads(self) -> int:
        return 128 * self.teams * self.groups

    def emit(self, steps: Sequence[str], tensors: Mapping[str, Place], constants: Constants) -> str:
        links = (
            instantiate("Link", step, link.lag, link.filters, self.width // 4, link.depth)
            for step, link in zip(steps, self.links, strict=True)
        )
        return instantiate("chain", self.teams, self.groups, self.maps_end, *links)

    def grid(self, batch: int) -> int:
        """A block takes whole images, so a small batch leaves multiprocessors idle."""
        return divide_up(batch, divide_up(batch, self.target.multiprocessors))

    def cycles(self, batch: int) -> float:
        """It errs on the high side. Teams idle as the first and the last tiles pass."""
        images = divide_up(batch, self.target.multiprocessors)
        pairs = images * self.pairs + (self.links[-1].lag + self.teams * _TILE_PAIRS) / 2
        return (pairs * self.pair_cycles + len(self.stages) * _SETUP_CYCLES) / _WORTHWHILE

    def choices(self) -> Iterator[KernelChoice]:
        for link in self.links:
            yield KernelChoice(f"wgmma {OPERANDS[link.operand].label} 64x{self.width}, chained")


def find_chains(
    plan: Plan, layouts: Mapping[Any, Layout], overwrites: Mapping[str, str], target: Target
) -> list[Chain]:
    """The chains that save the most time together. `layouts` is by tensor, or by staged stage."""
    last_reader = {name: at for at, stage in enumerate(plan.stages) for name in stage.reads}
    best: list[tuple[float, list[Chain]]] = [(0, [])]
    for stop in range(1, len(plan.stages) + 1):
        options = [best[-1]]
        for start in range(max(stop - _MOST_STAGES, 0), stop - 1):
            run = Run(plan, range(start, stop), layouts, overwrites, target)
            if not run.can_chain() or any(last_reader[name] >= stop for name in run.inner):
                continue
            earlier, chains = best[start]
            images = divide_up(_FULL_LOAD_PAIRS, run.pairs)
            for chain in run.chains():
                together = chain.cycles(images * target.multiprocessors)
                saved = (run.cycles_apart(images) - together) / images
                options.append((earlier + saved, [*chains, chain]))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


class Run:
    """Neighbouring stages that might become a chain."""

    def __init__(
        self,
        plan: Plan,
        at: range,
        layouts: Mapping[Any, Layout],
        overwrites: Mapping[str, str],
        target: Target,
    ) -> None:
        self._plan, self._at, self._layouts, self._overwrites = plan, at, layouts, overwrites
        self._stages = stages = plan.stages[at.start : at.stop]
        self._convs = {stage: stage.conv for stage in stages if stage.conv}
        self._domain, self._target = stages[0].domain, target
        self.pairs = divide_up(self._domain.extent[0], 2) * self._domain.extent[1]
        written = {s.name for stage in stages for s in stage.stores if s.output is None}
        self.inner = written & {name for stage in stages for name in stage.reads}

    def can_chain(self) -> bool:
        *earlier, last = self._stages
        if len(self._convs) < len(self._stages) or any(stage.pool for stage in earlier):
            return False
        is_even = self._domain.extent[0] % 2 == self._domain.extent[1] % 2 == 0
        if last.pool and not (is_even and last.pool.is_tiling and last.pool.size == (2, 2)):
            return False
        return all(
            stage.domain.shape == self._domain.shape
            and (conv.kernel.weights, conv.groups) == (BINARY, 1)
            and (conv.kernel.input == BINARY or stage is earlier[0])
            and (conv.source not in self.inner or conv.window.stride == (1, 1))
            and not any(store.part and store.name in self.inner for store in stage.stores)
            and all(isinstance(self._layouts[x], Planes) for x in self.inner & set(stage.loads))
            for stage, conv in self._convs.items()
        )

    def chains(self) -> Iterator[Chain]:
        """All that fit the registers and the shared memory."""
        for width in (32, 64, 128):
            groups = divide_up(self._domain.channels, width)
            most = min(REGISTERS // 128 // self._registers(width), max(_BUSY_SHARE))
            # One team alone would wait for itself at every stage.
            for teams in range(max(divide_up(min(_BUSY_SHARE), groups), 2), most // groups + 1):
                chain = self.chain(teams, width)
                if chain and chain.shared_bytes <= self._target.shared_bytes:
                    yield chain

    def chain(self, teams: int, width: int) -> Chain | None:
        inner_convs = (conv for conv in self._convs.values() if conv.source in self.inner)
        reach = max(map(self._reach, inner_convs), default=0)
        lags = [at * reach for at in range(len(self._stages))]
        lags[-1] = round_up(lags[-1], 2)  # a pool's two pairs lie in neighbouring quads
        # The next image overwrites a map from the top, so the last stage must have left that.
        if teams * _TILE_PAIRS + lags[-1] + reach > self.pairs:
            return None

        groups = divide_up(self._domain.channels, width)
        buffers, forms = self._buffers(lags, teams, groups * width)
        end = maps_end = round_up(8 * teams * len(lags), 16)  # after the barriers
        places = {}
        for buffer, form in forms.items():
            places[buffer] = Place(form, ~end)
            end += round_up(form.image_bytes, 16)
            maps_end = end if isinstance(form, Haloed) else maps_end
        end, links = round_up(end, 128), []
        for (stage, conv), lag in zip(self._convs.items(), lags, strict=True):
            steps, terms = self._products(stage)
            depth = even_share(divide_up(steps, 2), 3 if terms == 1 else 1)
            links.append(Link(conv.kernel.input, lag, end, depth))
            end += groups * steps * _columns(conv, width) * 32

        busy = sum(self._busy_cycles(stage, width) for stage in self._stages)
        memory = sum(self._memory_cycles(stage, self.inner) for stage in self._stages)
        cycles = _overlapped(busy / _BUSY_SHARE[teams * groups], memory)
        on_chip = {name: places[buffer] for name, buffer in buffers.items()}
        shape = (self._at, self._target, teams, width, groups)
        return Chain(*shape, links, on_chip, maps_end, end, self.pairs, cycles)

    def _reach(self, conv: Convolution) -> int:
        """How many pairs lie between a pair and the farthest that its windows touch."""
        rows, columns = conv.window.widest_padding
        return divide_up(rows, 2) * self._domain.extent[1] + columns

    def _buffers(
        self, lags: Sequence[int], teams: int, channels: int
    ) -> tuple[dict[str, Hashable], dict[Hashable, Layout]]:
        """Each inner tensor's buffer, and each buffer's layout: first the maps, then the rings."""
        touched = [[x for x in _touched(stage) if x in self.inner] for stage in self._stages]
        maps = {x: form for x in self.inner if isinstance(form := self._layouts[x], Haloed)}
        buffers: dict[str, Hashable] = {**share_buffers(touched, maps)}
        forms: dict[Hashable, Layout] = {buffer: maps[name] for name, buffer in buffers.items()}
        first_lags: dict[str, int] = {}
        for lag, names in zip(lags, touched, strict=True):
            for name in names:
                if isinstance(form := self._layouts[name], Planes):
                    buffer = buffers[name] = self._overwrites.get(name, name)
                    length = teams * _TILE_PAIRS + lag - first_lags.setdefault(buffer, lag)
                    forms[buffer] = Ring(form.dtype, channels, length)
        return buffers, forms

    def _products(self, stage: Stage) -> tuple[int, int]:
        """The steps of its filters, and the matrix instructions for each."""
        conv = self._convs[stage]
        source = self._layouts.get(stage) or self._layout(conv.source)
        if kernel_of(conv).reads_image_words:
            source = ImageWords(conv.source_type.channels, conv.source_type.extent)
        return window_steps(conv, source), 3 if isinstance(source, CallerArray) else 1

    def _layout(self, name: str) -> Layout:
        return self._layouts.get(name) or CallerArray(self._plan.types[name])

    # Costs, for one pair on one multiprocessor.

    def cycles_apart(self, images: int) -> float:
        width = 128 if self._domain.channels > 64 else 64
        busy = (self._busy_cycles(stage, width) / _BUSY_SHARE[4] for stage in self._stages)
        memory = (self._memory_cycles(stage, set()) for stage in self._stages)
        return (
            images * self.pairs * sum(map(_overlapped, busy, memory))
            + len(self._stages) * _SETUP_CYCLES
        )

    def _busy_cycles(self, stage: Stage, width: int) -> float:
        conv, (steps, terms) = self._convs[stage], self._products(stage)
        widest = self._value_bytes(_touched(stage)[1:])
        each_value = 2 if not widest else 9 if widest == 4 or conv.kernel.input != BINARY else 4
        instructions = 90 + each_value * width / 2 + (80 * steps if terms > 1 else 0)
        tile = instructions + steps * terms * _columns(conv, width) / 2
        return tile * divide_up(self._domain.channels, width) / _TILE_PAIRS

    def _memory_cycles(self, stage: Stage, on_chip: set[str]) -> float:
        moved = sum(self._layout(x).image_bytes for x in _touched(stage) if x not in on_chip)
        return moved / self.pairs / MEMORY_BYTES_PER_CYCLE

    def _registers(self, width: int) -> int:
        """For sums, tables, addresses, and the shortcuts that wait while the products run."""
        outer = ([x for x in stage.loads if x not in self.inner] for stage in self._stages)
        waiting = max(sum(self._value_bytes([name]) for name in names) for names in outer)
        widest = max(self._value_bytes(_touched(stage)[1:]) for stage in self._stages)
        return width // 2 + width * (max(widest, 2) + waiting) // 8 + 32

    def _value_bytes(self, names: Sequence[str]) -> int:
        """Of the widest number among these tensors. Bits count as none."""
        numbers = (each for name in names if (each := self._plan.types[name]).format != BINARY)
        return max((each.narrowest_dtype.itemsize for each in numbers), default=0)


def _touched(stage: Stage) -> list[str]:
    """Its convolution's source comes first."""
    return [*stage.reads, *(store.name for store in stage.stores)]


def _overlapped(busy: float, memory: float) -> float:
    return float((busy**3 + memory**3) ** (1 / 3))


def _columns(conv: Convolution, width: int) -> int:
    """Bits take 16 more, which count each window's set bits."""
    return width + (16 if conv.kernel.input == BINARY else 0)
