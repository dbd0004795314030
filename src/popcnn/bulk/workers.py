"""A job on this machine's cores."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from popcnn.backends.cores import default_threads
from popcnn.bulk.job import Done, Job
from popcnn.bulk.reading import Chunk
from popcnn.errors import DeviceError
from popcnn.runtime.devices import choose_device

_AHEAD = 3  # chunks that a worker is given before their results are wanted
_CHUNKS_TO_SHARE = 4  # for each core; with fewer, too many would be idle at the end


@contextlib.contextmanager
def run_here(job: Job, chunks: Iterator[Chunk]) -> Iterator[Iterator[Done]]:
    """Compiles, and gives the results in order.

    On a CPU with enough to do, each core takes whole chunks. Otherwise the workers only decode.
    """
    on_gpu = choose_device(job.device, job.threads).kind == "cuda"
    cores = job.threads or default_threads()
    first = list(itertools.islice(chunks, _CHUNKS_TO_SHARE * cores))
    count, chunks = len(first), itertools.chain(first, chunks)
    is_alone = count < 2 or (cores == 1 and not on_gpu) or os.name != "posix"
    shares_all = not (is_alone or on_gpu) and count >= _CHUNKS_TO_SHARE * cores
    job = replace(job, threads=1) if shares_all else job
    job.answerer  # noqa: B018 (compiled once, before the fork)
    if is_alone:
        yield map(job, chunks)
        return
    with _started(job if shares_all else job.reader.read, min(cores, count)) as pipes:
        results = _in_order(pipes, chunks)
        yield results if shares_all else map(job.answer, results)


@contextlib.contextmanager
def _started(work: Callable[[Chunk], object], count: int) -> Iterator[list[Connection]]:
    """Not a `multiprocessing.Pool`, which waits for ever if a worker is killed."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pipes, workers = [], []
    gc.freeze()  # a full collection writes to every object, so each process would get its own copy
    try:
        # They inherit the mask, so Ctrl-C is the parent's alone.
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
