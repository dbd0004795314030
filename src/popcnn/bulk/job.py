"""The work that is done for each chunk, and the worker processes that do it on this machine."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from popcnn.backends.cores import default_threads
from popcnn.bulk.inputs import Batch, Chunk, Failure, Origin, Reader
from popcnn.bulk.predictor import BatchRunner, reader_for
from popcnn.bulk.rows import BoxPredictions, RowFormat
from popcnn.errors import DeviceError, InputError
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.runtime.devices import choose_device
from popcnn.runtime.model import Model
from popcnn.vision import Detections

_AHEAD = 3  # chunks that a worker is given before their results are wanted
_CHUNKS_TO_SHARE = 4  # for each core; with fewer, too many would be idle at the end


@dataclass(frozen=True)
class Job:
    """Decodes a chunk, runs the model and encodes the rows. It can be sent to a worker."""

    model: Model
    rows: RowFormat
    device: str = "auto"
    threads: int | None = None
    precision: str = "float32"
    selection: dict[str, Any] = field(default_factory=dict)  # of boxes, as for a `Detector`
    keeps_boxes: bool = False
    keeps_pixels: bool = False

    @functools.cached_property
    def reader(self) -> Reader:
        return reader_for(self.model)

    @functools.cached_property
    def runner(self) -> BatchRunner:
        return BatchRunner(self.model, self.device, self.threads, self.precision, **self.selection)

    def __getstate__(self) -> dict[str, Any]:
        """Each worker compiles for its own hardware."""
        return {name: value for name, value in vars(self).items() if name != "runner"}

    def __call__(self, chunk: Chunk) -> ChunkResult:
        return self.predict(self.reader.read(chunk))

    def predict(self, batch: Batch) -> ChunkResult:
        runner, predictions, inputs = self.runner, None, batch.inputs
        try:
            predictions = None if inputs is None else runner(inputs)
        except InputError as error:
            batch = batch.refused(error)
        boxes = []
        if self.keeps_boxes and isinstance(predictions, BoxPredictions) and inputs is not None:
            pixels = inputs if self.keeps_pixels else [None] * len(inputs)
            found, sizes = predictions.found, predictions.sizes
            boxes = list(map(ImageBoxes, batch.origins, found, sizes, pixels))
        text = self.rows.encode(batch, predictions)
        return ChunkResult(text, len(batch.origins) + len(batch.failures), batch.failures, boxes)


class ChunkResult(NamedTuple):
    text: str
    inputs: int  # how many, with those that failed
    failures: list[Failure]
    boxes: list[ImageBoxes]  # empty unless the job keeps them


class ImageBoxes(NamedTuple):
    origin: Origin
    detections: Detections
    extent: Pair  # the image's height and width
    pixels: Array | None


@contextlib.contextmanager
def run_locally(job: Job, chunks: Iterator[Chunk]) -> Iterator[Iterator[ChunkResult]]:
    """Compiles, and gives the results in order.

    On a CPU with enough to do, each core takes whole chunks. Otherwise the workers only decode.
    """
    kind = choose_device(job.device, job.threads).kind
    if not (on_gpu := kind == "cuda"):
        job = replace(job, device=kind)  # or "auto" would warn of an unusable GPU again
    cores = job.threads or default_threads()
    first = list(itertools.islice(chunks, _CHUNKS_TO_SHARE * cores))
    count, chunks = len(first), itertools.chain(first, chunks)
    is_alone = count < 2 or (cores == 1 and not on_gpu) or os.name != "posix"
    takes_whole_chunks = not (is_alone or on_gpu) and count >= _CHUNKS_TO_SHARE * cores
    job = replace(job, threads=1) if takes_whole_chunks else job
    job.runner  # noqa: B018 (compiled once, before the fork)
    if is_alone:
        yield map(job, chunks)
        return
    with _start_workers(job if takes_whole_chunks else job.reader.read, min(cores, count)) as pipes:
        results = _in_order(pipes, chunks)
        yield results if takes_whole_chunks else map(job.predict, results)


@contextlib.contextmanager
def _start_workers(work: Callable[[Chunk], object], count: int) -> Iterator[list[Connection]]:
    """Not a `multiprocessing.Pool`, which waits for ever if a worker is killed."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pipes, workers = [], []
    gc.freeze()  # a full collection writes to every object, so each process would get its own copy
    try:
        # Workers inherit the signal mask, so only the parent gets Ctrl-C.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for _ in range(count):
                ours, theirs = context.Pipe()
                pipes.append(ours)
                worker = context.Process(target=_serve, args=(work, theirs, pipes))
                with theirs:
                    worker.start()
                workers.append(worker)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield pipes
    finally:
        gc.unfreeze()
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        for pipe in pipes:
            pipe.close()


def _in_order(pipes: list[Connection], chunks: Iterator[Chunk]) -> Iterator[Any]:
    """Gives the chunks to the workers in turn, and takes their results in the same order."""
    waiting: collections.deque[tuple[Connection, Chunk]] = collections.deque()
    turns = zip(itertools.cycle(pipes), chunks)
    while True:
        for pipe, chunk in itertools.islice(turns, _AHEAD * len(pipes) - len(waiting)):
            with contextlib.suppress(ConnectionError):  # receiving reports that, in its turn
                pipe.send(chunk)
            waiting.append((pipe, chunk))
        if not waiting:
            return
        pipe, chunk = waiting.popleft()
        try:
            result = pipe.recv()
        except (EOFError, OSError):
            raise DeviceError(
                f"a worker was killed while it had {chunk.size} input(s) from {chunk.paths[0]} on. "
                f"If memory ran out, use fewer --threads"
            ) from None
        if isinstance(result, Exception):
            raise result
        yield result


def _serve(work: Callable[[Chunk], object], pipe: Connection, parents: list[Connection]) -> None:
    """Runs in a worker. It closes the parent's ends of the pipes, which it has inherited."""
    for end in parents:
        end.close()
    chunks: queue.SimpleQueue[Chunk] = queue.SimpleQueue()

    def receive() -> None:
        """The pipe ends when the parent does, however it dies."""
        try:
            while True:
                chunks.put(pipe.recv())
        finally:
            os._exit(0)

    threading.Thread(target=receive, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        while True:
            try:
                result = work(chunks.get())
            except Exception as error:
                result = error
            pipe.send(result)
