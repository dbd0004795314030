"""From the raw sums of +-1 filters to the values that an epilogue starts with."""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu.access import Pixel
from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.ir import F32, Index, Value, maximum, minimum
from popcnn.backends.cpu.layouts import WORD, number_type
from popcnn.backends.cpu.products.base import SignMultiplier, index_table
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.rounding import round_up
from popcnn.graph.operations import Threshold
from popcnn.graph.tensor import FLOAT32
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import border_classes, pixel_centres, raw_levels, weight_totals
from popcnn.plan.stage import Stage

_LONGEST_TABLE = 4096


class SignSums:
    """An epilogue's source: the product's result, or straight away the threshold on it."""

    def __init__(
        self, scope: Scope, stage: Stage, conv: Convolution, multiplier: SignMultiplier
    ) -> None:
        self._scope, self._stage = scope, stage
        self._product, self._multiplier = conv, multiplier
        self._classes = border_classes(conv)
        self._latest: tuple[Pixel, Index] | None = None
        with scope.code.at_entry():
            self._first_pixel = multiplier.tiling.first_pixel(scope.tile)

    def __call__(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        conv, offsets = self._product, self._multiplier.raw_offsets
        row, column = pixel.image + pixel.y - self._first_pixel[0], pixel.x - self._first_pixel[1]
        raw = self._multiplier.raw(row, column, word.offset, word.lanes)
        if conv.kernel.input == FLOAT32:
            return {conv.name: raw}

        border = self._border(pixel)
        direct = self._stage.direct_threshold
        if direct is not None and isinstance(threshold := direct.operation, Threshold):
            # Less 1, since x86 compares integers only by `>`.
            levels = word.table(
                "levels", lambda: raw_levels(conv, threshold) - offsets - 1, raw.type * 0, border
            )
            return {direct.name: word.bits(raw > levels)}
        if conv.normalize is not None:
            if offsets.any():
                raw += word.table("offsets", lambda: offsets, raw.type * 0)
            centres = word.table("centres", lambda: pixel_centres(conv), F32, border)
            return {conv.name: (raw.to(F32) - centres) * float(conv.normalize.scale[0])}
        type = number_type(self._stage.domain)
        totals = word.table("totals", lambda: weight_totals(conv) - 2 * offsets, type, border)
        return {conv.name: raw.to(type) + raw.to(type) - totals}

    def _border(self, pixel: Pixel) -> Index:
        """Where a pixel's border class starts in a table, in elements. Its words share it."""
        if self._latest is None or self._latest[0] is not pixel:
            self._latest = pixel, self._along(0, pixel.y) + self._along(1, pixel.x)
        return self._latest[1]

    def _along(self, axis: int, position: Index) -> Index:
        classes, domain = self._classes[axis], self._stage.domain
        if classes.count == 1:
            return 0
        step = round_up(domain.channels, WORD) * (1 if axis else self._classes[1].count)
        if domain.extent[axis] > _LONGEST_TABLE:
            past = maximum(position - classes.last_inner, 0)
            return (minimum(position, classes.first_inner) + past) * step
        starts = np.array(list(map(classes.class_of, range(domain.extent[axis]))))
        return index_table(self._scope, f"borders {axis}", starts * step, position)
