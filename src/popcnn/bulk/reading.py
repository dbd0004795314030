"""From a chunk of image files, or of a `.npy` file, to a batch."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from popcnn.errors import InputError
from popcnn.graph.images import fitting_of
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model, network_of
from popcnn.vision.images import fitted_pixels, image_pixels

_BATCH_VALUES, _LARGEST_BATCH = 2**21, 256
_LARGEST_UNFITTED_BATCH = 16  # of images, which may each take many megabytes


class Origin(NamedTuple):
    path: str
    row: int | None = None  # within an array file

    def __str__(self) -> str:
        return self.path if self.row is None else f"{self.path}[{self.row}]"


class Chunk(NamedTuple):
    """Some image files; or some rows of one array file."""

    paths: tuple[str, ...]
    rows: range | None = None

    @property
    def size(self) -> int:
        return len(self.paths if self.rows is None else self.rows)

    def origins(self) -> list[Origin]:
        if self.rows is None:
            return list(map(Origin, self.paths))
        return [Origin(self.paths[0], row) for row in self.rows] or [Origin(self.paths[0])]


class Failure(NamedTuple):
    place: int  # among the chunk's inputs
    origin: Origin
    message: str


@dataclass
class Batch:
    origins: list[Origin] = field(default_factory=list)
    inputs: Array | list[Array] | None = None  # a list holds images at their own sizes
    failures: list[Failure] = field(default_factory=list)
    array: Failure | None = None  # names the array file, in case the model refuses its contents

    def refused(self, error: InputError) -> Batch:
        """A bad array is one failure. A model that refuses images ends the run."""
        if self.array is None:
            raise error
        return Batch(failures=[self.array._replace(message=f"{self.array.message}: {error}")])


class Reader:
    """Images come as one array for the engine; or, `unfitted`, as a list."""

    def __init__(self, model: Model, unfitted: bool = False) -> None:
        self._model, self.unfitted = model, unfitted
        most = _LARGEST_UNFITTED_BATCH if unfitted else _LARGEST_BATCH
        self.largest_batch = min(_BATCH_VALUES // math.prod(model.input_shapes[0]) + 1, most)

    def read(self, chunk: Chunk) -> Batch:
        if chunk.rows is None:
            return self._read_images(chunk.paths)
        (path,), rows = chunk.paths, chunk.rows
        try:
            contents, array = self.open_array(path)
        except InputError as error:
            return Batch(failures=[Failure(0, Origin(path), str(error))])
        origins, part = [Origin(path, row) for row in rows], array[rows.start : rows.stop]
        return Batch(origins, part, array=Failure(0, Origin(path), f"{path} holds {contents}"))

    def open_array(self, path: str) -> tuple[str, Array]:
        """What the file holds, in words; and the array with a batch axis."""
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # NumPy lets its header parser's errors through as they are
            raise InputError(f"cannot read {path} as a NumPy array of numbers: {error}") from None
        batch = array[None] if self._is_single(array) else np.atleast_1d(array)
        return f"{array.dtype} of shape {array.shape}", batch

    def _read_images(self, paths: tuple[str, ...]) -> Batch:
        # A model that takes no images is one error, not one a file.
        fitting = fitting_of(network_of(self._model))
        decode = image_pixels if self.unfitted else fitted_pixels
        batch, images = Batch(), []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # within the limit
            for place, path in enumerate(paths):
                try:
                    images.append(decode(path, fitting))
                    batch.origins.append(Origin(path))
                except InputError as error:
                    batch.failures.append(Failure(place, Origin(path), str(error)))
        if images:
            batch.inputs = images if self.unfitted else np.array(images)
        return batch

    def _is_single(self, array: Array) -> bool:
        """Whether it is one input, with no batch axis. A detector's images have any size."""
        channels, *extent = self._model.input_shapes[0]
        if array.dtype != np.uint8 or _takes_bytes(self._model):
            return array.shape == (channels, *extent)
        if network_of(self._model).heads:
            extent = list(array.shape[:2])
        return array.shape in [(*extent, channels), *([tuple(extent)] if channels == 1 else [])]


def _takes_bytes(model: Model) -> bool:
    """Whether `uint8` is the input's declared type, as opposed to pixels."""
    interface = network_of(model).interface
    return bool(interface and interface.inputs[0].dtype == "uint8" and not model.preprocessing)
