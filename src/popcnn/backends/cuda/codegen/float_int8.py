"""Convolutions with float or int8 weights, as kernels/float_int8.cuh runs them.

Filters are [step][slice][column / 8][matrix]. A window is a row of units: octets of channels or
whole pixels of four bytes, tap by tap; or single values, channel by channel, where the source has
few channels or keeps them apart. A step is the next 32 values:

    value of the step        0 1 2 3 4 5 6 7 8 9 a b ...
    lane, for octets         0 0 0 0 0 0 0 0 1 1 1 1
    lane, for pixels         0 0 0 0 1 1 1 1 2 2 2 2
    lane, for single ones    0 1 2 3 0 1 2 3 0 1 2 3

A slice is what one matrix instruction takes, two words from each lane. A step is one slice of int8
or two of fp16. In float32 it is four: two of each weight's high fp16 term, then two of its low one.
A matrix is [word][column][lane], and columns are dealt as in binary.py.

A grouped convolution is dense over a band of filters, with zeros between the band's groups.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from popcnn.backends.cuda.codegen.layouts import (
    Haloed,
    InRegisters,
    Layout,
    Place,
    Planes,
    sliding_window,
)
from popcnn.backends.cuda.codegen.source import (
    Constants,
    Formula,
    c_type,
    instantiate,
    literal_or_table,
)
from popcnn.backends.cuda.codegen.target import REGISTERS, Path, Target
from popcnn.backends.cuda.codegen.tiles import THREADS, MatrixTile, Schedule, Shape, Tile, Work
from popcnn.backends.rounding import divide_up, even_share, pad_last
from popcnn.graph.tensor import FLOAT32, UINT8, Array, Format
from popcnn.plan import raw_sums
from popcnn.plan.convolutions import Convolution
from popcnn.plan.summary import KernelChoice

_STEP_VALUES = 32
_TOP_EXPONENT = 14  # of a scaled filter's largest weight; fp16 ends at 2**16
# A filter this many octaves below the largest still keeps 22 bits under the same scale.
_SHARED_SCALE_OCTAVES = 10
_PIXEL_CENTRE = 128  # what the kernel subtracts from each pixel, as it converts it to fp16
# Sums of pixels stay in the tensor cores, whose truncation would show in a longer window.
_MAX_PIXEL_TAPS = 128
_FULL_LOAD_PIXELS = 2**20
_CHUNK_BYTES = 2**16
_LABELS = {1: "u8", 2: "f16", 4: "f16x2"}  # by the bytes of a weight


def describe(
    conv: Convolution, weights: Array, source: Place, shape: Shape, constants: Constants
) -> tuple[str, Work]:
    multiplied = shape.target.stored(conv.kernel.input.dtype)
    loaded = UINT8.dtype if isinstance(source.layout, Haloed) else multiplied
    how, depth = _Gathering.choose(conv, source.layout, shape.band), weights.shape[3]
    pack = partial(how.pack, weights, conv.groups, multiplied, shape.padded_channels)
    packed_bytes = shape.padded_channels * how.steps * _STEP_VALUES * multiplied.itemsize
    cuda_type = instantiate(
        "FloatInt8Conv",
        *(c_type(loaded), multiplied.itemsize),
        sliding_window(conv, source, constants),
        int(conv.window.is_padded),
        *(how.unit, how.span, how.band),
        *(shape.channels // conv.groups, depth),
        constants.add_later(packed_bytes, pack),
        shape.padded_channels,
    )
    return cuda_type, FloatInt8Work(
        **vars(shape),
        value_bytes=loaded.itemsize,
        slices=multiplied.itemsize,
        steps=how.steps,
        unit=how.unit,
        useful_share=depth / (how.span * how.unit) if conv.groups > 1 else 1,
    )


def float_label(target: Target) -> str:
    """For the summary."""
    return _LABELS[target.stored(FLOAT32.dtype).itemsize]


def int8_sums(conv: Convolution) -> Formula:
    if conv.zero == 0:
        return Formula("raw_sums(raw)")
    return Formula("int8_sums(raw, {})", [raw_sums.byte_centres(conv)])


# Float filters are divided by powers of two, so that they suit fp16. Their sums undo that.


def scaled_filters(conv: Convolution) -> Array:
    return _scaled(conv.filters)


def float_sums(conv: Convolution) -> Formula:
    assert conv.bias is not None
    return biased_sums(_scales(conv.filters), conv.bias)


def biased_sums(scales: Array, biases: Array) -> Formula:
    """`raw * scales + biases`. The biases are by channel, or by border class and channel."""
    return Formula("biased_sums(raw, {}, {})", [literal_or_table(scales), literal_or_table(biases)])


def _scaled(weights: Array) -> Array:
    return np.asarray(weights / _scales(weights)[:, None, None, None])


def _scales(weights: Array) -> Array:
    largest = np.maximum(weights.max(axis=(1, 2, 3)), -weights.min(axis=(1, 2, 3)))
    exponents = np.frexp(np.where(largest > 0, largest, largest.max()))[1]
    if np.ptp(exponents) <= _SHARED_SCALE_OCTAVES:
        exponents[:] = exponents.max()
    return np.asarray(np.ldexp(np.float32(1), (exponents - 1 - _TOP_EXPONENT).clip(-126, 127)))


# A pixel is exact in fp16, so float filters can meet the pixels themselves, four bytes to a word.
# The normalisation then goes into the filters and the biases.


def can_read_whole_pixels(conv: Convolution) -> bool:
    is_small = conv.source_type.channels <= 4 and conv.window.taps <= _MAX_PIXEL_TAPS
    return conv.normalize is not None and conv.groups == 1 and is_small


def scaled_pixel_filters(conv: Convolution) -> Array:
    return _scaled(pad_last(_pixel_filters(conv), 4))


def pixel_sums(conv: Convolution) -> Formula:
    assert conv.normalize is not None and conv.bias is not None
    weights = _pixel_filters(conv)
    means = raw_sums.over_classes(conv, weights @ conv.normalize.mean)
    biases = conv.bias + _PIXEL_CENTRE * weights.sum(axis=(1, 2, 3)) - means
    return biased_sums(_scales(weights), biases.astype(np.float32))


def _pixel_filters(conv: Convolution) -> Array:
    assert conv.normalize is not None
    return conv.filters.astype(np.float64) * conv.normalize.scale


@dataclass(frozen=True)
class _Gathering:
    """How a convolution reads its source, and so how its filters are packed."""

    unit: int  # channels that a lane loads at once
    band: int  # filters that read the same channels
    firsts: tuple[int, ...]  # for each band, the first unit of a pixel that it reads
    span: int  # units of each tap
    steps: int

    @classmethod
    def choose(cls, conv: Convolution, source: Layout, band: int) -> _Gathering:
        if isinstance(source, Haloed):
            return cls.in_units(conv, 4, band)
        if isinstance(source, InRegisters):
            return cls.in_units(conv, source.lane_channels, band)
        singles = cls.in_units(conv, 1, band)
        if not isinstance(source, Planes):
            return singles
        octets = cls.in_units(conv, 8, band)
        return singles if 2 * singles.steps < octets.steps else octets

    @classmethod
    def in_units(cls, conv: Convolution, unit: int, band: int) -> _Gathering:
        filters, *_, depth = conv.weights.shape
        each, starts = filters // conv.groups, range(0, filters, band)
        firsts = [start // each * depth // unit for start in starts]
        ends = [divide_up(divide_up(min(s + band, filters), each) * depth, unit) for s in starts]
        span = max(end - first for first, end in zip(firsts, ends, strict=True))
        steps = divide_up(conv.window.taps * span * unit, _STEP_VALUES)
        return cls(unit, band, tuple(firsts), span, steps)

    def pack(self, weights: Array, groups: int, dtype: np.dtype[Any], padded: int) -> Array:
        """`dtype` is what the kernel multiplies: uint8, fp16, or float32 as two fp16 terms."""
        rows = self._as_windows(weights, groups)
        rows = np.pad(rows, [(0, padded - len(rows)), (0, -rows.shape[1] % _STEP_VALUES)])
        columns = rows.reshape(-1, 4, 4, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        by_load = columns.reshape(-1, 8, self.steps, 8 // self.unit, 4, self.unit)
        by_lane = by_load.swapaxes(3, 4).reshape(-1, 8, self.steps, 4, 8)
        if dtype.kind == "f":
            high = by_lane.astype(np.float16)
            terms = [high] if dtype == np.float16 else [high, (by_lane - high).astype(np.float16)]
            by_lane = np.concatenate(terms, axis=-1)
        words = np.ascontiguousarray(by_lane).view(np.uint32)
        return words.reshape(*words.shape[:4], -1, 2).transpose(2, 4, 0, 5, 1, 3)

    def _as_windows(self, weights: Array, groups: int) -> Array:
        filters, *_, depth = weights.shape
        taps, number = weights.reshape(filters, -1, depth), np.arange(filters)
        windows = np.zeros((*taps.shape[:2], self.span * self.unit), weights.dtype)
        band_starts = np.take(self.firsts, number // self.band) * self.unit
        starts = number // (filters // groups) * depth - band_starts
        edges = [0, *np.flatnonzero(np.diff(starts)) + 1, filters]
        for first, stop in itertools.pairwise(edges):
            windows[first:stop, :, starts[first] : starts[first] + depth] = taps[first:stop]
        return (windows.swapaxes(1, 2) if self.unit == 1 else windows).reshape(filters, -1)


@dataclass(frozen=True, kw_only=True)
class FloatInt8Work(Work):
    suits_single_launch = False

    value_bytes: int  # 4 for float32, 2 for fp16, 1 for uint8
    slices: int  # bytes of a weight: 4 for two fp16 terms, 2 for one, 1 for int8
    steps: int  # of 32 values, along one window
    unit: int  # channels that a lane loads at once
    useful_share: float  # of the weights that are multiplied; the rest are zeros between groups

    @property
    def instructions(self) -> int:
        """Matrix instructions in a step. Both terms of a float32 value meet the high slices."""
        return 6 if self.value_bytes == 4 else self.slices

    def ceiling(self, measured: Mapping[Format, float]) -> float:
        """The one measured for floats is that of six instructions a step."""
        return measured[UINT8] if self.slices == 1 else measured[FLOAT32] * 6 / self.instructions

    def choose_tile(self, schedule: Schedule) -> Tile:
        full_load = min(divide_up(_FULL_LOAD_PIXELS, self.pixels), 256)
        batch = full_load if schedule is Schedule.THROUGHPUT else 1
        any_size = schedule is not Schedule.SINGLE
        tiles = (tile for tile in self._candidates() if any_size or tile.threads == THREADS)
        return min(tiles, key=lambda tile: tile.busy_cycles(batch, tile.running_blocks(batch)))

    def _candidates(self) -> Iterator[FloatInt8Tile]:
        widths = [32, *(w for w in (64, 128) if w <= self.band and w < 2 * self.channels)]
        depths = (1, 2, 4, 8) if self.unit < 8 else (1, 2, 4)
        shapes = [
            (teams, rows, split, False)
            for teams, rows, split in itertools.product((1, 2, 3, 4, 8, 16), (16, 32), (1, 2, 4, 8))
            if 4 <= teams * split <= 16
            and split <= self.steps
            and not (self.shares_columns and rows > 16)
        ]
        if self.target.path is Path.WGMMA:
            shapes += [(4 * warpgroups, 16, 1, True) for warpgroups in (1, 2, 3, 4, 6)]
            shapes += [(4, 16, split, True) for split in (2, 3, 4) if split <= self.steps]
        for width, (teams, rows, split, on_wgmma) in itertools.product(widths, shapes):
            threads, all_rows = 32 * teams * split, teams * (rows - self.shares_columns)
            for depth in {even_share(divide_up(self.steps, split), most) for most in depths}:
                tile = FloatInt8Tile(self, threads, all_rows, width, depth, rows, split, on_wgmma)
                smallest = (width, rows, depth) == (32, 16, 1) and threads <= 256
                fits = smallest or tile.registers <= min(REGISTERS // threads, 255)
                if fits and self._suits(rows, width) and (chunk := tile.largest_chunk()):
                    yield replace(tile, chunk=chunk)

    def _suits(self, warp_rows: int, width: int) -> bool:
        """Where an int8 epilogue outweighs the products, more warps on wgmma measure faster."""
        is_int8_on_hopper = self.slices == 1 and self.target.path is Path.WGMMA
        return not (is_int8_on_hopper and warp_rows > 16 and (self.steps == 1 or width > 32))


@dataclass(frozen=True)
class FloatInt8Tile(MatrixTile):
    """`width` filters are in shared memory, `chunk` steps at a time.

    Each team of `split` warps takes `warp_rows` rows, `depth` steps to a pass.
    """

    work: FloatInt8Work
    warp_rows: int
    split: int
    on_wgmma: bool
    chunk: int = 0

    @property
    def passes(self) -> int:
        return divide_up(self.work.steps, self.split * self.depth)

    @property
    def streams(self) -> bool:
        """Whether the filters pass through shared memory again for every tile."""
        return self.chunk < self.passes * self.split * self.depth

    @property
    def step_bytes(self) -> int:
        return self.width * 32 * self.work.slices

    @property
    def scratch_bytes(self) -> int:
        return self.threads // 32 * self.warp_rows * self.width * 4 if self.split > 1 else 0

    @property
    def shared_bytes(self) -> int:
        return (2 if self.streams else 1) * self.chunk * self.step_bytes + self.scratch_bytes

    @property
    def registers(self) -> int:
        work, rows = self.work, self.warp_rows // 8
        sums = rows * self.width // 4 * (2 if work.value_bytes == 4 else 1)
        converted_bytes = max(work.value_bytes, min(work.slices, 2))
        windows = rows * self.depth * 2 * (work.value_bytes + converted_bytes)
        windows += 2 * self.depth if work.unit == 4 else 0  # each lane's offsets
        return sums + windows + rows * self.width * work.held_bytes // 16 + 24 + 6 * rows

    def largest_chunk(self) -> int:
        """All the steps, if they fit; else whole passes, in each of two buffers; else 0."""
        room = self.work.target.shared_bytes - self.scratch_bytes
        each_pass = self.split * self.depth
        if self.passes * each_pass * self.step_bytes <= room:
            return self.passes * each_pass
        most = min(room // 2, _CHUNK_BYTES) // (each_pass * self.step_bytes)
        return even_share(self.passes, most) * each_pass if most > 0 else 0

    def emit(self, step: str) -> str:
        shape = (self.warp_rows // 16, self.width // 4, self.split, self.depth, self.chunk)
        return instantiate("float_int8_conv", step, self.threads, *shape, int(self.on_wgmma))

    def grid(self, batch: int) -> int:
        room = max(self.work.target.multiprocessors // self.groups, 1)
        return self.groups * even_share(self.tiles(batch), room)

    def busy_cycles(self, batch: int, blocks: int) -> float:
        """The constants were fitted to the times of some 1,500 tiles on an H100."""
        work, warps, splits_floats = self.work, self.threads // 32, self.work.value_bytes == 4
        steps, sums = self.passes * self.depth, self.warp_rows * self.width / 32
        # Of one warp, for one tile: products of 16 rows by 8 channels, then other instructions.
        products = work.instructions * steps * sums / 4
        each_gather = 20 + (15 if work.unit == 1 else 0) + (60 if splits_floats else 0)
        others = steps * self.warp_rows / 8 * each_gather + 19 * sums + 45
        others += self.passes * (35 + (2.5 * sums if splits_floats else 0))
        others += 0 if self.on_wgmma else products / 2
        tensor = products * (1 if self.on_wgmma else 1.55)
        streamed = 2 * work.steps * self.step_bytes if self.streams else 0
        loads = (self.rows * work.steps * 32 * work.value_bytes + streamed) / 40
        alone = 570 * self.passes + 0.85 * others + 4 * tensor + 20 * (self.split - 1)
        rounds = self.rounds(batch, blocks) * work.taps
        busy = rounds * _overlapped(warps * tensor, warps * others / 3.7, loads, alone)
        memory = batch * work.traffic_bytes / blocks / 16 if batch > 1 else 0
        # A block that leaves room for the previous kernel's fetches its filters while that runs.
        starts_early = rounds == work.taps and self.registers * self.threads <= REGISTERS * 2 // 3
        filters = self.chunk * self.step_bytes / (150 if starts_early else 50)
        return 400 + filters + _overlapped(busy, memory)

    def choice(self, schedule: Schedule) -> KernelChoice:
        instruction = f"{'wgmma' if self.on_wgmma else 'mma'} {_LABELS[self.work.slices]}"
        reason = ""
        if self.work.target.path is Path.POPC:
            reason = "without tensor cores, matrix instructions are slow"
        elif (zeros := 1 - self.work.useful_share) > 0.3:
            reason = f"its groups are narrower than a tile: {zeros:.0%} of its work is on zeros"
        return KernelChoice(f"{instruction} {self.rows}x{self.width}", reason)


def _overlapped(*cycles: float) -> float:
    """A little more than the longest: they never overlap perfectly."""
    return float(sum(each**3 for each in cycles) ** (1 / 3))
