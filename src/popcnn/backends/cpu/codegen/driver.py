"""The native code that runs a whole batch: round by round, the head and then the tail.

    run(call, batch)                      the whole batch
    entry(self, arrays, count)            the same, as a built-in Python function of its arrays
    bind(call, image)                     starts a round, and
    run_step(call, step, image, images)   runs one stage: these two serve the profiler

Threads take whole images while there is one for each. For the images left over, and for the tail,
they share each stage's tiles and blocks of channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from popcnn.backends.cpu.codegen.schedule import GROUP, Schedule
from popcnn.backends.cpu.ir import I64, POINTER, Function, Index, Module, Record, Value

SHARED_NANOSECONDS = 12_000  # shorter work is not worth handing to other threads
# Enough tasks that threads finish together, and few enough that little is gathered twice.
_TASKS_PER_THREAD = 4

# `PyArray_DATA` and `PyArray_DIMS`, which follow the object's header.
_DATA, _LENGTHS = object.__basicsize__, object.__basicsize__ + 2 * POINTER.size


class Call(IntEnum):
    """The record that a workspace passes in."""

    POOL = 0  # 0 to run on this thread alone
    THREADS = 1
    SHARE = 2  # the pool's function
    ROUND = 3  # images that the round's buffers hold
    STEPS = 4  # points to a `Step` for each stage, in running order
    TABLES = 5  # points to a table for each thread: its scratch, then each step's operands
    STOP = 6  # set by another thread, to skip the rest of the call
    STEP = 7  # from here on, the driver's notes to its tasks
    IMAGE = 8
    IMAGES = 9
    PARTS = 10
    ARRAYS = 11  # for each of the caller's arrays, where its address is; then, the round's start


class Step(IntEnum):
    TILES = 0
    BLOCKS = 1
    NANOSECONDS = 2


class Builtin(IntEnum):
    """The record in the array that is `entry`'s `self`. It starts with a `PyMethodDef`."""

    NAME = 0
    CODE = 1
    FLAGS = 2
    DOC = 3
    CALL = 4
    RELEASE_GIL = 5
    TAKE_GIL = 6
    NEW_BOOL = 7


def write_driver(
    module: Module, schedule: Schedule, symbols: Sequence[str], head_nanoseconds: int
) -> None:
    """`symbols` are the stages' functions, in running order."""
    module.add("dispatch", _dispatch(symbols, len(schedule.arrays)))
    module.add("image_task", _image_task(len(schedule.head)))
    module.add("tile_task", _tile_task())
    module.add("run_step", _run_step())
    module.add("bind", _bind([place.layout.size for place in schedule.arrays]))
    module.add("run", _run(len(schedule.head), len(symbols), head_nanoseconds))
    module.add("entry", _entry())


def _entry() -> Function:
    """Notes where each array's address is, and calls `run` without the GIL.

    Reading the addresses in Python and calling through `ctypes` takes longer than a small network
    does. This uses only CPython's stable interface and the first fields of NumPy's arrays.
    """
    code = Function(POINTER, POINTER, I64, returns=POINTER)
    owner, arrays, count = code.parameters
    fields = Record((owner + _DATA).load(POINTER))
    call = Record(fields.pointer(Builtin.CALL))

    with code.loop(0, count) as index:
        call[index + int(Call.ARRAYS)] = arrays.item(index, POINTER) + _DATA
    batch = (arrays.load(POINTER) + _LENGTHS).load(POINTER).item(0)
    thread = code.call(fields.pointer(Builtin.RELEASE_GIL), returns=POINTER)
    code.call("run", call.start, batch)
    code.call(fields.pointer(Builtin.TAKE_GIL), thread)
    code.leave(code.call(fields.pointer(Builtin.NEW_BOOL), 1, returns=POINTER))
    return code


def _run(head: int, steps: int, head_nanoseconds: int) -> Function:
    code = Function(POINTER, I64)
    start, batch = code.parameters
    call = Record(start)
    with code.loop(0, batch, call[Call.ROUND]) as first:
        _leave_if_stopped(call)
        code.call("bind", start, first)
        images = (batch - first).minimum(call[Call.ROUND])
        if head:
            whole = images - images % call[Call.THREADS]
            shared = _is_worth_sharing(call, whole * head_nanoseconds)
            with code.when(shared):
                _share(call, "image_task", whole)
            with code.when(shared ^ 1), code.loop(0, whole) as image:
                code.call("image_task", start, image, 0)
            with code.loop(whole, images) as image, code.loop(0, head) as step:
                code.call("run_step", start, step, image, 1)
        with code.loop(head, steps) as step:
            code.call("run_step", start, step, 0, images)
    return code


def _bind(image_sizes: Sequence[int]) -> Function:
    """Starts a round at an image of the caller's arrays."""
    code = Function(POINTER, I64)
    call, image = Record(code.parameters[0]), code.parameters[1]
    for field, size in enumerate(image_sizes, Call.ARRAYS):
        call[field + len(image_sizes)] = call.pointer(field).load(POINTER) + image * size
    return code


def _image_task(head: int) -> Function:
    code = Function(POINTER, I64, I64)
    start, image, worker = code.parameters
    with code.loop(0, head) as index:
        step = _step(Record(start), index)
        with code.loop(0, step[Step.TILES]) as tile:
            blocks = 0, step[Step.BLOCKS]
            code.call("dispatch", start, index, worker, worker, image, 1, tile, *blocks)
    return code


def _run_step() -> Function:
    code = Function(POINTER, I64, I64, I64)
    start, index, image, images = code.parameters
    call = Record(start)
    step = _step(call, index)
    # Dividing it into tasks would take a tenth of a small layer's time.
    with code.when(_is_worth_sharing(call, step[Step.NANOSECONDS] * images) ^ 1):
        with code.loop(0, images, GROUP) as first, code.loop(0, step[Step.TILES]) as tile:
            group = image + first, (images - first).minimum(GROUP)
            code.call("dispatch", start, index, 0, 0, *group, tile, 0, step[Step.BLOCKS])
        code.leave()
    tiles = step[Step.TILES] * ((images + (GROUP - 1)) // GROUP)
    wanted = (call[Call.THREADS] * _TASKS_PER_THREAD + tiles - 1) // tiles
    parts = wanted.minimum(step[Step.BLOCKS])
    call[Call.STEP], call[Call.PARTS] = index, parts
    call[Call.IMAGE], call[Call.IMAGES] = image, images
    _share(call, "tile_task", tiles * parts)
    return code


def _tile_task() -> Function:
    """Tasks run through groups of images, then tiles, then parts of the blocks of channels."""
    code = Function(POINTER, I64, I64)
    start, task, worker = code.parameters
    call = Record(start)
    step, parts = _step(call, call[Call.STEP]), call[Call.PARTS]
    tile, part = task // parts, task % parts
    skipped = tile // step[Step.TILES] * GROUP
    images = (call[Call.IMAGE] + skipped, (call[Call.IMAGES] - skipped).minimum(GROUP))
    blocks = (part * step[Step.BLOCKS] // parts, (part + 1) * step[Step.BLOCKS] // parts)
    tile %= step[Step.TILES]
    code.call("dispatch", start, call[Call.STEP], 0, worker, *images, tile, *blocks)
    return code


def _dispatch(names: Sequence[str], arrays: int) -> Function:
    """Calls a step's kernel on the buffers of `owner`, with the scratch of `worker`."""
    code = Function(POINTER, *[I64] * 8)
    start, step, owner, worker, *counts = code.parameters
    call = Record(start)
    _leave_if_stopped(call)
    tables = Record(call.pointer(Call.TABLES))
    operands = Record(tables.pointer(owner)).pointer(step + 1)
    scratch = Record(tables.pointer(worker)).pointer(0)
    for number, name in enumerate(names):
        with code.when(step.equals(number)):
            code.call(name, operands, call.address(Call.ARRAYS + arrays), scratch, *counts)
            code.leave()
    return code


def _share(call: Record, task: str, count: Value) -> None:
    code, pool = call.code, call.pointer(Call.POOL)
    code.call(call.pointer(Call.SHARE), pool, code.symbol(task), call.start, count)


def _leave_if_stopped(call: Record) -> None:
    with call.code.when(call.read(Call.STOP).differs(0)):
        call.code.leave()


def _step(call: Record, index: Index) -> Record:
    return Record(call.pointer(Call.STEPS) + index * (len(Step) * I64.size))


def _is_worth_sharing(call: Record, nanoseconds: Value) -> Value:
    return (call[Call.THREADS] > 1) & (nanoseconds >= SHARED_NANOSECONDS)
