"""Batches for the commands: from the files that the user names, or random."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from popcnn import InputError, Model
from popcnn.cli.terminal import report_error
from popcnn.graph.resizing import fitting_of
from popcnn.graph.tensor import Array

_BATCH_VALUES, _LARGEST_BATCH = 2**21, 256


@dataclass(frozen=True)
class Origin:
    path: Path
    index: int | None = None  # within an array file

    def __str__(self) -> str:
        return str(self.path) if self.index is None else f"{self.path}[{self.index}]"


class InputFiles:
    """Pictures, folders of pictures and `.npy` files. A bad one is reported, and the rest go on."""

    def __init__(self, paths: Sequence[Path], model: Model) -> None:
        self.failures = 0
        self._model = model
        self._batch = min(_BATCH_VALUES // math.prod(model.input_shapes[0]) + 1, _LARGEST_BATCH)
        self._files = [file for path in paths for file in self._expand(path)]

    def feed(
        self, use: Callable[[list[Origin], Array], object], show: Callable[[int, int], object]
    ) -> None:
        """Calls `use` with each batch in order, and `show` with the progress."""
        done = 0
        for is_array, group in itertools.groupby(self._files, _is_array):
            while files := list(itertools.islice(group, 1 if is_array else self._batch)):
                if is_array:
                    self._feed_array(files[0], use, show)
                else:
                    self._feed_pictures(files, use)
                done += len(files)
                show(done, len(self._files))

    def _expand(self, path: Path) -> list[Path]:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some names)
            self._fail(f"there is no file or folder {path}")
            return []
        if not path.is_dir():
            return [path]
        from popcnn.vision.folders import find_pictures

        pictures = list(find_pictures(path, lambda error: self._fail(str(error))))
        if not pictures:
            self._fail(f"there are no pictures in {path}")
        return pictures

    def _feed_pictures(
        self, files: list[Path], use: Callable[[list[Origin], Array], object]
    ) -> None:
        from popcnn.vision.pictures import read_picture

        fitting_of(self._model._network)  # a model that takes none is one error, not one a file
        origins, pictures = [], []
        for path in files:
            try:
                pictures.append(read_picture(path, self._model))
                origins.append(Origin(path))
            except InputError as error:
                self._fail(str(error))
        if pictures:
            use(origins, np.stack(pictures))

    def _feed_array(
        self,
        path: Path,
        use: Callable[[list[Origin], Array], object],
        show: Callable[[int, int], object],
    ) -> None:
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # NumPy lets its header parser's errors through as they are
            self._fail(f"cannot read {path} as a NumPy array of numbers: {error}")
            return
        batch = array[None] if array.shape in self._single_shapes(array) else np.atleast_1d(array)
        try:
            for start in range(0, max(len(batch), 1), self._batch):
                part = batch[start : start + self._batch]
                use([Origin(path, start + offset) for offset in range(len(part))], part)
                show(start + len(part), len(batch))
        except InputError as error:
            self._fail(f"{path} holds {array.dtype} of shape {array.shape}: {error}")

    def _single_shapes(self, array: Array) -> list[tuple[int, ...]]:
        """The shapes of one input that has no batch axis."""
        channels, *extent = self._model.input_shapes[0]
        if array.dtype != np.uint8:
            return [(channels, *extent)]
        return [(*extent, channels), *([tuple(extent)] if channels == 1 else [])]

    def _fail(self, message: str) -> None:
        self.failures += 1
        report_error(message)


def random_inputs(model: Model, batch: int, pixels: bool) -> list[Array]:
    """Seeded `uint8` pixels; or floats in multiples of 1/64, whose sums are exact."""
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 256, (batch, *shape), np.uint8) for shape in model.input_shapes]
    if pixels:
        return [np.ascontiguousarray(np.moveaxis(array, 1, -1)) for array in arrays]
    return [(array.astype(np.float32) - 128) / 64 for array in arrays]


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"
