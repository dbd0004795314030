"""Convolutions with binary weights, on bits, pixels or floats, as kernels/binary.cuh runs them.

Filters are [block][plane][column][lane of the quad][4 words]; only those of few_bits.py have more
than one plane. A filter is first laid out like the window that it meets (see `Haloed`), and cut
into blocks of 16 words. A sum does not care about order, so within a block each lane takes the
words that it can load `unit` at a time:

    word of the block    0 1 2 3 4 5 6 7 8 9 a b c d e f
    lane, for unit 4     0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3
    lane, for unit 2     0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3
    lane, for unit 1     0 1 2 3 0 1 2 3 0 1 2 3 0 1 2 3

The caller's floats have no such layout. A lane's eight bfloat16 weights of a block meet its next
eight loads, and a quad's load is four taps of a row: [row][channel][tap // 4].

Lane t of a quad gets the sums of columns 2t and 2t + 1 of every eight, and should hold channels 8t
to 8t + 7 of every 32. So filters are dealt to the columns in this order:

    0 1 8 9 16 17 24 25   2 3 10 11 18 19 26 27   4 5 ...
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.backends.cuda.codegen.layouts import (
    OPERANDS,
    Gathered,
    Haloed,
    ImageWords,
    Layout,
    Place,
)
from popcnn.backends.cuda.codegen.source import (
    Constants,
    Formula,
    instantiate,
    literal_or_table,
    narrowed,
    slides,
)
from popcnn.backends.cuda.codegen.target import (
    LOAD_LATENCY,
    MEMORY_BYTES_PER_CYCLE,
    REGISTERS,
    Path,
)
from popcnn.backends.cuda.codegen.tiles import THREADS, MatrixTile, Schedule, Shape, Tile, Work
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.operations import Threshold
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8, Array, Format
from popcnn.plan import raw_sums
from popcnn.plan.convolutions import Convolution
from popcnn.plan.summary import KernelChoice

STEP_WORDS = 8  # of a window, in one matrix instruction
_BLOCK_WORDS = 16
_BFLOAT16_ONE, _BFLOAT16_MINUS_ONE = np.uint16(0x3F80), np.uint16(0xBF80)
_MAX_REACH_IN_PAIRS = 2**15 - 2  # `raw - level` must fit 16 signed bits
_MOST_UNROLLED = 144  # matrix instructions of a window's planes
_SHORT_STEPS = 9  # of a window that fits the registers beside any epilogue
_WARPGROUP_SETUP = 1700
_CACHE_BYTES_PER_CYCLE = 40  # from L2 to one multiprocessor


def has_whole_groups(conv: Convolution) -> bool:
    """A group must fill whole words of a pixel, and whole tiles of filters."""
    filters, *_, depth = conv.weights.shape
    return conv.groups == 1 or (depth % 32 == 0 and filters // conv.groups % 32 == 0)


def as_bfloat16(conv: Convolution) -> Array:
    return np.where(conv.weights.positive(), _BFLOAT16_ONE, _BFLOAT16_MINUS_ONE)


def splits_in_registers(conv: Convolution) -> bool:
    """Whether floats are better read where they lie than staged: wide rows fill a quad's loads."""
    rows, columns = conv.window.size
    return conv.source_type.channels <= 4 and rows <= 16 and 6 <= columns <= 16


def window_steps(conv: Convolution, layout: Layout) -> int:
    """The steps of its filters."""
    (rows, columns), depth = conv.window.size, conv.weights.shape[3]
    if isinstance(layout, ImageWords):
        words = layout.in_words(conv.window).taps
    elif isinstance(layout, Haloed):
        words = rows * columns * _tap_words(conv, layout)
    else:
        words = rows * depth * round_up(columns, 4) // 2
    return divide_up(words, STEP_WORDS)


def _tap_words(conv: Convolution, layout: Gathered) -> int:
    return layout.pixel_words if conv.groups == 1 else conv.weights.shape[3] // 32


def describe(
    conv: Convolution, weights: Array, source: Place, shape: Shape, constants: Constants
) -> tuple[str, Work]:
    if isinstance(source.layout, Gathered):
        operand, planes, terms, emit = source.layout.format, source.layout.planes, 1, _gathering
    else:
        operand, planes, terms, emit = FLOAT32, 1, 3, _splitting
    cuda_type, steps = (
        emit(conv, weights, source, shape, constants),
        window_steps(conv, source.layout),
    )
    height, width = conv.window.output_extent(conv.source_type.extent)
    is_halved = shape.taps == 4 and (height, width) == (2 * shape.extent[0], 2 * shape.extent[1])
    can_pair = is_halved or (shape.taps == 1 and height % 2 == 0)
    return cuda_type, BinaryWork(
        **vars(shape),
        operand=operand,
        steps=steps,
        terms=terms,
        planes=planes,
        weight_planes=conv.weights.format.bits,
        can_pair=can_pair,
    )


def _splitting(
    conv: Convolution, weights: Array, source: Place, shape: Shape, constants: Constants
) -> str:
    loads = pad_last(weights.swapaxes(2, 3), 4).reshape(len(weights), -1)
    by_lane = pad_last(loads, 32).reshape(len(weights), -1, 8, 4).swapaxes(2, 3)
    filters = _filters(by_lane, BINARY, 4, shape, constants)
    return instantiate("SplittingConv", source, *slides(conv.window), filters)


def _gathering(
    conv: Convolution, weights: Array, source: Place, shape: Shape, constants: Constants
) -> str:
    layout, window = source.layout, conv.window
    assert isinstance(layout, Gathered)
    tap_words = _tap_words(conv, layout)
    if isinstance(layout, ImageWords):
        rows = weights.reshape(*weights.shape[:2], -1)
        taps = np.pad(rows, [(0, 0), (0, 0), layout.extra_bytes(window)])
        window = layout.in_words(window)
    else:
        terms = weights.repeat(3, axis=-1) if layout.format == FLOAT32 else weights
        taps = layout.interleave(pad_last(terms, 4 * tap_words // weights.itemsize))
    # Units of four spread a last half block over two steps, where one would do.
    half_block_left = window_steps(conv, layout) % 2
    unit = math.gcd(layout.pixel_words, tap_words, 2 if half_block_left else 4)
    if source.slot < 0 and tap_words <= 4:
        unit = 1  # single words land where the instruction wants them, and meet no bank twice
    return instantiate(
        "BinaryConv",
        f"Operand::{OPERANDS[layout.format].name}",
        source,
        *slides(window),
        tap_words,
        shape.channels // conv.groups,
        unit,
        _filters(taps, conv.weights.format, unit, shape, constants),
    )


def _filters(weights: Array, format: Format, unit: int, shape: Shape, constants: Constants) -> str:
    """`weights` has all the filters of one plane, and then those of the next."""
    words = np.ascontiguousarray(weights).reshape(format.bits, shape.channels, -1).view(np.uint32)
    offset = constants.add(_pack(words, unit, shape.padded_channels))
    levels = instantiate("WeightFormat", format.low, format.step, format.bits)
    return instantiate("BinaryFilters", offset, shape.padded_channels, levels)


def _pack(words: Array, unit: int, columns: int) -> Array:
    """From a row of words for each plane and filter to the order in this module's diagrams."""
    planes, filters, count = words.shape
    words = np.pad(words, [(0, 0), (0, columns - filters), (0, -count % _BLOCK_WORDS)])
    by_lane = words.reshape(planes * columns, -1, 4 // unit, 4, unit).transpose(1, 0, 3, 2, 4)
    return by_lane.reshape(len(by_lane), -1, 4, 4, 2, _BLOCK_WORDS).swapaxes(2, 3)


# From accumulators to results. plan/raw_sums.py derives these.


def binary_sums(conv: Convolution) -> Formula:
    return Formula("binary_sums(raw, {})", [narrowed(raw_sums.weight_totals(conv))])


def binary_sums_in_pairs(conv: Convolution) -> Formula | None:
    if 2 * raw_sums.raw_reach(conv) > _MAX_REACH_IN_PAIRS:
        return None
    margins = (0x8000 - raw_sums.weight_totals(conv)).astype(np.uint16)
    return Formula("binary_sums_in_pairs(raw, {})", [margins])


def binary_sums_as_floats(conv: Convolution) -> Formula | None:
    """Its table is wider, which pays only where many pixels share it."""
    is_dense = conv.window.output_extent(conv.source_type.extent) == (1, 1)
    if is_dense or 2 * raw_sums.raw_reach(conv) >= 2**22:
        return None
    return as_floats(2, raw_sums.weight_totals(conv))


def as_floats(scale: int, totals: Array) -> Formula:
    """`scale * raw - totals`, where both terms are below 2**22."""
    offsets = (-1.5 * 2**23 - totals).astype(np.float32)
    return Formula(f"sums_as_floats<{scale}>(raw, {{}})", [literal_or_table(offsets)])


def pixel_sums(conv: Convolution) -> Formula:
    assert conv.normalize is not None
    scale = f"{conv.normalize.scale.view(np.uint32)[0]:#x}"
    return Formula("pixel_sums(raw, {}, {})", [raw_sums.pixel_centres(conv), scale])


def pixel_bound(conv: Convolution) -> float:
    assert conv.normalize is not None
    return conv.fan_in * conv.normalize.pixel_magnitude


def raw_threshold(conv: Convolution, threshold: Threshold) -> Formula:
    levels = raw_sums.raw_levels(conv, threshold)
    if raw_sums.raw_reach(conv) > _MAX_REACH_IN_PAIRS:
        return Formula("threshold(raw_sums(raw), {})", [levels])
    return Formula("threshold_in_pairs(raw, {})", [(0x8000 - levels).astype(np.uint16)])


@dataclass(frozen=True, kw_only=True)
class BinaryWork(Work):
    operand: Format
    steps: int  # of a filter
    terms: int  # matrix instructions for each step
    planes: int  # of the input
    weight_planes: int
    can_pair: bool  # whether its map and its pool suit `Pairs` in tiles.cuh

    @property
    def paired(self) -> bool:
        """Pooling bits after a short window, a thread does better to visit all four taps itself."""
        is_light = self.operand == BINARY and self.products < 9 and not self.held_bytes
        return self.can_pair and not (is_light and self.taps > 1)

    @property
    def can_load_ahead(self) -> bool:
        """Whether the next pair's windows can wait in registers, if there is room."""
        return self.paired and self.terms == self.planes == self.weight_planes == 1

    @property
    def blocks(self) -> int:
        return divide_up(self.steps, 2)

    @property
    def products(self) -> int:
        """The matrix instructions for a window, if each takes all the planes of the weights."""
        return self.steps * self.terms * self.planes

    def ceiling(self, measured: Mapping[Format, float]) -> float:
        return measured[self.operand] / (self.planes * self.weight_planes)

    def choose_tile(self, schedule: Schedule) -> Tile:
        if schedule is Schedule.THROUGHPUT:
            return self._warpgroup_tile() or self._wide_warp_tile()
        # The smallest tile, with a long window shared among warps that would otherwise idle.
        is_light = self.planes * self.weight_planes <= 2
        threads = 2 * THREADS if is_light and schedule is Schedule.LATENCY else THREADS
        most = min(self._deepest(threads, 16, 32), 3)
        candidates = [
            WarpTile(self, threads, 16, 32, even_share(divide_up(self.blocks, split), most), split)
            for split in (1, 2, 4, 8)
            if split <= self.blocks
        ]
        return min(candidates, key=lambda tile: tile.busy_cycles(1, self.target.multiprocessors))

    def _deepest(self, threads: int, rows: int, width: int) -> int:
        """How many blocks of a warp's operands fit its registers, beside its sums."""
        rows, columns = rows * self.planes, width * self.weight_planes
        left = min(REGISTERS // threads, 255) - rows * columns // 32 - 36
        return max(left // ((rows + columns) // 2), 1)

    def _warpgroup_tile(self) -> WarpgroupTile | None:
        target = self.target
        if target.path is not Path.WGMMA or (self.planes > 1 and self.products > _MOST_UNROLLED):
            return None
        candidates = []
        # Over a very long window, the compiler runs out of registers for deep batches of loads.
        blocks = self.blocks * self.planes
        depths: tuple[int, ...] = (5, 3, 2) if blocks <= 10 else (3, 2)
        if self.terms > 1:
            depths = (2, 1) if self.blocks <= 10 else (1,)
        widths = [width for width in (128, 64, 32) if width * self.weight_planes <= 128]
        for width, most in itertools.product(widths, depths):
            tile = WarpgroupTile(self, 128, 64, width, even_share(blocks, most))
            most_that_pay = 4 if self.held_bytes else 6 if blocks == 1 else 5
            warpgroups = min(tile.most_warpgroups, most_that_pay)
            if warpgroups >= 3 and width <= self.band and tile.shared_bytes <= target.shared_bytes:
                candidates.append(replace(tile, threads=128 * warpgroups))

        fewest_cycles = min(candidates, key=lambda tile: tile.image_cycles, default=None)
        return self._tile_for_memory(candidates) or fewest_cycles

    def _tile_for_memory(self, candidates: Sequence[WarpgroupTile]) -> WarpgroupTile | None:
        """A stage that waits on memory gains more from many warps than from a wide tile."""
        memory = self.traffic_bytes / MEMORY_BYTES_PER_CYCLE
        margin = 1.3 if self.held_bytes and self.can_load_ahead else 1.7
        waiting = [t for t in candidates if t.width > 32 and margin * t.image_cycles < memory]
        if not waiting:
            return None
        best = max(waiting, key=lambda tile: tile.threads)
        if self.can_load_ahead and self.steps <= 2 * _SHORT_STEPS:
            best = replace(best, depth=self.blocks)  # or the rest would wait behind a shortcut
            if self.steps > _SHORT_STEPS:
                best = replace(best, threads=min(best.threads, 128 * best.most_warpgroups))
        # With four-byte shortcuts, two warpgroups saturate the memory, and more are slower.
        saturates = self.held_bytes == 4 and self.taps == 1 and 2.5 * best.image_cycles < memory
        has_long_epilogue = self.paired and self.table_bytes >= 12  # which a third one hides
        return replace(best, threads=2 * 128) if saturates and not has_long_epilogue else best

    def _wide_warp_tile(self) -> WarpTile:
        width = 32 if min(self.channels, self.band) <= 32 or self.held_bytes > 4 else 64
        # Planes take the place of rows and columns, up to 128 sums for a thread.
        rows = 32 if self.planes <= 2 and self.planes * self.weight_planes <= 4 else 16
        width = width if rows * self.planes * width * self.weight_planes <= 32 * 128 else 32
        depth = min(self.blocks, 2 if self.terms == 1 else 1, self._deepest(256, rows, width))
        threads = 384 if depth == 1 and self.planes * self.weight_planes == 1 else 256
        return WarpTile(self, threads, rows, width, depth, split=1)


@dataclass(frozen=True)
class WarpgroupTile(MatrixTile):
    """On wgmma, which takes 64 rows. `depth` counts blocks of 16 words."""

    work: BinaryWork

    @property
    def columns(self) -> int:
        """Bits take 16 more, which count each window's set bits."""
        return self.width * self.work.weight_planes + (16 if self.work.operand == BINARY else 0)

    @property
    def shared_bytes(self) -> int:
        return self.work.steps * self.columns * 32

    @property
    def most_warpgroups(self) -> int:
        """Windows and tables take turns in the same registers; addresses take about 32."""
        work = self.work
        spare = 16 if work.planes > 1 and work.blocks * work.planes > 10 else 0
        passing = max(8 * self.depth * work.terms + spare, self.width * work.table_bytes // 16)
        offsets = work.steps if work.operand == UINT8 else 0  # each lane's
        registers = self.columns // 2 + passing + self.width * work.held_bytes // 8 + 32 + offsets
        return REGISTERS // 128 // registers

    @property
    def ahead(self) -> str:
        """See `Ahead` in binary.cuh. A long window leaves the epilogue too few registers."""
        work = self.work
        if work.can_load_ahead and (work.steps <= _SHORT_STEPS or self.depth == work.blocks):
            return "TO_REGISTERS"
        return "TO_L2" if work.terms > 1 else "NOWHERE"

    @property
    def issue_cycles(self) -> float:
        """For one tile, when other warpgroups hide its waits: products, epilogue and addresses."""
        doubling = (self.work.planes - 1) * self.columns / 2
        return self.work.products * max(self.columns / 2, 40) + doubling + 1.5 * self.width + 100

    @property
    def image_cycles(self) -> float:
        return self.groups * self.issue_cycles * self.work.pixels * self.work.taps / 64

    def emit(self, step: str) -> str:
        shape = (step, self.threads, self.width // 4, self.depth)
        if self.work.paired:
            return instantiate("paired_conv", *shape, f"Ahead::{self.ahead}")
        return instantiate("warpgroup_conv", *shape)

    def grid(self, batch: int) -> int:
        room = max(self.work.target.multiprocessors // self.groups, 1)
        return self.groups * min(self.tiles(batch), room)

    def tiles(self, batch: int) -> int:
        return super().tiles(batch * self.work.taps if self.work.paired else batch)

    def busy_cycles(self, batch: int, blocks: int) -> float:
        tiles = self.rounds(batch, blocks) * (1 if self.work.paired else self.work.taps)
        passes = divide_up(self.work.blocks * self.work.planes, self.depth)
        alone = passes * LOAD_LATENCY + self.issue_cycles
        return max(tiles * self.issue_cycles, divide_up(tiles, self.threads // 128) * alone)

    def cycles(self, batch: int, blocks: int) -> float:
        setup = _WARPGROUP_SETUP + self.shared_bytes / _CACHE_BYTES_PER_CYCLE
        return max(setup + self.busy_cycles(batch, blocks), super().cycles(batch, blocks))

    def choice(self, schedule: Schedule) -> KernelChoice:
        return KernelChoice(f"wgmma {OPERANDS[self.work.operand].label} 64x{self.width}")


@dataclass(frozen=True)
class WarpTile(MatrixTile):
    """On one warp, or on `split` warps that share out the window's blocks."""

    work: BinaryWork
    split: int

    @property
    def shared_bytes(self) -> int:
        return self.threads // 32 * self.rows * self.width * 4 if self.split > 1 else 0

    def emit(self, step: str) -> str:
        shape = (self.rows // 16, self.width // 4, self.split, self.depth)
        return instantiate("warp_conv", step, self.threads, *shape)

    def grid(self, batch: int) -> int:
        # In a multiple of `groups`, a block's warps share their filters through the L1 cache.
        full, groups = self.work.target.multiprocessors, self.groups
        return min(self.tiles(batch) * groups, full - full % groups if 8 * groups < full else full)

    def busy_cycles(self, batch: int, blocks: int) -> float:
        work, teams = self.work, self.threads // 32 // self.split
        tasks = self.rounds(batch, blocks)
        passes = divide_up(divide_up(work.blocks, self.split), self.depth)
        alone = passes * LOAD_LATENCY + 300 + (100 + 20 * self.split if self.split > 1 else 0)
        alone += 100 * (work.planes * work.weight_planes - 1)
        # 64 bytes each, at 64 bytes a cycle.
        loads = work.blocks * (self.rows * work.planes + self.width * work.weight_planes)
        issue = (100 * self.split + self.rows * self.width / 4) / 2
        return work.taps * (divide_up(tasks, teams) * alone + tasks * (loads + issue))

    def choice(self, schedule: Schedule) -> KernelChoice:
        operand, path = self.work.operand, self.work.target.path
        shape = f"{OPERANDS[operand].label} {self.rows}x{self.width}"
        if path is Path.POPC:
            return KernelChoice(f"popc {shape}", "this path has no tensor cores")
        if operand == FLOAT32 and (path is Path.XOR or self.work.target.capability < 80):
            return KernelChoice(f"fma {shape}", "Turing's tensor cores lack bfloat16")
        instruction = path.value if operand == BINARY and path is not Path.WGMMA else "mma"
        reason = ""
        if schedule is not Schedule.THROUGHPUT:
            reason = "POPCNN_CUDA_SCHEDULE asks for small tiles"
        elif path is Path.WGMMA:
            reason = "not on wgmma: its filters exceed shared memory, or its code the registers"
        return KernelChoice(f"{instruction} {shape}", reason)
