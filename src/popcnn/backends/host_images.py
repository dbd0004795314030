"""Images to outputs or to boxes, for the back ends that work in the host's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from popcnn.backends.interface import Variant
from popcnn.graph.boxes import ROW, Head, Selection, find_boxes
from popcnn.graph.images import Images
from popcnn.graph.resizing import Fitting
from popcnn.graph.tensor import Array


class HostImages:
    def __init__(
        self,
        variant: Variant,
        fitting: Fitting,
        heads: Sequence[Head],
        fit: Callable[[Array, bool, Array], None],
    ) -> None:
        """`fit` does what `Fitting.fit` does."""
        self._variant, self._shape, self._heads, self._fit = variant, fitting.shape, heads, fit

    def run(self, images: Images) -> Sequence[Array]:
        x = np.empty((images.count, *self._shape), np.float32)
        for original, image in zip(images, x, strict=True):
            self._fit(original, images.bgr, image)
        outputs = self._variant.signature.new_outputs(len(x))
        self._variant.program.run([x], outputs)
        return outputs

    def start_early(self, array: object, bgr: bool) -> None:
        """The host has no queue."""

    def find_boxes(
        self, images: Images, selection: Selection, started: None
    ) -> tuple[Array, list[int]]:
        each = zip(*self.run(images), strict=True)
        found = [find_boxes(self._heads, raws, selection, i) for i, raws in enumerate(each)]
        counts = [len(boxes) for boxes in found]
        rows = np.zeros((len(found), max(counts), ROW), np.float32)
        for place, boxes in zip(rows, found, strict=True):
            place[: len(boxes)] = boxes
        return rows, counts
