"""The native side of the thread pool: claiming tasks, spinning, sleeping and waking.

A job is `count` calls of `task(context, index, worker)`. One atomic word holds the range of tasks
that nobody has claimed. The caller, worker 0, claims like the others and waits only for tasks that
are running, so a worker that is asleep or off its core holds nothing up.
"""

from __future__ import annotations

from enum import IntEnum

from popcnn.backends.cpu.ir import I32, I64, POINTER, Function, Index, Module, Record, Value
from popcnn.backends.cpu.target import Target

# A spin takes about a microsecond, and ends by offering the core to other threads.
_POLLS_PER_SPIN = 32
_SPINS_BEFORE_SLEEP = 250


class Pool(IntEnum):
    """The pool's record. A field that threads often write has a 128-byte cache line to itself."""

    UNCLAIMED = 0  # the first task in the low half, the end in the high half
    TASK = 1
    CONTEXT = 2
    FINISHED = 16
    STOP = 32
    THREADS = 33
    ACQUIRE = 34  # PyThread_acquire_lock
    RELEASE = 35  # PyThread_release_lock
    YIELD = 36
    WORKERS = 37  # then, for each: whether it sleeps, and the lock that it sleeps on


def write_pool(target: Target) -> Module:
    module = Module()
    module.add("drain", _drain())
    module.add("wake", _wake())
    module.add("share", _share(target))
    module.add("work", _work(target))
    module.add("stop", _stop())
    return module


def _share(target: Target) -> Function:
    """`share(pool, task, context, count)` runs a job to its end."""
    code = Function(POINTER, POINTER, POINTER, I64)
    start, task, context, count = code.parameters
    pool = Record(start)
    pool[Pool.TASK], pool[Pool.CONTEXT], pool[Pool.FINISHED] = task, context, 0
    pool.write(Pool.UNCLAIMED, count << 32)
    with code.loop(1, pool[Pool.THREADS]) as worker, code.when(count > worker):
        code.call("wake", start, worker)
    code.call("drain", start, 0)
    with code.repeat():
        with code.loop(0, _POLLS_PER_SPIN):
            with code.when(pool.read(Pool.FINISHED).equals(count)):
                code.leave()
            target.pause(code)
        code.call(pool.pointer(Pool.YIELD), returns=I32)
    return code


def _work(target: Target) -> Function:
    """`work(pool, worker)` runs a worker until the pool stops."""
    code = Function(POINTER, I64)
    start, worker = code.parameters
    pool, spins = Record(start), code.variable(0)
    with code.repeat() as again:
        with code.loop(0, _POLLS_PER_SPIN):
            with code.when(_is_empty(pool.read(Pool.UNCLAIMED)) ^ 1):
                code.call("drain", start, worker)
                spins.set(0)
            target.pause(code)
        code.call(pool.pointer(Pool.YIELD), returns=I32)
        spins.set(spins.get() + 1)
        with code.when(spins.get() >= _SPINS_BEFORE_SLEEP):
            # Set the flag, then check again: a job posted before the flag would wake nobody.
            pool.write(_asleep(worker), 1)
            wanted = (_is_empty(pool.read(Pool.UNCLAIMED)) ^ 1) | pool.read(Pool.STOP).differs(0)
            with code.when(wanted):
                code.call("wake", start, worker)
            lock, wait = pool.pointer(_asleep(worker) + 1), code.value(1, I32)
            code.call(pool.pointer(Pool.ACQUIRE), lock, wait, returns=I32)
            spins.set(0)
        again.set(pool.read(Pool.STOP).equals(0))
    return code


def _drain() -> Function:
    """Runs tasks until none is left to claim.

    Even workers take the first task and odd ones the last. So from stage to stage, each of two
    threads keeps to its own half of a map, which is in its cache.
    """
    code = Function(POINTER, I64)
    pool, worker = Record(code.parameters[0]), code.parameters[1]
    from_front = (worker & 1).equals(0)
    with code.repeat():
        unclaimed = pool.read(Pool.UNCLAIMED)
        with code.when(_is_empty(unclaimed)):
            code.leave()
        rest = from_front.choose(unclaimed + 1, unclaimed - (1 << 32))
        with code.when(pool.replace(Pool.UNCLAIMED, unclaimed, rest)):
            # The job cannot end before this task does, so its fields are safe to read only now.
            index = from_front.choose(unclaimed & 0xFFFF_FFFF, rest >> 32)
            code.call(pool.pointer(Pool.TASK), pool.pointer(Pool.CONTEXT), index, worker)
            pool.update(Pool.FINISHED, "add", 1)
    return code


def _wake() -> Function:
    code = Function(POINTER, I64)
    pool, worker = Record(code.parameters[0]), code.parameters[1]
    with (
        code.when(pool.read(_asleep(worker)).differs(0)),
        code.when(pool.update(_asleep(worker), "xchg", 0).differs(0)),
    ):
        code.call(pool.pointer(Pool.RELEASE), pool.pointer(_asleep(worker) + 1))
    return code


def _stop() -> Function:
    code = Function(POINTER)
    pool = Record(code.parameters[0])
    pool.write(Pool.STOP, 1)
    with code.loop(1, pool[Pool.THREADS]) as worker:
        code.call("wake", pool.start, worker)
    return code


def _is_empty(unclaimed: Value) -> Value:
    return (unclaimed & 0xFFFF_FFFF) >= (unclaimed >> 32)


def _asleep(worker: Index) -> Index:
    return worker * 2 + Pool.WORKERS
