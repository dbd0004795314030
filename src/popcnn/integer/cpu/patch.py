"""A tile of an `int8` array as words in scratch, with its padding, so that no loop meets a border.

plain         | c0 c1 c2 c3 | c4 c5 c6 c7 | ..      a word holds neighbouring channels
interleaved   | c0 c0 c0 c0 | c1 c1 c1 c1 | ..      a word holds neighbouring images
"""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import I8, I32, I64, Index, Value, concatenate, minimum
from popcnn.backends.rounding import divide_up, even_share
from popcnn.graph.window import Pair
from popcnn.integer.cpu.frame import Frame, fill
from popcnn.integer.cpu.multiplier import WORD, Multiplier
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE

_ALIASING_PITCH = 512  # pixels a multiple of this apart would meet in a few sets of the cache


@dataclass(frozen=True)
class Source:
    start: Value
    images: int
    size: Pair
    pitch: int  # its padded channels
    channels: int  # those to take


@dataclass(frozen=True)
class Tiles:
    """A tile is a band of one image's rows, or several whole images."""

    images: int
    rows: int
    bands: int  # in an image
    count: int

    @staticmethod
    def of(images: int, rows: int, most_rows: int, parts: int) -> Tiles:
        most_rows = max(min(most_rows, divide_up(images * rows, parts)), 1)
        band = even_share(rows, most_rows)
        together = even_share(divide_up(images, parts), max(most_rows // rows, 1))
        bands = divide_up(rows, band)
        return Tiles(together, band, bands, divide_up(images, together) * bands)

    def corner(self, tile: Index) -> tuple[Index, Index]:
        """Its first image and row."""
        return tile // self.bands * self.images, tile % self.bands * self.rows


class Patch:
    """`shape` is its images, rows and columns, and `left` the source's column at its first."""

    def __init__(
        self,
        frame: Frame,
        multiplier: Multiplier,
        source: Source,
        shape: tuple[int, int, int],
        left: int,
        interleaves: bool,
        bias: int,
    ) -> None:
        self._code, self._multiplier, self._source = frame.code, multiplier, source
        self._shape, self._left, self._bias = shape, left, bias
        self._images = multiplier.depth if interleaves else 1  # in a word
        self._channels = multiplier.depth // self._images
        self.words = divide_up(source.channels, self._channels)  # of a pixel
        self.pitch = self.words * WORD
        if self.pitch % _ALIASING_PITCH == 0:
            self.pitch += memory.ALIGNMENT
        self.row_pitch = shape[2] * self.pitch
        self.image_pitch = shape[1] * self.row_pitch
        self.start = frame.take(shape[0] * self.image_pitch)
        if left < 0 or left + shape[2] > source.size[1]:
            fill(self.start, shape[0] * self.image_pitch, bias)

    def pack(self, first: Index, top: Index) -> None:
        """From neighbour `first`, which counts interleaved ones as one. What is outside is 0."""
        code, source, (height, width) = self._code, self._source, self._source.size
        with code.loop(0, self._shape[0]) as neighbour, code.loop(0, self._shape[1]) as row:
            target = self.start + neighbour * self.image_pitch + row * self.row_pitch
            y, image = (code.value(x, I64) for x in (top + row, (first + neighbour) * self._images))
            inside = (y >= 0) & (y < height) & (image < source.images)
            with code.when(inside ^ 1):
                fill(target, self.row_pitch, self._bias)
            with code.when(inside):
                images = [minimum(image + i, source.images - 1) for i in range(self._images)]
                lines = [source.start + (y + i * height) * (width * source.pitch) for i in images]
                mask = self._mask(image)
                with code.loop(max(self._left, 0), min(self._left + self._shape[2], width)) as x:
                    pixels = [line + x * source.pitch for line in lines]
                    self._copy(pixels, mask, target + (x - self._left) * self.pitch)

    def _mask(self, image: Value) -> Value | None:
        """The bits of a word that belong to images which exist."""
        last = self._source.images % self._images
        if not last:
            return None
        bits = self._code.value((1 << I32.bits // self._images * last) - 1, I32)
        return (image + self._images > self._source.images).choose(bits, -1)

    def _copy(self, pixels: list[Value], mask: Value | None, target: Value) -> None:
        count = CHANNEL_MULTIPLE
        order = [image * count + lane for lane in range(count) for image in range(self._images)]
        for word, length in self._code.pieces(self.words, count // self._channels):
            loaded = [(pixel + word * self._channels).load(I8 * count) for pixel in pixels]
            words = self._multiplier.words(concatenate(loaded).shuffle(order))
            if mask is not None:
                words &= mask.broadcast(words.type.lanes)
            if self._bias:
                words = (words.as_lanes(I8) ^ self._bias).as_lanes(I32)
            (target + word * WORD).store(words.resize(length))
