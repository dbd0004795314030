"""Large copies on several cores, to feed a GPU whose bus is far faster than one core."""

from __future__ import annotations

import ctypes
from enum import IntEnum

from popcnn.backends.cores import default_threads
from popcnn.backends.cpu.ir import I64, POINTER, VOID, Function, Module, Record
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.cpu.runtime.loader import address_of_function, load
from popcnn.backends.cpu.runtime.thread_pool import ThreadPool
from popcnn.backends.rounding import CACHE_LINE, divide_up

_SLICE_BYTES = 2**17
_THREADS = 12  # more gain little
_LINE = I64 * (CACHE_LINE // I64.size)
_Share = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


class _Job(IntEnum):
    MEMMOVE = 0
    DESTINATION = 1
    SOURCE = 2
    SIZE = 3


class Copier:
    """It serves one thread at a time, which takes part in each copy."""

    def __init__(self) -> None:
        target, module = host_target(), Module()
        module.add("copy_slice", _copy_slice())
        self._library = load(module, target)
        self._task = self._library.address("copy_slice")
        self._pool = ThreadPool(min(default_threads(), _THREADS), target)
        self._share, self._record = _Share(self._pool.share), self._pool.borrow()  # for good
        self._job = (ctypes.c_uint64 * len(_Job))(address_of_function(ctypes.memmove))

    def copy(self, destination: int, source: int, size: int) -> None:
        self._job[_Job.DESTINATION :] = [destination, source, size]
        self._share(self._record, self._task, self._job, divide_up(size, _SLICE_BYTES))


def _copy_slice() -> Function:
    """A task of the pool. Whole lines take non-temporal stores, which nearly double its rate."""
    code = Function(POINTER, I64, I64)
    job, start = Record(code.parameters[0]), code.parameters[1] * _SLICE_BYTES
    to, source = job.pointer(_Job.DESTINATION) + start, job.pointer(_Job.SOURCE) + start
    size = (job[_Job.SIZE] - start).minimum(_SLICE_BYTES)
    first = ((0 - job[_Job.DESTINATION] - start) % _LINE.size).minimum(size)
    stop = size - (size - first) % _LINE.size
    code.call(job.pointer(_Job.MEMMOVE), to, source, first)
    with code.loop(first, stop, _LINE.size) as at:
        line = (source + at).load(_LINE)
        code.emit(VOID, f"store {line}, {to + at}, align {_LINE.size}, !nontemporal !{{i32 1}}")
    code.call(job.pointer(_Job.MEMMOVE), to + stop, source + stop, size - stop)
    code.emit(VOID, "fence seq_cst")  # such stores are weakly ordered
    return code
