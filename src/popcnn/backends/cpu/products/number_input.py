"""Where a float32 or int8 product finds its input: in the tensor itself, or else in a patch."""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu.access import Pixel
from popcnn.backends.cpu.ir import F32, I32, Index, Value
from popcnn.backends.cpu.layouts import Framed, Interleaved
from popcnn.backends.cpu.products.number_loops import NumberLoop
from popcnn.backends.cpu.products.patch import Patch
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.graph.tensor import FLOAT32, UINT8, Array
from popcnn.plan.convolutions import Convolution

Origin = tuple[Value, int]  # a pointer that neighbouring pixels share, and an offset from it

_SHORT_PIXEL_BYTES = 1536


def reads_in_place(conv: Convolution, source: Place) -> bool:
    is_padded = any(conv.window.pad_before + conv.window.pad_after)
    wanted = Framed if is_padded else Interleaved
    return conv.source_type.format == FLOAT32 and isinstance(source.layout, wanted)


class NumberInput:
    """Sizes are the bytes from one row, pixel or channel to the next."""

    def __init__(
        self, scope: Scope, conv: Convolution, source: Place, tiling: Tiling, loop: NumberLoop
    ) -> None:
        self._scope, self._product, self._source, self._loop = scope, conv, source, loop
        self._patch: Patch | None = None
        self._tiling, layout = tiling, source.layout
        if reads_in_place(conv, source):
            margin = layout.margin if isinstance(layout, Framed) else 0
            self.pixel_size, self.channel_size = layout.pixel_size, layout.channel_size
            self.row_size = (margin + conv.source_type.extent[1]) * layout.pixel_size
            return
        patch = self._patch = _NumberPatch(scope, conv, source, tiling, loop)
        self.row_size, self.pixel_size = patch.row_size, patch.pixel_size
        self.channel_size = patch.rows * patch.row_size if patch.planes > 1 else loop.element.size

    def gather(self, images: Index) -> None:
        if self._patch is not None:
            self._patch.gather(images)

    def prefetch_next_lap(self, inputs: list[Origin]) -> None:
        """Pixels that are short give hardware no time to see that each is read in order."""
        if self.pixel_size <= _SHORT_PIXEL_BYTES:
            ahead = len(inputs) * self.pixel_size * self._product.window.stride[1]
            for start, right in inputs:
                (start + (right + ahead)).prefetch(level=1)

    def prefetch_next_tile(self, lap: Index, laps: int) -> None:
        if self._patch is not None and self._source.layout.planes > 1:
            self._patch.prefetch_next(lap, laps)

    def origin(self, pixel: Pixel) -> Origin:
        """Where a pixel's window starts."""
        scope, window = self._scope, self._product.window
        (down, across), (above, before) = window.stride, window.pad_before
        offset = pixel.right * across * self.pixel_size
        if self._patch is None:
            layout, width = self._source.layout, self._product.source_type.extent[1]
            index = layout.index(pixel.y * down + -above, pixel.x * across + -before, width)
            image = scope.tensor(self._source, scope.image + pixel.image)
            return layout.address(image, index, 0), offset
        top, left = self._tiling.first_pixel(scope.tile)
        rows, columns = (pixel.y - top) * down, (pixel.x - left) * across
        image = self._patch.start + pixel.image * self._patch.size
        return image + (rows * self.row_size + columns * self.pixel_size), offset

    def steps(self) -> tuple[Array, Array]:
        """Each step's offset from a window's origin, and its weights as (filters, steps)."""
        weights, (down, across) = self._product.filters, self._product.window.dilation
        filters, (width, depth) = len(weights), weights.shape[2:]
        row, column, channel = np.indices((weights.shape[1], width, depth))
        offsets = row * down * self.row_size + column * across * self.pixel_size
        offsets = offsets + channel * self.channel_size
        is_unbroken = across * self.pixel_size == depth * self.channel_size
        run = width * depth if is_unbroken else depth
        firsts = offsets.reshape(-1, run)[:, :: self._loop.macs]
        return firsts.reshape(-1), self._loop.entries(weights.reshape(filters, -1, run))

    def initial_sums(self) -> Array:
        """The bias; or for bytes, what cancels the zero point that is left in the patch."""
        conv = self._product
        if conv.bias is not None:
            return conv.bias
        left = conv.zero - self._loop.shift(conv.zero)
        sums: Array = -left * conv.filters.sum(axis=(1, 2, 3), dtype=np.int64)
        return sums.astype(self._loop.accumulator.dtype)  # the total fits, so wrapping is harmless


class _NumberPatch(Patch):
    """It normalises pixels, and shifts and widens bytes. Their padding is the zero point."""

    def __init__(
        self, scope: Scope, conv: Convolution, source: Place, tiling: Tiling, loop: NumberLoop
    ) -> None:
        interleaves = loop.is_depthwise or loop.macs > 1  # their steps take several channels
        super().__init__(scope, conv, source, tiling, tiling.extent, loop.element, interleaves)
        self._product, self._shift = conv, loop.shift(conv.zero)
        if conv.kernel.input == UINT8:
            self.padding = conv.zero - self._shift

    def convert(self, values: Value, index: Index) -> Value:
        normalize = self._product.normalize
        if normalize is not None:
            means, scales = (
                self._along_row(v, index, values) for v in (normalize.mean, normalize.scale)
            )
            return (values.to(I32, signed=False).to(F32) - means) * scales
        if self._product.kernel.input == UINT8:
            return values.to(self.element, signed=False) - self._shift
        return values

    def _along_row(self, by_channel: Array, index: Index, like: Value) -> Value:
        table = self._scope.constant(id(by_channel), lambda: np.tile(by_channel, self.columns))
        return (table + index * F32.size).load(F32 * like.type.lanes)
