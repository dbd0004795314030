"""How tensors lie in GPU memory. kernels/layouts.cuh loads and stores them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from popcnn.backends.cuda.codegen.source import Constants, c_type, instantiate, slides
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8, Array, Format, TensorType
from popcnn.graph.window import Pair, Window
from popcnn.plan.buffers import halo
from popcnn.plan.convolutions import Convolution


class Operand(NamedTuple):
    """How a `Haloed` buffer holds a format."""

    name: str  # in C++
    label: str  # in the summary
    bits: int  # of a channel


OPERANDS = {
    BINARY: Operand("BINARY", "b1", 1),
    UINT8: Operand("UINT8", "u8", 8),
    FLOAT32: Operand("FLOAT32", "bf16x3", 48),  # three bfloat16 terms, whose sum is exact
}


@dataclass(frozen=True)
class Haloed:
    """What convolutions gather: [image][row][column][word], inside a halo of zeros.

        0 0 0 0 0 0
        0 a a a . 0      A window is one run of neighbouring words in each of its rows.
        0 a a a . 0
        0 a a a . 0
        0 0 0 0 0 0

    Pixels take a byte a channel, and floats three bfloat16. Bits take eight channels a byte, the
    first in the lowest bit. Within a group of 4, 2 or 1 words, whichever divides a pixel, bytes are
    interleaved so that a lane stores its own together. For a group of two words:

        byte             0   1   2   3   4   5   6   7
        first channel    0  32   8  40  16  48  24  56

    Levels of a few bits are a map of bits for each of their `planes`: [image][plane][row]...
    """

    format: Format
    channels: int
    extent: Pair
    before: Pair
    after: Pair
    most_interleaved: int = 4  # words; a grouped reader's share of a pixel must be whole groups
    level_bits: int = 0  # if its bits are the planes of levels, and not signs

    @classmethod
    def serving(cls, format: Format, tensor: TensorType, readers: Sequence[Convolution]) -> Haloed:
        (top, left), (bottom, right) = halo(readers)
        if format == UINT8:  # rows start on 16 bytes, for `stage_images`
            left, right = round_up(left, 4), round_up(right, 4)
        shares = (tensor.channels // reader.groups // 32 for reader in readers if reader.groups > 1)
        sides = (top, left), (bottom, right)
        bits = tensor.format.bits if format == BINARY and tensor.format.is_unsigned else 0
        return cls(format, tensor.channels, tensor.extent, *sides, math.gcd(4, *shares), bits)

    @property
    def planes(self) -> int:
        return max(self.level_bits, 1)

    @property
    def pixel_words(self) -> int:
        words = divide_up(self.channels * OPERANDS[self.format].bits, 32)
        # An even count lets a lane load two words at once.
        return words + words % 2 if self.format == BINARY and words > 1 else words

    @property
    def interleaved_words(self) -> int:
        return math.gcd(self.pixel_words, self.most_interleaved)

    def interleave(self, pixels: Array) -> Array:
        """From pixels in the order of their channels to their order in memory."""
        if self.format != BINARY:
            return pixels
        group = self.interleaved_words
        return pixels.reshape(-1, group, 4).transpose(0, 2, 1).reshape(pixels.shape)

    @property
    def padded_extent(self) -> Pair:
        rows, pitch = map(sum, zip(self.before, self.extent, self.after, strict=True))
        return rows, pitch

    @property
    def image_bytes(self) -> int:
        return self.planes * math.prod(self.padded_extent) * self.pixel_words * 4

    def emit(self, slot: int) -> str:
        shape = (self.channels, self.pixel_words, *self.padded_extent, *self.before)
        return instantiate("Haloed", slot, *shape, self.interleaved_words, self.planes)


@dataclass(frozen=True)
class ImageWords:
    """The caller's pixels, read where they are, as rows of words.

        bytes    R G B R | G B R G | B R G B | R G B R ...
        pixel    0     1       2       3       4

    It takes rows and strides of whole words, as RGB has at stride 4. A window then grows to whole
    words, with zero weights for the extra bytes, and a test on each word stands in for the halo.
    """

    channels: int
    extent: Pair
    format = UINT8
    pixel_words = planes = 1

    @staticmethod
    def can_serve(conv: Convolution) -> bool:
        pixels = conv.source_type
        whole_words = math.gcd(pixels.extent[1], conv.window.stride[1]) * pixels.channels % 4 == 0
        return conv.is_plain and whole_words

    @property
    def image_bytes(self) -> int:
        return self.extent[0] * self.extent[1] * self.channels

    def extra_bytes(self, window: Window) -> Pair:
        """How far each row of the window grows, to the left and to the right."""
        pad, size = window.pad_before[1], window.size[1]
        return -pad * self.channels % 4, (pad - size) * self.channels % 4

    def in_words(self, window: Window) -> Window:
        left, right = self.extra_bytes(window)
        return Window(
            (window.size[0], (left + window.size[1] * self.channels + right) // 4),
            (window.stride[0], window.stride[1] * self.channels // 4),
            (window.pad_before[0], (left + window.pad_before[1] * self.channels) // 4),
        )

    def emit(self, slot: int) -> str:
        return instantiate("ImageWords", slot, self.extent[0], self.extent[1] * self.channels // 4)


@dataclass(frozen=True)
class Planes:
    """Integers and floats between stages: [image][channel // 32][row][column][channel % 32].

    A quad of lanes holds 32 channels and the next quad the next pixel, so a warp moves whole cache
    lines whatever its tile. The last plane has only the octets of channels that are left. A lane
    moves at most 16 bytes at once, so four-byte values cut each plane in two:

        first piece     0 1 2 3   8  9 10 11   16 ... 27 | the next pixel ...
        second piece    4 5 6 7  12 13 14 15   20 ... 31 | the next pixel ...

    What lies past the last channel is undefined.
    """

    dtype: np.dtype[Any]
    channels: int
    extent: Pair

    @property
    def image_bytes(self) -> int:
        channels = round_up(self.channels, 8)
        return channels * self.extent[0] * self.extent[1] * self.dtype.itemsize

    def emit(self, slot: int) -> str:
        shape = (self.channels, *self.extent)
        return instantiate("Planes", slot, c_type(self.dtype), *shape)


@dataclass(frozen=True)
class Ring:
    """The last `length` pairs of pixels of a map, in shared memory: see chains.py.

    It is [channel // 32][piece][upper or lower pixel][pair % length][channel % 32], with the pieces
    of `Planes`.
    """

    dtype: np.dtype[Any]
    channels: int  # in whole tiles
    length: int

    @property
    def image_bytes(self) -> int:
        return 2 * self.length * self.channels * self.dtype.itemsize

    def emit(self, slot: int) -> str:
        return instantiate("Ring", slot, c_type(self.dtype), self.length)


@dataclass(frozen=True)
class InRegisters:
    """Floats that a thread hands straight to the next stage: see separable_stem.py."""

    channels: int
    extent: Pair
    lane_channels: int  # neighbours: 8, or 4 if there are at most 16
    dtype = FLOAT32.dtype
    image_bytes = 0

    def emit(self, slot: int) -> str:
        return instantiate("InRegisters", self.channels, *self.extent)


@dataclass(frozen=True)
class CallerArray:
    """An input or an output: dense NCHW, or NHWC for pixels."""

    tensor: TensorType
    is_pixels: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.format.dtype

    @property
    def image_bytes(self) -> int:
        return self.tensor.size * self.dtype.itemsize

    def emit(self, slot: int) -> str:
        channels_last = str(self.is_pixels).lower()
        shape = (self.tensor.channels, *self.tensor.extent)
        return instantiate("CallerArray", slot, c_type(self.dtype), *shape, channels_last)


Gathered = Haloed | ImageWords
Layout = Gathered | Planes | Ring | InRegisters | CallerArray


@dataclass(frozen=True)
class Place:
    """A layout, at a slot of the kernels' table of pointers. It prints as its C++ type."""

    layout: Layout
    slot: int  # if negative, the complement of an offset in shared memory

    def __str__(self) -> str:
        return self.layout.emit(self.slot)


def sliding_window(conv: Convolution, source: Place, constants: Constants) -> str:
    """The C++ type that reads a window value by value, through any pool or normalisation."""
    values = str(source)
    if pool := conv.source_pool:
        extent = pool.output_extent(conv.source_type.extent)
        values = instantiate("MaxPooled", source, *extent, *slides(pool))
    elif conv.normalize and isinstance(source.layout, CallerArray):
        tables = map(constants.add, (conv.normalize.mean, conv.normalize.scale))
        values = instantiate("Normalized", source, *tables)
    return instantiate("Sliding", values, *slides(conv.window))
