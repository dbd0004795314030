"""The threads that help an engine's caller. They start on first use and end with the engine.

They are Python threads that stay in one native call, without the GIL, and sleep on CPython's own
locks. So the pool runs wherever Python does. `codegen/threads.py` writes that native code.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.backends import cores
from popcnn.backends.cpu import memory
from popcnn.backends.cpu.codegen.threads import Pool, write_pool
from popcnn.backends.cpu.runtime.loader import Library, address_of_function, load
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.backends.forking import in_forked_child

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


class ThreadPool:
    """It serves one call at a time. A call that finds it busy runs on its own thread alone."""

    _workers: _Workers | None

    def __init__(self, threads: int, target: Target) -> None:
        self.threads = threads
        self._library = _pool_library(replace(target, isa=INSTRUCTION_SETS["generic"]))
        self.share = self._library.address("share")
        self.reset()
        _pools.add(self)

    def borrow(self) -> int:
        """The address of the pool's record, to be given back; or 0 if another call has it."""
        # They start before the pool is taken, so that Ctrl-C meanwhile leaves it free.
        workers = self._workers or self._start_workers()
        return workers.address if self._busy.acquire(False) else 0

    def _start_workers(self) -> _Workers:
        with self._starting:
            if self._workers is None:
                # A forked child may have fewer cores than the process that compiled.
                workers = _Workers(min(self.threads, cores.allowed_cores()), self._library)
                weakref.finalize(self, workers.stop)
                workers.start()
                self._workers = workers
            return self._workers

    def reset(self) -> None:
        """Forgets the workers, so that the next call starts new ones."""
        self._starting, self._busy = threading.Lock(), threading.Lock()
        self.give_back = self._busy.release
        self._workers = None


class _Workers:
    """The running workers and all that they point to. It does not keep its `ThreadPool` alive."""

    def __init__(self, threads: int, library: Library) -> None:
        self._process = os.getpid()
        self._stop, self._work = library.function("stop", 1), library.function("work", 2)
        self._record = memory.aligned_copy(np.zeros(Pool.WORKERS + 2 * threads, np.uint64))
        self.address = memory.address(self._record)
        self._record[Pool.THREADS] = threads
        self._record[Pool.ACQUIRE] = address_of_function(ctypes.pythonapi.PyThread_acquire_lock)
        self._record[Pool.RELEASE] = address_of_function(ctypes.pythonapi.PyThread_release_lock)
        self._record[Pool.YIELD] = address_of_function(_yield_function())
        for worker in range(1, threads):
            lock = self._record[Pool.WORKERS + 2 * worker + 1] = _new_lock()
            _acquire(lock, 1)  # so that the worker's own acquire sleeps
            weakref.finalize(self, _free_lock, lock).atexit = False

    def start(self) -> None:
        for worker in range(1, self._record[Pool.THREADS]):
            arguments = (worker, threading.get_native_id())
            thread = threading.Thread(None, self._serve, "popcnn", arguments, daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system allows no more, and jobs need no set number
                break

    def stop(self) -> None:
        if os.getpid() == self._process:
            self._stop(self.address)

    def _serve(self, worker: int, starter: int) -> None:
        if threading.get_native_id() != starter:  # a green thread, as gevent's, would never yield
            self._work(self.address, worker)


@functools.cache
def _pool_library(target: Target) -> Library:
    library = load(write_pool(target), target)
    # Never unloaded: a worker may still be on its way out when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _after_fork() -> None:
    for pool in _pools:  # a child has none of its parent's threads
        pool.reset()


in_forked_child(_after_fork)
