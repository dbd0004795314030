"""Runs a blueprint's kernels on the CPU, so that their logic is tested where there is no GPU."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from popcnn.backends.cuda import source
from popcnn.backends.cuda.blueprint import Family
from popcnn.backends.cuda.launching import Arguments

# Misaligned vectors, which fault on a GPU, stop the test too. -O1 would take longer to compile
# than the short runs repay.
COMPILE = (
    "g++ -std=c++17 -Og -shared -fPIC -fno-gnu-unique -w -ffp-contract=off -fno-strict-aliasing"
    " -U_FORTIFY_SOURCE -fwrapv -fsanitize=alignment -fsanitize-undefined-trap-on-error -x c++ -"
)


class Emulation:
    """The kernels of several families, in one library."""

    def __init__(self, blueprint, folder, families=tuple(Family)):
        self._blueprint = blueprint
        prelude = source.prelude(blueprint.target, blueprint.placement.slots, source.HEADERS[1:])
        units = [
            f"namespace {family.value} {{ {unit.removeprefix(prelude)} }}".replace(
                "KERNEL(", f"KERNEL({family.value}_"
            )
            for family in families
            for unit in blueprint.write_units(family, source.HEADERS[1:])
        ]
        stand_in = Path(__file__).with_name("emulated_ptx.h").read_text()
        text = "\n".join([stand_in, prelude, *units])
        library = folder / "kernels.so"
        define = f"-DEMULATED_ARCHITECTURE={blueprint.target.capability}"
        subprocess.run([*COMPILE.split(), define, "-o", library], input=text.encode(), check=True)
        self._library = ctypes.CDLL(str(library))
        self._library.launch.restype = ctypes.c_bool

    def run(self, family, inputs, outputs):
        blueprint, batch = self._blueprint, len(inputs[0])
        sizes = [4, *(size * batch for size in blueprint.placement.buffer_bytes)]
        arrays = [np.array(blueprint.constants), *(np.zeros(n, np.uint8) for n in sizes)]
        pointers = [array.ctypes.data for array in (*arrays, *inputs, *outputs)]
        arguments = Arguments(pointers, [], batch)
        blueprint.forced = family
        for launch in blueprint.launches(batch):
            kernel = self._library[f"{launch.module}_{launch.kernel}"]
            shape = (launch.blocks, launch.threads, launch.shared_bytes)
            assert self._library.launch(kernel, arguments.of(launch).values, *shape), (
                "the threads deadlock"
            )
