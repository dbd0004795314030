"""Runs CUDA kernels on the CPU, so that their logic is tested where there is no GPU."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from popcnn.backends.cuda.codegen.launch_plan import prelude
from popcnn.backends.cuda.codegen.source import read_header
from popcnn.backends.cuda.runtime.launching import Arguments

# Misaligned vectors, which fault on a GPU, stop the test too. -O1 would take longer to compile
# than the short runs repay.
COMPILE = (
    "g++ -std=c++17 -Og -fPIC -fno-gnu-unique -w -ffp-contract=off -fno-strict-aliasing"
    " -U_FORTIFY_SOURCE -fwrapv -fsanitize=alignment -fsanitize-undefined-trap-on-error"
)


@functools.cache
def build_folder():
    """It holds emulated_ptx.h, precompiled once for this process."""
    folder = tempfile.TemporaryDirectory()
    header = Path(__file__).with_name("emulated_ptx.h")
    subprocess.run([*COMPILE.split(), header, "-o", f"{folder.name}/{header.name}.gch"], check=True)
    return folder


def compile_library(source, capability):
    """Its `launch(kernel, call, blocks, threads, shared_bytes)` is false on a deadlock."""
    folder = build_folder().name
    stand_in = f'#include "emulated_ptx.h"\nconstexpr int ARCHITECTURE = {capability};'
    path = f"{tempfile.mkdtemp(dir=folder)}/kernels.so"
    command = [*COMPILE.split(), "-shared", "-I", folder, "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source.replace(read_header("ptx"), stand_in).encode(), check=True)
    library = ctypes.CDLL(path)
    library.launch.restype = ctypes.c_bool
    return library


class Emulation:
    """The kernels of several schedules, in one library."""

    def __init__(self, launch_plan, schedules):
        self._launch_plan = launch_plan
        head = prelude(launch_plan.target, launch_plan.placement.slots)
        units = []
        for schedule in schedules:
            text = "".join(unit.removeprefix(head) for unit in launch_plan.write_units(schedule))
            text = text.replace("KERNEL(", f"KERNEL({schedule.value}_")
            units.append(f"namespace {schedule.value} {{ {text} }}")
        self._library = compile_library("\n".join([head, *units]), launch_plan.target.capability)

    def run(self, schedule, inputs, outputs):
        launch_plan, batch = self._launch_plan, len(inputs[0])
        sizes = [4, *(size * batch for size in launch_plan.placement.buffer_bytes)]
        arrays = [np.array(launch_plan.constants), *(np.zeros(n, np.uint8) for n in sizes)]
        pointers = [array.ctypes.data for array in (*arrays, *inputs, *outputs)]
        arguments = Arguments(pointers, [], batch)
        launch_plan.forced = schedule
        for launch in launch_plan.launches(batch):
            kernel = self._library[f"{launch.module}_{launch.kernel}"]
            shape = (launch.blocks, launch.threads, launch.shared_bytes)
            finished = self._library.launch(kernel, arguments.of(launch).values, *shape)
            assert finished, "the threads deadlock"
