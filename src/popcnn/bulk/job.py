"""The work that `run` and `eval` do for each chunk, and how this machine's cores share it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from popcnn.backends.cores import default_threads
from popcnn.bulk.inputs import Batch, Chunk, Failure, Inputs, Origin, Reader
from popcnn.bulk.predictor import BatchRunner, reader_for
from popcnn.bulk.rows import BoxPredictions, Predictions, Record, RowFormat, TensorPredictions
from popcnn.bulk.workers import run_in_workers
from popcnn.errors import InputError
from popcnn.graph.images import Jpeg, RefusedJpegsError
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.runtime.devices import choose_device
from popcnn.runtime.model import Model
from popcnn.vision import Detections
from popcnn.vision.images import upright_pixels
from popcnn.vision.videos import Frame

_CHUNKS_TO_SHARE = 4  # for each core; with fewer, too many would be idle at the end
_GPU_BATCHES = 4  # at once: enough to keep a GPU busy, and each has buffers of its own
_GPU_QUEUES = 32  # with CUDA's usual 8, those batches' streams share queues and wait for each other

Predict = Callable[[Inputs], Predictions]


@dataclass(frozen=True)
class Job:
    """Decodes a chunk, runs the model and encodes the rows. It can be sent to a worker."""

    model: Model
    rows: RowFormat | None  # with None, a result has `best_classes` in place of text
    device: str = "auto"
    threads: int | None = None
    precision: str = "float32"
    decoder: str = "pillow"
    selection: dict[str, Any] = field(default_factory=dict)  # of boxes, as for a `Detector`
    keeps_boxes: bool = False
    keeps_pixels: bool = False

    @functools.cached_property
    def reader(self) -> Reader:
        return reader_for(self.model, self.decoder)

    @functools.cached_property
    def runner(self) -> BatchRunner:
        settings = (self.device, self.threads, self.precision, self.decoder)
        return BatchRunner(self.model, *settings, **self.selection)

    def __getstate__(self) -> dict[str, Any]:
        """Each worker compiles for its own hardware."""
        return {name: value for name, value in vars(self).items() if name != "runner"}

    def __call__(self, chunk: Chunk, predict: Predict | None = None) -> ChunkResult:
        """`predict` stands in for this process's own runner."""
        refused: dict[str, str] = {}
        while True:
            result = ChunkResult()
            try:
                for batch in self.reader.read(chunk, refused):
                    self._add(result, batch, predict or self.runner)
            except RefusedJpegsError as error:  # again, with those files left to Pillow
                refused |= error.args[0]
            else:
                return result

    def _add(self, result: ChunkResult, batch: Batch, predict: Predict) -> None:
        predictions, inputs = None, batch.inputs
        try:
            predictions = None if inputs is None else predict(inputs)
        except InputError as error:
            batch = batch.refused(error)
        result.failures += [x._replace(place=result.inputs + x.place) for x in batch.failures]
        result.inputs += len(batch.origins) + len(batch.failures)
        result.fallbacks += batch.fallbacks
        if self.rows:
            result.text += self.rows.encode(batch, predictions)
        elif isinstance(predictions, TensorPredictions):
            result.best_classes += predictions.best_classes()
        if self.keeps_pixels and isinstance(predictions, TensorPredictions):
            result.best_records += predictions.records(outputs=False)
        if self.keeps_boxes and isinstance(predictions, BoxPredictions) and inputs is not None:
            pixels = map(_on_host, inputs) if self.keeps_pixels else [None] * len(inputs)
            found, sizes = predictions.found, predictions.sizes
            result.boxes += map(ImageBoxes, batch.origins, found, sizes, pixels)


def _on_host(image: Array | Jpeg) -> Array:
    return upright_pixels(image.path, image.shape[2]) if isinstance(image, Jpeg) else image


@dataclass
class ChunkResult:
    inputs: int = 0  # how many, with those that failed
    failures: list[Failure] = field(default_factory=list)
    fallbacks: Counter[str] = field(default_factory=Counter)  # as in a `Batch`
    text: str = ""
    best_classes: list[list[int]] = field(default_factory=list)
    boxes: list[ImageBoxes] = field(default_factory=list)  # empty unless the job keeps them
    best_records: list[Record] = field(default_factory=list)  # a classifier's, to be drawn
    # A video is one chunk, with many results. All but the last have frames.
    frames: Sequence[Frame] = ()
    video: str = ""  # its path
    share: float = 0  # of the video that has been read


class ImageBoxes(NamedTuple):
    origin: Origin
    detections: Detections
    extent: Pair  # the image's height and width
    pixels: Array | None


@contextlib.contextmanager
def run_locally(job: Job, chunks: Iterator[Chunk]) -> Iterator[Iterator[ChunkResult]]:
    """Compiles, and gives the results in order.

    A worker on each core decodes and encodes. On a CPU with enough to do, it runs the model too.
    Otherwise it has this process run it.
    """
    if job.decoder == "gpu":  # CUDA reads this as it starts
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(_GPU_QUEUES))
    kind = choose_device(job.device, job.threads).kind
    if not (on_gpu := kind == "cuda"):
        job = replace(job, device=kind)  # or "auto" would warn of an unusable GPU again
    cores = job.threads or default_threads()
    first = list(itertools.islice(chunks, _CHUNKS_TO_SHARE * cores))
    count, chunks = len(first), itertools.chain(first, chunks)
    is_alone = count < 2 or (cores == 1 and not on_gpu) or os.name != "posix"
    runs_in_workers = not (is_alone or on_gpu) and count >= _CHUNKS_TO_SHARE * cores
    job = replace(job, threads=1) if runs_in_workers else job
    runner = job.runner  # compiled once, before the fork
    if is_alone:
        yield map(job, chunks)
        return
    work = functools.partial(_without_asking, job) if runs_in_workers else job
    at_once = _GPU_BATCHES if on_gpu else 1
    with run_in_workers(work, chunks, min(cores, count), runner, at_once) as results:
        yield results


def _without_asking(job: Job, chunk: Chunk, ask: Predict) -> ChunkResult:
    return job(chunk)
