"""From a graph to object code and packed constants, for any target.

    code = generate(plan_for(graph, target), target)

The result depends on the arguments alone. Nothing here runs it, or looks at the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from popcnn.backends.cpu.codegen.driver import write_driver
from popcnn.backends.cpu.codegen.schedule import GROUP, Schedule, make_schedule
from popcnn.backends.cpu.ir import Module
from popcnn.backends.cpu.kernels.convolution import kernel_of
from popcnn.backends.cpu.kernels.data_movement import STANDALONE_WRITERS
from popcnn.backends.cpu.kernels.direct import DirectConv
from popcnn.backends.cpu.kernels.indexing import INDEXING_WRITERS
from popcnn.backends.cpu.kernels.microkernels import Microkernel
from popcnn.backends.cpu.kernels.scope import Access, Scope
from popcnn.backends.cpu.kernels.stage import StageWriter
from popcnn.backends.cpu.kernels.table import kernels_for
from popcnn.backends.cpu.memory import Place
from popcnn.backends.cpu.target import Target
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import Array
from popcnn.plan.fusion import make_plan
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice
from popcnn.transforms.optimize import optimize

# Kernels are written in their final shape, so they need only their variables put in registers.
# A full -O3 takes twice as long and gives no faster code.
_PASSES = ("sroa", "simplify_cfg")
OPTIMIZATION_LEVEL = 2  # of LLVM's code generator
# Nothing interrupts LLVM, so it gets a third of a second's work at a time.
UNIT_LENGTH = 200_000

# Rough rates, only to tell whether a stage is worth sharing among threads.
_VALUES_PER_NANOSECOND = 8
_MOVED_VALUES_PER_NANOSECOND = 1

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@dataclass(frozen=True, eq=False)
class StageCode:
    """What a caller must know of one stage's function."""

    symbol: str
    choice: KernelChoice
    microkernel: Microkernel | None
    operands: list[Array | Place]  # packed constants and buffers, in the order of its table
    scratch_size: int
    tiles: int
    blocks: int
    nanoseconds: int  # for one image, roughly


@dataclass(frozen=True, eq=False)
class ProgramCode:
    """Linked together, its object files have the functions that `driver.py` describes."""

    plan: Plan
    target: Target
    schedule: Schedule
    stages: list[StageCode]  # in the plan's order
    objects: list[bytes]


def plan_for(graph: Graph, target: Target) -> Plan:
    return make_plan(optimize(graph), kernels_for(target))


def generate(
    plan: Plan,
    target: Target,
    threads: int = 1,
    compile_unit: Callable[[str, Target], bytes] | None = None,
) -> ProgramCode:
    """Tiles are sized for `threads`. `compile_unit` may replace `object_code`, to add a cache."""
    schedule, module = make_schedule(plan), Module()
    written = write_stages(module, plan, schedule, target, threads, GROUP)
    head_nanoseconds = sum(written[number].nanoseconds for number in schedule.head)
    write_driver(module, schedule, [stage.symbol for stage in written.values()], head_nanoseconds)
    objects = [(compile_unit or object_code)(unit, target) for unit in module.units(UNIT_LENGTH)]
    return ProgramCode(plan, target, schedule, [written[n] for n in sorted(written)], objects)


def write_stages(
    module: Module, plan: Plan, schedule: Schedule, target: Target, threads: int, group: int
) -> dict[int, StageCode]:
    """By their numbers, in running order. A tile of the tail has up to `group` images."""
    written = {}
    for number in schedule.order:
        scope = Scope(target, threads, group if number in schedule.tail else 1)
        written[number] = _write_stage(module, scope, plan, schedule, number)
    return written


def _write_stage(
    module: Module, scope: Scope, plan: Plan, schedule: Schedule, number: int
) -> StageCode:
    stage, target = plan.stages[number], scope.target
    access, kernel = Access(scope, plan, schedule, stage), stage.conv and kernel_of(stage.conv)
    assert not kernel or kernel.microkernel.target == target, "the plan is for another target"
    notes = _slow_path(target) if kernel else []
    if kernel and number in schedule.chained:  # its own function stays empty
        name, tiles, blocks = f"{kernel.microkernel.name}, chained", 1, 1
    else:
        writer = _writer_for(access)
        if number - 1 in schedule.chained:
            assert isinstance(writer, DirectConv)
            writer.chained = Access(scope, plan, schedule, plan.stages[number - 1])
        name, (tiles, blocks) = writer.name, writer.write()
        notes += writer.slow_notes

    rate = _MOVED_VALUES_PER_NANOSECOND if stage.standalone else _VALUES_PER_NANOSECOND
    multiplying = stage.macs // kernel.macs_per_nanosecond if kernel else 0
    return StageCode(
        symbol=module.add_once("stage", scope.code),
        choice=KernelChoice(f"{target.isa.name} {name}", "; ".join(notes)),
        microkernel=kernel.microkernel if kernel else None,
        operands=scope.operands,
        scratch_size=scope.scratch_size,
        tiles=tiles,
        blocks=blocks,
        nanoseconds=multiplying + stage.domain.size // rate,
    )


def _writer_for(access: Access) -> StageWriter:
    stage = access.stage
    if stage.conv:
        return kernel_of(stage.conv).writer(access)
    if stage.standalone:
        return (STANDALONE_WRITERS | INDEXING_WRITERS)[type(stage.standalone.operation)](access)
    return StageWriter(access)


def _slow_path(target: Target) -> list[str]:
    reasons = []
    if not target.is_native:
        reasons.append(f"this CPU lacks {target.isa.name}, so its vectors are emulated")
    if target.isa.name == "generic":
        reasons.append("portable code: the tuned kernels are for AVX2, AVX-512 and NEON")
    return reasons


def object_code(source: str, target: Target) -> bytes:
    machine = target_machine(target)
    with optimized(source, machine) as module:
        return bytes(machine.emit_object(module))


def assembly(source: str, target: Target) -> str:
    """The same code for people to read, such as that of a file that `POPCNN_DUMP` kept."""
    machine = target_machine(target)
    with optimized(source, machine) as module:
        return str(machine.emit_assembly(module))


def settings(target: Target) -> list[str]:
    """All that shapes the object code of a source."""
    versions = [llvmlite.__version__, str(llvm.llvm_version_info)]
    flags = [*_PASSES, str(OPTIMIZATION_LEVEL)]
    return [*versions, *flags, target.triple, target.cpu, target.llvm_features]


def target_machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.llvm_features, opt=OPTIMIZATION_LEVEL, jit=True
    )


@contextmanager
def optimized(source: str, machine: Any) -> Iterator[Any]:
    """LLVM's module of the source, ready for the machine's code generator."""
    # A context of its own, so that LLVM's memory goes back when the module does.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        yield module
