"""From the paths that a user names to batches.

A `Listing` cuts images, folders of images, videos and `.npy` files into chunks. A `Reader` decodes
one chunk into batches, in whichever process gets it.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import pickle
import tempfile
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.images import Fitting, Jpeg, fitting_of
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model, network_of
from popcnn.vision.folders import OnError, image_names
from popcnn.vision.images import ImageSource, fitted_pixels, image_pixels, pillow_image
from popcnn.vision.jpegs import UnsuitableError, read_jpeg
from popcnn.vision.videos import is_video

_BATCH_VALUES, _LARGEST_BATCH = 2**21, 256
_LARGEST_UNFITTED_BATCH = 16  # of images, which may each take many megabytes
_CHUNK_BYTES = 2**22  # of image files, so that large ones are few to a chunk
_GPU_DECODER_FACTOR, _LARGEST_JPEG_BATCH = 4, 64  # nvJPEG needs larger batches to be quick
BATCH_BYTES = 2**26  # of pixels. A batch ends with the image that passes it
_LOOKAHEAD = 8  # chunks that are listed for each one that is read

Inputs = Array | list[Array | Jpeg]  # a list holds images at their own sizes


def for_each_batch(
    paths: Sequence[Path],
    model: Model,
    use: Callable[[Any], object],
    on_error: OnError,
    show: Progress = lambda done, total: None,
) -> int:
    """Calls `use` with each batch in order, in this process. Gives the count of bad inputs."""
    reader, errors, done = Reader(model), ErrorCount(on_error), 0
    listing = Listing(paths, reader, errors.report)
    for chunk in listing:
        for batch in reader.read(chunk):
            try:
                if batch.inputs is not None:
                    use(batch.inputs)
            except InputError as error:
                batch = batch.refused(error)
            errors.report_failures(batch.failures)
        done += chunk.size
        show(done, listing.inputs)
    return errors.count


class ErrorCount:
    """Counts the bad inputs, and passes their messages to `on_error`. The other inputs go on."""

    def __init__(self, on_error: OnError) -> None:
        self.count, self._on_error = 0, on_error
        self._last_path: str | None = None

    def report(self, message: str, path: str | None = None) -> None:
        self.count, self._last_path = self.count + 1, path
        self._on_error(message)

    def report_failures(self, failures: Iterable[Failure]) -> None:
        """A file that fails in one chunk after another, as an array can, counts once."""
        for failure in failures:
            if failure.origin.path != self._last_path:
                self.report(failure.message, failure.origin.path)


def describe_fallbacks(fallbacks: Counter[str]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in fallbacks.most_common())
    return f"Pillow decoded {fallbacks.total():,} image(s) in place of the GPU: {reasons}"


class Origin(NamedTuple):
    """Where one input comes from."""

    path: str
    row: int | None = None  # within an array file or a video
    time: float | None = None  # of a frame, in seconds

    def __str__(self) -> str:
        return self.path if self.row is None else f"{self.path}[{self.row}]"


class Chunk(NamedTuple):
    """Some image files; a video; or some rows of an array file, or of images in memory."""

    paths: tuple[str, ...]
    rows: range | None = None
    pixels: Array | list[Array] | None = None  # those rows of a data set, or frames of a video
    times: Sequence[float] = ()  # of the frames

    @property
    def is_video(self) -> bool:
        return self.rows is None and is_video(self.paths[0])

    @property
    def size(self) -> int:
        return len(self.paths if self.rows is None else self.rows)

    def origins(self) -> list[Origin]:
        if self.rows is None:
            return list(map(Origin, self.paths))
        rows = itertools.zip_longest(self.rows, self.times)
        return [Origin(self.paths[0], *row) for row in rows] or [Origin(self.paths[0])]


class Failure(NamedTuple):
    place: int  # among the inputs of its batch, or of its chunk's result
    origin: Origin
    message: str


class Listing:
    """The chunks of a run, kept in a temporary file so that they can be read many times.

    They depend only on the files and the model, so a chunk's number is a place to resume.

    Files are listed ahead of their readers, but not all first, which would keep every other core
    waiting. So `chunks` and `inputs` count those found so far. `on_error` gets a message for each
    path that is missing or holds nothing. The subfolder `skipped` is not searched.
    """

    def __init__(
        self, paths: Sequence[Path], reader: Reader, on_error: OnError, skipped: Path | None = None
    ) -> None:
        self.chunks = self.inputs = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._digest = hashlib.sha256()
        self._unlisted = _cut(map(_File.at, _file_names(paths, on_error, skipped)), reader)
        self._list_up_to(_LOOKAHEAD)

    def __iter__(self) -> Iterator[Chunk]:
        return (chunk for chunk, _ in self.entries())

    def origins(self) -> Iterator[Origin]:
        return (origin for chunk in self for origin in chunk.origins())

    def paths(self) -> Iterator[Path]:
        return (Path(path) for chunk in self for path in chunk.paths)

    def digests(self) -> Iterator[str]:
        """For each chunk, a digest of the names, sizes and times of all files up to its end."""
        return (digest for _, digest in self.entries())

    def entries(self) -> Iterator[tuple[Chunk, str]]:
        position = read = 0
        while read < self.chunks:
            self._spool.seek(position)
            entry = pickle.load(self._spool)
            position, read = self._spool.tell(), read + 1
            self._list_up_to(_LOOKAHEAD * read)
            yield entry

    def _list_up_to(self, count: int) -> None:
        self._spool.seek(0, os.SEEK_END)
        for files, rows in itertools.islice(self._unlisted, max(count - self.chunks, 0)):
            paths, sizes, times = zip(*files, strict=True)
            chunk = Chunk(paths, rows)
            self._digest.update(ascii((paths, sizes, times, rows)).encode())
            pickle.dump((chunk, self._digest.hexdigest()), self._spool)
            self.chunks += 1
            self.inputs += chunk.size


def _file_names(paths: Sequence[Path], on_error: OnError, skipped: Path | None) -> Iterator[str]:
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some names)
            on_error(f"there is no file or folder {path}")
        elif not path.is_dir():
            yield str(path)
        else:
            name = None
            for name in image_names(path, on_error, skipped):
                yield name
            if name is None:
                on_error(f"there are no images in {path}")


class _File(NamedTuple):
    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> _File:
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:  # reading it reports that
            return cls(path, 0, 0)
        return cls(path, status.st_size, status.st_mtime_ns)


def chunks_of(images: Iterable[Path], reader: Reader) -> Iterator[Chunk]:
    """For image files that have been found already."""
    for files, _ in _cut((_File.at(str(path)) for path in images), reader):
        yield Chunk(tuple(file.path for file in files))


def _cut(files: Iterable[_File], reader: Reader) -> Iterator[tuple[list[_File], range | None]]:
    """Each chunk's files, and its rows if it is part of an array."""
    most, images, size = reader.largest_batch, list[_File](), 0
    for file in files:
        is_array = file.path[-4:].lower() == ".npy"
        is_full = len(images) == most or size >= reader.chunk_bytes
        if images and (is_array or is_full or is_video(file.path) or is_video(images[0].path)):
            yield images, None
            images, size = [], 0
        if not is_array:
            images.append(file)
            size += file.size
            continue
        try:
            length = len(reader.open_array(file.path)[1])
        except InputError:
            length = 0  # reading its one chunk reports that, in its turn
        for start in range(0, max(length, 1), most):
            yield [file], range(start, min(start + most, length))
    if images:
        yield images, None


@dataclass
class Batch:
    origins: list[Origin] = field(default_factory=list)
    inputs: Inputs | None = None
    failures: list[Failure] = field(default_factory=list)
    fallbacks: Counter[str] = field(default_factory=Counter)  # from a GPU to Pillow, by reason
    array: Failure | None = None  # names the array file, in case the model refuses its contents

    def refused(self, error: InputError) -> Batch:
        """A bad array is one failure. A model that refuses images ends the run."""
        if self.array is None:
            raise error
        return Batch(failures=[self.array._replace(message=f"{self.array.message}: {error}")])


class Reader:
    """Gives images as one array of the model's size; or, if `unfitted`, each at its own size.

    If it `keeps_jpegs`, it gives lists, in which the files that a GPU can decode are `Jpeg`s.
    """

    def __init__(self, model: Model, unfitted: bool = False, keeps_jpegs: bool = False) -> None:
        self._model, self.unfitted, self.keeps_jpegs = model, unfitted, keeps_jpegs
        most, factor = _LARGEST_UNFITTED_BATCH if unfitted else _LARGEST_BATCH, 1
        if keeps_jpegs:
            most, factor = _LARGEST_JPEG_BATCH, _GPU_DECODER_FACTOR
        values = math.prod(model.input_shapes[0])
        self.largest_batch = min(factor * _BATCH_VALUES // values + 1, most)
        self.chunk_bytes = factor * _CHUNK_BYTES

    def read(self, chunk: Chunk, refused: Mapping[str, str] | None = None) -> Iterable[Batch]:
        """`refused` has the paths of JPEGs that the GPU could not decode after all, and why."""
        if chunk.rows is None:
            return self._read_images(chunk.paths, refused or {})
        if chunk.pixels is not None:
            return [Batch(chunk.origins(), self._fit_pixels(chunk.pixels))]
        (path,), rows = chunk.paths, chunk.rows
        try:
            contents, array = self.open_array(path)
        except InputError as error:
            return [Batch(failures=[Failure(0, Origin(path), str(error))])]
        origins, part = [Origin(path, row) for row in rows], array[rows.start : rows.stop]
        whole = Failure(0, Origin(path), f"{path} holds {contents}")
        return [Batch(origins, np.asarray(part), array=whole)]

    def open_array(self, path: str) -> tuple[str, Array]:
        """What the file holds, in words; and the array with a batch axis."""
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # NumPy lets its header parser's errors through as they are
            raise InputError(f"cannot read {path} as a NumPy array of numbers: {error}") from None
        batch = array[None] if self._is_single(array) else np.atleast_1d(array)
        return f"{array.dtype} of shape {array.shape}", batch

    def _read_images(self, paths: Sequence[str], refused: Mapping[str, str]) -> Iterator[Batch]:
        # A model that takes no images is one error, not one a file.
        fitting = fitting_of(network_of(self._model))
        while paths:
            batch = self._read_batch(paths, fitting, refused)
            paths = paths[len(batch.origins) + len(batch.failures) :]
            yield batch

    def _read_batch(
        self, paths: Sequence[str], fitting: Fitting, refused: Mapping[str, str]
    ) -> Batch:
        """From the first of `paths` on, until it is full."""
        batch, images, size = Batch(), list[Array | Jpeg](), 0
        with warnings.catch_warnings():
            # Of damaged metadata, and of sizes that are within the limit.
            warnings.filterwarnings("ignore", module="PIL")
            for place, path in enumerate(paths):
                try:
                    images.append(self._read_image(path, fitting, refused, batch.fallbacks))
                except InputError as error:
                    batch.failures.append(Failure(place, Origin(path), str(error)))
                    continue
                batch.origins.append(Origin(path))
                if (size := size + images[-1].nbytes) >= BATCH_BYTES:
                    break
        if images:
            batch.inputs = self._joined(images)
        return batch

    def _read_image(
        self, path: str, fitting: Fitting, refused: Mapping[str, str], fallbacks: Counter[str]
    ) -> Array | Jpeg:
        if not self.keeps_jpegs:
            return self._decode(path, fitting)
        if (reason := refused.get(path)) is None:
            try:
                return read_jpeg(path, fitting)
            except UnsuitableError as error:
                reason = str(error)
        pixels = self._decode(path, fitting)
        fallbacks[reason] += 1
        return pixels

    def _fit_pixels(self, pixels: Array | list[Array]) -> Inputs:
        fitting = fitting_of(network_of(self._model))
        shape = (*fitting.extent, fitting.channels)
        may_keep = not self.unfitted and fitting.already_fits(fitting.extent)
        if may_keep and isinstance(pixels, np.ndarray) and pixels.shape[1:] == shape:
            return pixels
        return self._joined([self._decode(pillow_image(image), fitting) for image in pixels])

    def _decode(self, source: ImageSource, fitting: Fitting) -> Array:
        return (image_pixels if self.unfitted else fitted_pixels)(source, fitting)

    def _joined(self, images: list[Array | Jpeg]) -> Inputs:
        return images if self.unfitted or self.keeps_jpegs else np.array(images)

    def _is_single(self, array: Array) -> bool:
        """Whether it is one input, with no batch axis. A detector's images have any size."""
        network, (channels, *extent) = network_of(self._model), self._model.input_shapes[0]
        declares_bytes = network.declared_interface.inputs[0].dtype == "uint8"
        is_pixels = array.dtype == np.uint8 and (network.preprocessing or not declares_bytes)
        if not is_pixels:
            return array.shape == (channels, *extent)
        if network.heads:
            extent = list(array.shape[:2])
        return array.shape in [(*extent, channels), *([tuple(extent)] if channels == 1 else [])]
