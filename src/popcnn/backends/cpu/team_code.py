"""The native side of a team of threads: claiming tasks, spinning, sleeping and waking.

A job is `count` calls of `task(context, index, worker)`. One atomic word holds the range of tasks
that nobody has claimed. The caller, worker 0, claims like the others and waits only for tasks that
are running, so a worker that is asleep or off its core holds nothing up.
"""

from __future__ import annotations

from enum import IntEnum

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.ir import I32, I64, POINTER, Function, Index, Module, Value
from popcnn.backends.cpu.record import Record
from popcnn.backends.cpu.target import Target

# A lap of waiting takes about a microsecond, and ends by offering the core to other threads.
_LOOKS_A_LAP = 32
_LAPS_BEFORE_SLEEP = 250


class Field(IntEnum):
    """What threads write often has 128 bytes to itself, the longest cache line."""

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


def write_team(target: Target) -> Module:
    module = Module()
    module.add("drain", _drain())
    module.add("wake", _wake())
    module.add("share", _share(target))
    module.add("work", _work(target))
    module.add("stop", _stop())
    return module


def _drain() -> Function:
    """Runs tasks until none is left to claim.

    Even workers take the first task and odd ones the last. So from stage to stage, each of two
    threads keeps to its own half of a map, which is in its cache.
    """
    code = Function(POINTER, I64)
    team, worker = Record(code.parameters[0]), code.parameters[1]
    from_front = (worker & 1).equals(0)
    with code.repeat():
        unclaimed = team.read(Field.UNCLAIMED)
        with code.when(_is_empty(unclaimed)):
            code.leave()
        rest = from_front.choose(unclaimed + 1, unclaimed - (1 << 32))
        with code.when(team.replace(Field.UNCLAIMED, unclaimed, rest)):
            # The job cannot end before this task does, so its fields are safe to read only now.
            index = from_front.choose(unclaimed & 0xFFFF_FFFF, rest >> 32)
            code.call(team.pointer(Field.TASK), team.pointer(Field.CONTEXT), index, worker)
            team.update(Field.FINISHED, "add", 1)
    return code


def _wake() -> Function:
    code = Function(POINTER, I64)
    team, worker = Record(code.parameters[0]), code.parameters[1]
    with (
        code.when(team.read(_asleep(worker)).differs(0)),
        code.when(team.update(_asleep(worker), "xchg", 0).differs(0)),
    ):
        code.call(team.pointer(Field.RELEASE), team.pointer(_asleep(worker) + 1))
    return code


def _share(target: Target) -> Function:
    """`share(team, task, context, count)` runs a job to its end."""
    code = Function(POINTER, POINTER, POINTER, I64)
    start, task, context, count = code.parameters
    team = Record(start)
    team[Field.TASK], team[Field.CONTEXT], team[Field.FINISHED] = task, context, 0
    team.write(Field.UNCLAIMED, count << 32)
    with code.loop(1, team[Field.THREADS]) as worker, code.when(count > worker):
        code.call("wake", start, worker)
    code.call("drain", start, 0)
    with code.repeat():
        with code.loop(0, _LOOKS_A_LAP):
            with code.when(team.read(Field.FINISHED).equals(count)):
                code.leave()
            idioms.pause(target, code)
        code.call(team.pointer(Field.YIELD), returns=I32)
    return code


def _work(target: Target) -> Function:
    """`work(team, worker)` is a worker's whole life."""
    code = Function(POINTER, I64)
    start, worker = code.parameters
    team, laps = Record(start), code.variable(0)
    with code.repeat() as again:
        with code.loop(0, _LOOKS_A_LAP):
            with code.when(_is_empty(team.read(Field.UNCLAIMED)) ^ 1):
                code.call("drain", start, worker)
                laps.set(0)
            idioms.pause(target, code)
        code.call(team.pointer(Field.YIELD), returns=I32)
        laps.set(laps.get() + 1)
        with code.when(laps.get() >= _LAPS_BEFORE_SLEEP):
            # Say so first and look once more: a job that came in between saw no sleeper to wake.
            team.write(_asleep(worker), 1)
            wanted = (_is_empty(team.read(Field.UNCLAIMED)) ^ 1) | team.read(Field.STOP).differs(0)
            with code.when(wanted):
                code.call("wake", start, worker)
            lock, wait = team.pointer(_asleep(worker) + 1), code.value(1, I32)
            code.call(team.pointer(Field.ACQUIRE), lock, wait, returns=I32)
            laps.set(0)
        again.set(team.read(Field.STOP).equals(0))
    return code


def _stop() -> Function:
    code = Function(POINTER)
    team = Record(code.parameters[0])
    team.write(Field.STOP, 1)
    with code.loop(1, team[Field.THREADS]) as worker:
        code.call("wake", team.start, worker)
    return code


def _is_empty(unclaimed: Value) -> Value:
    return (unclaimed & 0xFFFF_FFFF) >= (unclaimed >> 32)


def _asleep(worker: Index) -> Index:
    return worker * 2 + Field.WORKERS
