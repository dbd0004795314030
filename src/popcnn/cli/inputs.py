"""Batches for the commands: from the files that the user names, or random."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from popcnn import InputError, Model
from popcnn.cli.terminal import ErrorCount
from popcnn.graph.tensor import Array

if TYPE_CHECKING:
    from popcnn.bulk.reading import Origin


class InputFiles:
    """Images, folders of images and `.npy` files. A bad one is reported, and the rest go on."""

    def __init__(self, paths: Sequence[Path], model: Model) -> None:
        from popcnn.bulk.listing import Listing
        from popcnn.bulk.reading import Reader

        self._errors, self._reader = ErrorCount(), Reader(model)
        self._listing = Listing(paths, self._reader, self._errors.report)

    @property
    def failures(self) -> int:
        return self._errors.count

    def feed(
        self, use: Callable[[list[Origin], Any], object], show: Callable[[int, int], object]
    ) -> None:
        """Calls `use` with each batch in order, and `show` with the progress."""
        done = 0
        for chunk in self._listing:
            batch = self._reader.read(chunk)
            try:
                if batch.inputs is not None:
                    use(batch.origins, batch.inputs)
            except InputError as error:
                batch = batch.refused(error)
            for failure in batch.failures:
                self._errors.report(failure.message, failure.origin.path)
            done += chunk.size
            show(done, self._listing.inputs)


def files_in(paths: Sequence[Path]) -> Iterator[Path]:
    """The files among `paths`, and the images in the folders. Reading them reports any fault."""
    from popcnn.vision.folders import find_images

    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises for some names)
        yield from find_images(path, lambda error: None) if is_folder else [path]


def random_inputs(model: Model, batch: int, pixels: bool) -> list[Array]:
    """Seeded `uint8` pixels; or floats in multiples of 1/64, whose sums are exact."""
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 256, (batch, *shape), np.uint8) for shape in model.input_shapes]
    if pixels:
        return [np.ascontiguousarray(np.moveaxis(array, 1, -1)) for array in arrays]
    return [(array.astype(np.float32) - 128) / 64 for array in arrays]
