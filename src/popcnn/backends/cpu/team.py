"""The threads that help an engine's caller. They start on first use and end with the engine.

They are Python threads that spend their lives in one native call, without the GIL, and sleep on
CPython's own locks. So the team runs wherever Python does.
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
from popcnn.backends.cpu.jit import Library
from popcnn.backends.cpu.record import address_of_function
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.backends.cpu.team_code import Field, write_team
from popcnn.backends.forking import in_forked_child

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_teams: weakref.WeakSet[Team] = weakref.WeakSet()


class Team:
    """It serves one call at a time. A call that finds it busy runs on its own thread alone."""

    _crew: _Crew | None

    def __init__(self, threads: int, target: Target) -> None:
        self.threads = threads
        self._library = _team_library(replace(target, isa=INSTRUCTION_SETS["generic"]))
        self.share = self._library.address("share")
        self._reset()
        _teams.add(self)

    def borrow(self) -> int:
        """The address of the team's record, to be given back; or 0 if another call has it."""
        crew = self._crew or self._hire()  # first, so that Ctrl-C in it leaves the team free
        return crew.address if self._busy.acquire(False) else 0

    def _hire(self) -> _Crew:
        with self._hiring:
            if self._crew is None:
                # A forked child may have fewer cores than the process that compiled.
                crew = _Crew(min(self.threads, cores.allowed_cores()), self._library)
                weakref.finalize(self, crew.dismiss)
                crew.start()
                self._crew = crew
            return self._crew

    def _reset(self) -> None:
        self._hiring, self._busy = threading.Lock(), threading.Lock()
        self.give_back = self._busy.release
        self._crew = None


class _Crew:
    """The running workers and all that they point to. It does not keep its `Team` alive."""

    def __init__(self, threads: int, library: Library) -> None:
        self._process = os.getpid()
        self._stop, self._work = library.function("stop", 1), library.function("work", 2)
        self._record = memory.aligned_copy(np.zeros(Field.WORKERS + 2 * threads, np.uint64))
        self.address = memory.address(self._record)
        self._record[Field.THREADS] = threads
        self._record[Field.ACQUIRE] = address_of_function(ctypes.pythonapi.PyThread_acquire_lock)
        self._record[Field.RELEASE] = address_of_function(ctypes.pythonapi.PyThread_release_lock)
        self._record[Field.YIELD] = address_of_function(_yield_function())
        for worker in range(1, threads):
            lock = self._record[Field.WORKERS + 2 * worker + 1] = _new_lock()
            _acquire(lock, 1)  # so that the worker's own acquire sleeps
            weakref.finalize(self, _free_lock, lock).atexit = False

    def start(self) -> None:
        for worker in range(1, self._record[Field.THREADS]):
            arguments = (worker, threading.get_native_id())
            thread = threading.Thread(None, self._serve, "popcnn", arguments, daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system allows no more, and jobs need no set number
                break

    def dismiss(self) -> None:
        if os.getpid() == self._process:
            self._stop(self.address)

    def _serve(self, worker: int, starter: int) -> None:
        if threading.get_native_id() != starter:  # a green thread, as gevent's, would never yield
            self._work(self.address, worker)


@functools.cache
def _team_library(target: Target) -> Library:
    library = Library(write_team(target), target)
    # Never unloaded: a worker may still be on its way out when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _after_fork() -> None:
    for team in _teams:  # a child has none of its parent's threads
        team._reset()


in_forked_child(_after_fork)
