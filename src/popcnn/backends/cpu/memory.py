"""Where tensors lie: their layouts, their buffers, and the aligned memory that holds them.

    Packed        bits between stages   | c0-7 | c8-15 | .. | c0-7 | c8-15 | ..    bytes
                                        '---- pixel 0 ------'---- pixel 1 ----
    Interleaved   other values between  | c0 | c1 | c2 | .. | c0 | c1 | c2 | ..
                  stages, and pixels    '---- pixel 0 ------'---- pixel 1 ----
    Planar        the caller's NCHW     | p0 | p1 | p2 | .. | p0 | p1 | p2 | ..
                                        '--- channel 0 -----'--- channel 1 ---
    Haloed        floats for a padded   0 0 0 0 0      Interleaved, inside a halo of
                  float32 convolution   0 a b c d      zeros. A row's left margin is
                                        0 e f g h      the right margin of the row above.
                                        0 0 0 0 0 0

Pixels are in row order. A byte's lowest bit is its first channel, a set bit is +1, and the spare
bits of a pixel's last byte are 0.

In registers, a *word* of up to 32 channels of one pixel is a vector, or for bits one integer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeVar

import numpy as np

from popcnn.backends.cpu.ir import F32, I8, I16, I32, I64, Index, Type, Value, integer
from popcnn.backends.rounding import CACHE_LINE, divide_up, round_up
from popcnn.graph.tensor import BINARY, FLOAT32, Array, TensorType
from popcnn.graph.window import Pair
from popcnn.plan.stage import Store

Position = TypeVar("Position", Index, Array)

WORD = 32  # channels that the epilogue handles at once
LEAST_LANES = 8  # of a word in registers, so that its bits fill a byte
ALIGNMENT = CACHE_LINE  # which is also the widest vector
UNCACHED_BYTES = 1024 * 1024  # a tensor this large has left the second-level cache when it is read
_ALIASING = 1024  # bytes


def number_type(tensor: TensorType) -> Type:
    """The type in which kernels compute these numbers. It also holds `bound + 1`."""
    if tensor.format == FLOAT32:
        return F32
    return I16 if tensor.bound < 2**15 - 1 else I32


def register_lanes(channels: int) -> int:
    """The lanes of the vector that holds so many channels of a word."""
    return next(lanes for lanes in (LEAST_LANES, 16, WORD) if lanes >= channels)


@dataclass(frozen=True)
class Layout:
    """Of one image's tensor."""

    channels: int
    pixels: int
    element: Type

    @property
    def planes(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        """Elements for one pixel of one plane."""
        return self.channels // self.planes

    @property
    def size(self) -> int:
        """In bytes."""
        return self.planes * self.pixels * self.depth * self.element.size

    @property
    def pixel_size(self) -> int:
        """Bytes from a pixel to the next."""
        return self.depth * self.element.size

    @property
    def channel_size(self) -> int:
        """Bytes from a channel's number to the next channel's."""
        return self.element.size

    def index(self, y: Position, x: Position, width: int) -> Position:
        """The number of a pixel in memory, on a map of this width."""
        index: Position = y * width + x
        return index

    def address(self, image: Value, pixel: Index, channel: Index) -> Value:
        return image + pixel * self.pixel_size + channel * self.channel_size

    def load(self, image: Value, pixel: Index, channel: Index, count: int) -> Value:
        """`count` channels from `channel`, for bits a multiple of 8. Other lanes are 0."""
        stored = self.address(image, pixel, channel).load(self.element * count)
        return stored.resize(register_lanes(count))

    def store(self, image: Value, pixel: Index, channel: Index, count: int, value: Value) -> None:
        self.address(image, pixel, channel).store(value.resize(count))


@dataclass(frozen=True)
class Packed(Layout):
    element: Type = I8

    @property
    def depth(self) -> int:
        return divide_up(self.channels, 8)

    def address(self, image: Value, pixel: Index, channel: Index) -> Value:
        return image + pixel * self.depth + channel // 8

    def load(self, image: Value, pixel: Index, channel: Index, count: int) -> Value:
        stored = self.address(image, pixel, channel).load(integer(round_up(count, 8)))
        return stored.to(integer(register_lanes(count)), signed=False)

    def store(self, image: Value, pixel: Index, channel: Index, count: int, value: Value) -> None:
        self.address(image, pixel, channel).store(value.to(integer(round_up(count, 8))))


@dataclass(frozen=True)
class Interleaved(Layout):
    spare: int = field(default=0, kw_only=True)  # unused elements after each pixel

    @property
    def depth(self) -> int:
        return self.channels + self.spare


@dataclass(frozen=True)
class Haloed(Interleaved):
    """`pixels` counts the halo too."""

    extent: Pair
    above: int
    margin: int

    @classmethod
    def around(cls, tensor: TensorType, before: Pair, after: Pair) -> Haloed:
        (height, width), margin = tensor.extent, max(before[1], after[1])
        pixels = (before[0] + height + after[0]) * (margin + width) + margin
        return cls(tensor.channels, pixels, F32, tensor.extent, before[0], margin)

    def index(self, y: Position, x: Position, width: int) -> Position:
        pitch = self.margin + width
        return super().index(y, x, pitch) + (self.above * pitch + self.margin)

    def clear_gap(self, image: Value, row: Index) -> None:
        """Zeros the halo between a row and the one above. The row may be one past the last."""
        code, (height, width) = image.code, self.extent
        number = code.value(row, I64)
        start = code.value(self.index(row, 0, width), I64)
        first = (number > 0).choose(start - self.margin, 0)
        with code.loop(first, (number < height).choose(start, self.pixels)) as pixel:
            for channel, count in code.pieces(self.channels, WORD):
                self.address(image, pixel, channel).store(code.value(0, self.element * count))


@dataclass(frozen=True)
class Planar(Layout):
    @property
    def planes(self) -> int:
        return self.channels

    @property
    def channel_size(self) -> int:
        return self.pixels * self.element.size

    def load(self, image: Value, pixel: Index, channel: Index, count: int) -> Value:
        value = image.code.value(0, self.element * register_lanes(count))
        for lane, address in enumerate(self._addresses(image, pixel, channel, count)):
            value = value.with_lane(lane, address.load(self.element))
        return value

    def store(self, image: Value, pixel: Index, channel: Index, count: int, value: Value) -> None:
        for lane, address in enumerate(self._addresses(image, pixel, channel, count)):
            address.store(value.lane(lane))

    def _addresses(self, image: Value, pixel: Index, channel: Index, count: int) -> list[Value]:
        first = self.address(image, pixel, channel)
        return [first + lane * self.channel_size for lane in range(count)]


def inner_layout(tensor: TensorType, before: Pair = (0, 0), after: Pair = (0, 0)) -> Layout:
    """For a tensor that one stage leaves for another, which may want it padded."""
    pixels = tensor.size // tensor.channels
    if tensor.format == BINARY:
        return Packed(tensor.channels, pixels)
    if any(before + after):
        return Haloed.around(tensor, before, after)
    element = I8 if tensor.format.is_unsigned else number_type(tensor)
    # A tensor of more than three axes, such as decoded boxes, is written in plain order.
    return (Planar if len(tensor.shape) > 3 else Interleaved)(tensor.channels, pixels, element)


def staggered(layout: Layout) -> Layout:
    """Adds a cache line to pixels that would otherwise all map to a few sets of the cache."""
    if isinstance(layout, Interleaved) and layout.pixels > 1 and not layout.pixel_size % _ALIASING:
        return replace(layout, spare=ALIGNMENT // layout.element.size)
    return layout


def caller_layout(tensor: TensorType, is_pixels: bool = False) -> Layout:
    """For an input or an output. Bits are float32 there."""
    pixels = tensor.size // tensor.channels
    element = I8 if tensor.format.is_unsigned else I32 if tensor.format.is_int32 else F32
    channels_last = is_pixels or pixels == 1
    return (Interleaved if channels_last else Planar)(tensor.channels, pixels, element)


class Owner(Enum):
    CALLER = auto()
    THREAD = auto()  # it holds one image
    ROUND = auto()  # it holds all images of a round
    TILE = auto()  # the result of a chained stage, of which one tile is in scratch at a time


@dataclass(frozen=True)
class Place:
    """A buffer, or one of the caller's arrays: inputs, then outputs."""

    owner: Owner
    number: int
    layout: Layout


@dataclass(frozen=True)
class Placement:
    tensors: Mapping[str, Place]  # the inputs, and what stages leave for each other
    outputs: tuple[Place, ...]

    @property
    def arrays(self) -> list[Place]:
        """The caller's."""
        return [*(p for p in self.tensors.values() if p.owner is Owner.CALLER), *self.outputs]

    def place_of(self, store: Store) -> Place:
        return self.tensors[store.name] if store.output is None else self.outputs[store.output]


def allocate(size: int) -> Array:
    """Aligned bytes. Kernels need no zeros, but a subnormal in a spare lane would slow them."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -address(memory) % ALIGNMENT
    return memory[start : start + size]


def aligned_copy(array: Array) -> Array:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def table(fields: Sequence[int | Sequence[int]], kept: list[Array]) -> int:
    """The address of a new table of 64-bit fields, which is valid for as long as `kept` lives."""
    kept.append(aligned_copy(np.array(fields, np.uint64)))
    return address(kept[-1])


def address(array: Array) -> int:
    return int(array.ctypes.data)
