"""A network as one object file: the engine's kernels, their packed weights, and a caller of them.

    void    NAME_run(input, .., output, .., workspace)
    int32_t NAME_detect(input, .., threshold, iou, boxes, capacity, workspace)      for a detector

It runs one image on the caller's thread. It has no writable data and refers to no other symbol.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.codegen.compiler import StageCode
from popcnn.backends.cpu.codegen.schedule import make_schedule
from popcnn.backends.cpu.export.detection import BoxFinder
from popcnn.backends.cpu.export.platforms import Platform
from popcnn.backends.cpu.export.stack import FIXED_FRAMES, deepest_stack
from popcnn.backends.cpu.export.workspace import (
    Block,
    input_block,
    output_blocks,
    place_blocks,
    tensor_blocks,
)
from popcnn.backends.cpu.ir import F32, I8, I32, POINTER, VOID, Function, Module, Value
from popcnn.backends.cpu.kernels.convolution import kernel_of
from popcnn.backends.cpu.kernels.microkernels import SextetLookup
from popcnn.backends.cpu.memory import ALIGNMENT, Place
from popcnn.backends.cpu.target import Target
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.network import Network
from popcnn.graph.tensor import FLOAT32, Array
from popcnn.plan.stage import Plan
from popcnn.plan.summary import Summary, summarize
from popcnn.transforms.byte_ports import has_byte_ports, takes_flipped_image, with_byte_ports

# The six-bit lookup brings 256 kB of tables. With less work, it saves a microsecond at most.
_MACS_TO_REPAY_TABLES = 8_000_000
_HUGE_FACTOR = 2.0**64  # far less than would lift a subnormal float to a quantizer's step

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
    stack_bytes: int | None  # on bare metal
    summary: Summary


def compile_object(network: Network, name: str, platform: Platform) -> ObjectFile:
    """Its functions start with `name`. It takes pixels if the network has preprocessing."""
    has_bytes = has_byte_ports(network)
    graph = with_byte_ports(network) if has_bytes else network.graph
    plan, target = _plan(network.pixel_graph or graph, platform)
    schedule = make_schedule(plan)
    is_windows = "windows" in target.triple
    module = Module(_ON_WINDOWS * is_windows + FIXED_FRAMES * platform.is_bare_metal)
    written = compiler.write_stages(module, plan, schedule, target, threads=1, group=1)

    stages, tensors = list(written.values()), tensor_blocks(schedule)
    scratches = [Block(stage.scratch_size, step, step) for step, stage in enumerate(stages)]
    finder = BoxFinder(network, target) if network.heads else None
    for_boxes = []  # the outputs, and then the finder's scratch
    if finder:
        last = len(stages)
        for_boxes = [*output_blocks(plan, schedule, last), Block(finder.scratch_size, last, last)]
    flips = has_bytes and takes_flipped_image(graph, network.declared_interface)
    flipped = [input_block(plan, schedule)] if flips else []
    blocks = *scratches, *for_boxes, *flipped, *(x for step in tensors for x in step.values())
    size = place_blocks(blocks)

    steps = list(zip(stages, tensors, scratches, strict=True))
    weights = _Weights(stages)
    weights.add_to(module)
    entries = {"run": _run(target, len(schedule.arrays), steps, weights.offsets, *flipped)}
    if finder:
        finder.add_to(module)
        entries["detect"] = _detect(len(plan.inputs), for_boxes)
    if is_windows:
        module.add("touch_stack", _touch_stack())
    for verb, function in entries.items():
        module.add(verb, function)
        entry = _entry(verb, function, is_windows)
        if target.is_wasm:
            entry.attributes += f' "wasm-export-name"="{name}_{verb}"'
        module.add(f"{name}_{verb}", entry)

    content, stack = _object_code(module, platform, {f"{name}_{verb}" for verb in entries})
    choices = [written[number].choice for number in sorted(written)]
    return ObjectFile(
        weights.fill(content),
        _flash_bytes(content),
        max(size, ALIGNMENT),  # C has no empty arrays
        sum(place.layout.size for place in schedule.arrays),
        stack,
        summarize(plan, platform.needs, choices),
    )


def _plan(graph: Graph, platform: Platform) -> tuple[Plan, Target]:
    """The engine's plan, on the platform's target as adjusted to this network."""
    target = platform.target
    plan = compiler.plan_for(graph, target)
    microkernels = {type(kernel_of(x.conv).microkernel) for x in plan.stages if x.conv}
    if SextetLookup in microkernels and sum(x.macs for x in plan.stages) < _MACS_TO_REPAY_TABLES:
        target = replace(target, features=target.features - {"avx512vbmi"})
    if platform.flushes_subnormals and _is_decided_by_subnormals(plan):
        target = replace(target, scalar_floats=True)
    return plan if target == platform.target else compiler.plan_for(graph, target), target


def _is_decided_by_subnormals(plan: Plan) -> bool:
    """Whether taking a subnormal float for 0 could change an integer."""
    return any(
        plan.types[node.operands[0]].format == FLOAT32
        and (
            isinstance(node.operation, ops.Threshold | ops.MultiThreshold)
            or (isinstance(node.operation, ops.Quantize) and node.operation.factor > _HUGE_FACTOR)
        )
        for stage in plan.stages
        for node in stage.nodes
    )


class _Weights:
    """The stages' constants, as the one symbol `weights`.

    As text they would take 16 times their size in memory. So LLVM gets a marker and zeros, and
    they are written over those in its object file.
    """

    def __init__(self, stages: Sequence[StageCode]) -> None:
        arrays = {id(x): x for stage in stages for x in stage.operands if not isinstance(x, Place)}
        self.offsets: dict[int, int] = {}  # by each array's `id`
        self._content, starts = bytearray(), dict[bytes, int]()
        for key, array in arrays.items():
            if (digest := hashlib.sha256(content := array.tobytes()).digest()) not in starts:
                starts[digest] = len(self._content)
                self._content += content + bytes(-len(content) % ALIGNMENT)
            self.offsets[key] = starts[digest]
        self._marker = hashlib.sha256(b"".join(starts)).digest()[: len(self._content)]

    def add_to(self, module: Module) -> None:
        module.add_constant("weights", self._marker, len(self._content), ALIGNMENT)

    def fill(self, object_code: bytes) -> bytes:
        start, view = object_code.index(self._marker), memoryview(object_code)
        return b"".join([view[:start], self._content, view[start + len(self._content) :]])


def _run(
    target: Target,
    arrays: int,
    steps: Sequence[tuple[StageCode, Mapping[Place, Block], Block]],
    constants: Mapping[int, int],
    flipped: Block | None = None,
) -> Function:
    """Each step has its stage, the blocks of its tensors, and that of its scratch."""
    code = target.function(*[POINTER] * (arrays + 1))
    *given, workspace = code.parameters
    if flipped:  # an int8 image, which the kernels read as uint8
        signed, given[0] = given[0], workspace + flipped.offset
        for at, count in code.pieces(flipped.size, 16):
            (given[0] + at).store((signed + at).load(I8 * count) ^ -128)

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


def _detect(inputs: int, blocks: Sequence[Block]) -> Function:
    """The blocks are those of the outputs, and then the scratch of `find_boxes`."""
    code = Function(*[POINTER] * inputs, F32, F32, POINTER, I32, POINTER, returns=I32)
    *given, threshold, iou, boxes, capacity, workspace = code.parameters
    *outputs, scratch = (workspace + block.offset for block in blocks)
    code.call("run", *given, *outputs, workspace)
    arguments = *outputs, scratch, threshold, iou, boxes, capacity
    code.leave(code.call("find_boxes", *arguments, returns=I32))
    return code


def _entry(name: str, function: Function, is_windows: bool) -> Function:
    """The public caller of a function. Its own frame is small, so it can touch the stack first."""
    code = Function(
        *(parameter.type for parameter in function.parameters), returns=function.returns
    )
    if is_windows:
        code.call("touch_stack")
    result = code.call(name, *code.parameters, returns=function.returns)
    code.leave(None if result.type is VOID else result)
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


def _object_code(
    module: Module, platform: Platform, public: Collection[str]
) -> tuple[bytes, int | None]:
    """It also gives the size of the stack, on bare metal."""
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
        if not platform.is_bare_metal:
            return bytes(machine.emit_object(parsed)), None
        with parsed.clone() as copy:  # the code generator changes its module
            stack = deepest_stack(machine.emit_assembly(copy))
        # Bare-metal GCC writes no such section, and its linker warns if only some objects have one.
        before, _, after = bytes(machine.emit_object(parsed)).rpartition(b".note.GNU-stack")
        return before + b".none.GNU-stack" + after, stack


def _flash_bytes(content: bytes) -> int:
    sections = llvm.ObjectFileRef.from_data(content).sections()
    return sum(
        section.size()
        for section in sections
        if _LOADED_SECTIONS.search(name := section.name() or b"") and b"rel" not in name
    )
