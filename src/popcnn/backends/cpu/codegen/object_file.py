"""A network as one object file: the engine's kernels, their packed weights, and a caller of them.

    void NAME_run(input, .., output, .., workspace)

It runs one image on the caller's thread. It has no writable data and refers to no other symbol.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm

from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.codegen.compiler import StageCode
from popcnn.backends.cpu.codegen.platforms import Platform
from popcnn.backends.cpu.codegen.schedule import make_schedule
from popcnn.backends.cpu.codegen.workspace import Block, place_blocks, tensor_blocks
from popcnn.backends.cpu.ir import I8, POINTER, VOID, Function, Module, Value
from popcnn.backends.cpu.memory import ALIGNMENT, Place
from popcnn.backends.cpu.target import Target
from popcnn.graph.network import Network
from popcnn.graph.tensor import Array
from popcnn.plan.summary import Summary, summarize

_LOADED_SECTIONS = re.compile(rb"text|rodata|rdata|const|literal|CODE|DATA")

# Windows extends a stack only page by page, for which compilers call the C library's `__chkstk`.
# An export touches the pages itself, as many as any kernel's frame can span.
_PAGE, _PROBED_STACK = 4096, 65536
_ON_WINDOWS = f'uwtable "stack-probe-size"="{_PROBED_STACK + _PAGE}"'


@dataclass(frozen=True)
class ObjectFile:
    content: bytes
    flash_bytes: int  # code and constants
    workspace_bytes: int
    array_bytes: int  # the caller's inputs and outputs
    summary: Summary


def compile_object(network: Network, name: str, platform: Platform) -> ObjectFile:
    """Its functions start with `name`. It takes pixels if the network has preprocessing."""
    target = platform.target
    plan = compiler.plan_for(network.pixel_graph or network.graph, target)
    schedule = make_schedule(plan)
    is_windows = "windows" in target.triple
    module = Module(_ON_WINDOWS * is_windows)
    written = compiler.write_stages(module, plan, schedule, target, threads=1, group=1)

    stages, tensors = list(written.values()), tensor_blocks(plan, schedule)
    scratches = [Block(stage.scratch_size, step, step) for step, stage in enumerate(stages)]
    size = place_blocks([*scratches, *(block for step in tensors for block in step.values())])
    constants = _add_weights(module, stages)
    if is_windows:
        module.add("touch_stack", _touch_stack())
    run = _run(
        target, len(schedule.arrays), zip(stages, tensors, scratches, strict=True), constants
    )
    module.add(f"{name}_run", run)

    content = _object_code(module, platform, {f"{name}_run"})
    choices = [written[number].choice for number in sorted(written)]
    return ObjectFile(
        content,
        _flash_bytes(content),
        max(size, ALIGNMENT),  # C has no empty arrays
        sum(place.layout.size for place in schedule.arrays),
        summarize(plan, platform.needs, choices),
    )


def _add_weights(module: Module, stages: Sequence[StageCode]) -> dict[int, int]:
    """Adds the constant `weights`, and gives the offset in it of each array, by its `id`."""
    arrays = {id(x): x for stage in stages for x in stage.operands if not isinstance(x, Place)}
    weights, offsets, starts = bytearray(), {}, dict[bytes, int]()
    for key, array in arrays.items():
        if (content := array.tobytes()) not in starts:
            starts[content] = len(weights)
            weights += content + bytes(-len(content) % ALIGNMENT)
        offsets[key] = starts[content]
    module.add_constant("weights", bytes(weights), ALIGNMENT)
    return offsets


def _run(
    target: Target,
    arrays: int,
    steps: Iterable[tuple[StageCode, Mapping[Place, Block], Block]],
    constants: Mapping[int, int],
) -> Function:
    """Each step has its stage, the blocks of its tensors, and that of its scratch."""
    code, steps = Function(*[POINTER] * (arrays + 1), index=target.index), list(steps)
    *given, workspace = code.parameters
    if "windows" in target.triple:
        code.call("touch_stack")

    def address(operand: Array | Place, tensors: Mapping[Place, Block]) -> Value:
        if isinstance(operand, Place):
            return workspace + tensors[operand].offset
        return code.symbol("weights") + constants[id(operand)]

    # The tables of pointers are filled on the stack: constant ones would need relocating.
    addresses = _stack(code, arrays * POINTER.size)
    operands = _stack(code, max(len(stage.operands) for stage, _, _ in steps) * POINTER.size)
    for index, array in enumerate(given):
        addresses.set_item(index, array)
    for stage, tensors, scratch in steps:
        for index, operand in enumerate(stage.operands):
            operands.set_item(index, address(operand, tensors))
        pointers = operands, addresses, workspace + scratch.offset
        with code.loop(0, stage.tiles) as tile:
            code.call(stage.symbol, *pointers, 0, 1, tile, 0, stage.blocks)
    return code


def _touch_stack() -> Function:
    code = Function()
    frame = _stack(code, _PROBED_STACK)
    with code.loop(1, _PROBED_STACK // _PAGE + 1) as page:
        byte = frame + (_PROBED_STACK - page * _PAGE)
        code.emit(VOID, f"store volatile {code.value(0, I8)}, {byte}")
    return code


def _stack(code: Function, size: int) -> Value:
    with code.at_entry():
        return code.emit(POINTER, f"alloca [{size} x i8], align {POINTER.size}")


def _object_code(module: Module, platform: Platform, public: Collection[str]) -> bytes:
    target = platform.target
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.llvm_features,
        opt=compiler.OPTIMIZATION_LEVEL,
        reloc=platform.relocation,
        codemodel="small",
    )
    with compiler.optimized(str(module), machine) as parsed:
        for function in parsed.functions:
            if not function.is_declaration and function.name not in public:
                function.linkage = "internal"
        return bytes(machine.emit_object(parsed))


def _flash_bytes(content: bytes) -> int:
    sections = llvm.ObjectFileRef.from_data(content).sections()
    return sum(
        section.size()
        for section in sections
        if _LOADED_SECTIONS.search(name := section.name() or b"") and b"rel" not in name
    )
