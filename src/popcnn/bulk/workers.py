"""Worker processes that take a chunk at a time, and may ask this process to run the model.

Each worker has a thread here, which sends it a chunk and answers its requests until its result
comes. A request's arrays pass through memory that the two share, and the rest through a pipe.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import mmap
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from popcnn.backends.rounding import CACHE_LINE, round_up
from popcnn.bulk.inputs import BATCH_BYTES, Chunk
from popcnn.errors import DeviceError

_AHEAD = 3  # chunks for each worker that are begun or done before their results are wanted
_FORKS = sys.platform == "linux"

Result = TypeVar("Result")
Answer = Callable[[Any], Any]


@contextlib.contextmanager
def run_in_workers(
    work: Callable[[Chunk, Answer], Result],
    chunks: Iterator[Chunk],
    count: int,
    answer: Answer,
    at_once: int,
) -> Iterator[Iterator[Result]]:
    """Gives `work(chunk, ask)` for each chunk, in order, from `count` workers.

    A worker's `ask` calls `answer` in this process, which runs at most `at_once` such calls. This
    is no `multiprocessing.Pool`, which waits for ever if a worker is killed.
    """
    workers: list[_Worker] = []
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    threads = ThreadPoolExecutor(count, "popcnn-worker")
    turns, has_ended = threading.Semaphore(at_once), threading.Event()

    def answer_in_turn(question: object) -> object:
        with turns:
            return None if has_ended.is_set() else answer(question)

    def give(chunk: Chunk) -> Any:
        worker = idle.get()
        try:
            return worker.do(chunk, answer_in_turn)
        finally:
            idle.put(worker)

    gc.freeze()  # a full collection writes to every object, so each process would get its own copy
    try:
        # Workers inherit the signal mask, so only the parent gets Ctrl-C.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for _ in range(count):
                workers.append(_Worker(work, [worker.pipe for worker in workers]))
                idle.put(workers[-1])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield _in_order((threads.submit(give, chunk) for chunk in chunks), _AHEAD * count)
    finally:
        gc.unfreeze()
        for worker in workers:
            worker.process.kill()
        has_ended.set()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.process.join()
            worker.pipe.close()


def _in_order(futures: Iterator[Future[Result]], most: int) -> Iterator[Result]:
    waiting = collections.deque(itertools.islice(futures, most))
    while waiting:
        result = waiting.popleft().result()
        waiting.extend(itertools.islice(futures, 1))
        yield result


class _Worker:
    """A worker as its parent sees it."""

    def __init__(self, work: Callable[[Chunk, Answer], object], others: list[Connection]) -> None:
        context: Any = multiprocessing.get_context("fork" if _FORKS else "spawn")
        self.pipe, theirs = context.Pipe()
        # Only a fork inherits a mapping. Its pages take no memory until they are written.
        self._shared = mmap.mmap(-1, BATCH_BYTES) if _FORKS else bytearray()
        arguments = (work, theirs, self._shared, [*others, self.pipe])
        self.process = context.Process(target=_serve, args=arguments)
        with theirs:
            self.process.start()

    def do(self, chunk: Chunk, answer: Answer) -> Any:
        try:
            self.pipe.send(chunk)
            while isinstance(message := self.pipe.recv(), _Request):
                self.pipe.send(_outcome(answer, message.unpack(memoryview(self._shared))))
        except (EOFError, OSError):
            raise DeviceError(
                f"a worker was killed while it had {chunk.size} input(s) from {chunk.paths[0]} on. "
                f"If memory ran out, use fewer --threads"
            ) from None
        return _returned(message)


def _serve(
    work: Callable[[Chunk, Answer], object],
    pipe: Connection,
    shared: mmap.mmap | bytearray,
    parents: list[Connection],
) -> None:
    """Runs in a worker. It closes the parent's ends of the pipes, which it has inherited."""
    for end in parents:
        end.close()
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:
        """The pipe ends when the parent does, however it dies."""
        try:
            while True:
                messages.put(pipe.recv())
        finally:
            os._exit(0)

    def ask(question: object) -> Any:
        pipe.send(_Request.pack(question, memoryview(shared)))
        return _returned(messages.get())

    threading.Thread(target=receive, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        while True:
            pipe.send(_outcome(work, messages.get(), ask))


class _Request(NamedTuple):
    """A pickle. Those of its arrays that fit lie in the shared memory, until it is answered."""

    pickled: bytes
    places: list[slice]

    @classmethod
    def pack(cls, value: object, shared: memoryview) -> _Request:
        places: list[slice] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            content = buffer.raw()
            start = round_up(places[-1].stop, CACHE_LINE) if places else 0
            if start + len(content) > len(shared):
                return True
            places.append(slice(start, start + len(content)))
            shared[places[-1]] = content
            return False

        return cls(pickle.dumps(value, 5, buffer_callback=stays_in_pickle), places)

    def unpack(self, shared: memoryview) -> Any:
        return pickle.loads(self.pickled, buffers=[shared[place] for place in self.places])


def _outcome(function: Callable[..., object], *arguments: object) -> object:
    """Its result or its error, for `_returned` in the other process."""
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _returned(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
