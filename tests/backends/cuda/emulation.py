"""Runs CUDA kernels on the CPU, so that their logic is tested where there is no GPU."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from popcnn.backends.cuda.codegen.launch_plan import prelude
from popcnn.backends.cuda.codegen.source import read_header
from popcnn.backends.cuda.runtime.launching import Arguments

# Misaligned vectors, which fault on a GPU, stop the test too.
COMPILER = (
    "g++ -std=c++17 -fPIC -fno-gnu-unique -w -ffp-contract=off -fno-strict-aliasing"
    " -U_FORTIFY_SOURCE -fwrapv -fsanitize=alignment -fsanitize-undefined-trap-on-error"
)
# For kernels, optimisation would take longer than their short runs repay.
FOR_KERNELS = "-O0"
STEPS = re.compile(r"struct (Step|Merged)\d.*", re.DOTALL)  # all that follows a unit's headers


def run_compiler(*arguments, source=None):
    subprocess.run([*COMPILER.split(), *arguments], input=source, text=True, check=True)


@functools.cache
def build_folder():
    """It holds the emulator and its precompiled header, which are built once in a process."""
    folder, here = tempfile.TemporaryDirectory(), Path(__file__).parent
    run_compiler(FOR_KERNELS, here / "emulated_ptx.h", "-o", f"{folder.name}/emulated_ptx.h.gch")
    optimised = ("-O2", "-fno-semantic-interposition", "-shared")
    run_compiler(*optimised, here / "emulator.cpp", "-o", f"{folder.name}/emulator.so")
    return folder


def compile_library(source, capability):
    """Its `launch(kernel, call, blocks, threads, shared_bytes)` is false on a deadlock."""
    folder = build_folder().name
    stand_in = f'#include "emulated_ptx.h"\nconstexpr int ARCHITECTURE = {capability};'
    path = f"{tempfile.mkdtemp(dir=folder)}/kernels.so"
    files = (f"-I{folder}", "-Wl,--no-as-needed", f"{folder}/emulator.so", "-xc++", "-", "-o", path)
    run_compiler(
        FOR_KERNELS, "-shared", *files, source=source.replace(read_header("ptx"), stand_in)
    )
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
            text = "".join(STEPS.search(unit)[0] for unit in launch_plan.write_units(schedule))
            text = text.replace("KERNEL(", f"KERNEL({schedule.value}_")
            units.append(f"namespace {schedule.value} {{ {text} }}")
        self._library = compile_library("\n".join([head, *units]), launch_plan.target.capability)

    def run(self, schedule, inputs, outputs):
        launch_plan, batch = self._launch_plan, len(inputs[0])
        sizes = [4, *(size * batch for size in launch_plan.placement.buffer_bytes)]
        arrays = [np.array(launch_plan.constants), *(np.zeros(n, np.uint8) for n in sizes)]
        pointers = [array.ctypes.data for array in (*arrays, *inputs, *outputs)]
        arguments = Arguments(pointers, batch=batch)
        launch_plan.forced = schedule
        for launch in launch_plan.launches(batch):
            kernel = self._library[f"{launch.module}_{launch.kernel}"]
            shape = (launch.blocks, launch.threads, launch.shared_bytes)
            finished = self._library.launch(kernel, arguments.of(launch).values, *shape)
            assert finished, "the threads deadlock"
