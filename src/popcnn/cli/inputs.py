"""Batches for the commands: from the files that the user names, or random."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from popcnn import InputError, Model
from popcnn.cli.terminal import report_error
from popcnn.graph.resizing import fitting_of
from popcnn.graph.tensor import Array

_BATCH_VALUES, _LARGEST_BATCH = 2**21, 256
_LARGEST_UNFITTED_BATCH = 16  # of pictures, which may each take many megabytes


@dataclass(frozen=True)
class Origin:
    path: Path
    index: int | None = None  # within an array file

    def __str__(self) -> str:
        return str(self.path) if self.index is None else f"{self.path}[{self.index}]"


Use = Callable[[list[Origin], Any], object]


class InputFiles:
    """Pictures, folders of pictures and `.npy` files. A bad one is reported, and the rest go on."""

    def __init__(
        self, paths: Sequence[Path], model: Model, skipped_folder: Path | None = None
    ) -> None:
        self.failures = self.fed = 0
        self._skipped_folder = skipped_folder
        self._model = model
        self._batch = min(_BATCH_VALUES // math.prod(model.input_shapes[0]) + 1, _LARGEST_BATCH)
        self.paths = [file for path in paths for file in self._expand(path)]

    def feed(self, use: Use, show: Callable[[int, int], object], unfitted: bool = False) -> None:
        """Calls `use` with each batch in order, and `show` with the progress.

        A batch is an array for the engine; but `unfitted` pictures are a list, at their own sizes.
        """
        done, most = 0, min(self._batch, _LARGEST_UNFITTED_BATCH) if unfitted else self._batch
        for is_array, group in itertools.groupby(self.paths, _is_array):
            while files := list(itertools.islice(group, 1 if is_array else most)):
                if is_array:
                    self._feed_array(files[0], use, show)
                else:
                    self._feed_pictures(files, use, unfitted)
                done += len(files)
                show(done, len(self.paths))

    def _expand(self, path: Path) -> list[Path]:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some names)
            self._fail(f"there is no file or folder {path}")
            return []
        if not path.is_dir():
            return [path]
        from popcnn.vision.folders import find_pictures

        pictures = list(
            find_pictures(path, lambda error: self._fail(str(error)), self._skipped_folder)
        )
        if not pictures:
            self._fail(f"there are no pictures in {path}")
        return pictures

    def _feed_pictures(self, files: list[Path], use: Use, unfitted: bool) -> None:
        from popcnn.vision.pictures import picture_pixels, read_picture

        # A model that takes no pictures is one error, not one a file.
        fitting = fitting_of(self._model._network)
        origins, pictures = [], []
        for path in files:
            try:
                pictures.append(
                    picture_pixels(path, fitting) if unfitted else read_picture(path, self._model)
                )
                origins.append(Origin(path))
            except InputError as error:
                self._fail(str(error))
        if pictures:
            use(origins, pictures if unfitted else np.stack(pictures))
            self.fed += len(pictures)

    def _feed_array(self, path: Path, use: Use, show: Callable[[int, int], object]) -> None:
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # NumPy lets its header parser's errors through as they are
            self._fail(f"cannot read {path} as a NumPy array of numbers: {error}")
            return
        batch = array[None] if self._is_single(array) else np.atleast_1d(array)
        try:
            for start in range(0, max(len(batch), 1), self._batch):
                part = batch[start : start + self._batch]
                use([Origin(path, start + offset) for offset in range(len(part))], part)
                self.fed += len(part)
                show(start + len(part), len(batch))
        except InputError as error:
            self._fail(f"{path} holds {array.dtype} of shape {array.shape}: {error}")

    def _is_single(self, array: Array) -> bool:
        """Whether it is one input, with no batch axis. A detector's pictures have any size."""
        channels, *extent = self._model.input_shapes[0]
        if array.dtype != np.uint8 or _takes_bytes(self._model):
            return array.shape == (channels, *extent)
        if self._model._network.heads:
            extent = list(array.shape[:2])
        return array.shape in [(*extent, channels), *([tuple(extent)] if channels == 1 else [])]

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


def _takes_bytes(model: Model) -> bool:
    """Whether `uint8` is the input's declared type, as opposed to pixels."""
    interface = model._network.interface
    return bool(interface and interface.inputs[0].dtype == "uint8" and not model.preprocessing)


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"
