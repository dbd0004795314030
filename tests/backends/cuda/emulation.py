"""Runs a blueprint's kernels on the CPU, so that their logic is tested where there is no GPU."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from popcnn.backends.cuda.blueprint import HEADERS

# Misaligned vectors, which fault on a GPU, stop the test too.
COMPILE = (
    "g++ -std=c++17 -O1 -shared -fPIC -fno-gnu-unique -w -ffp-contract=off -fno-strict-aliasing"
    " -fwrapv -fsanitize=alignment -fsanitize-undefined-trap-on-error -x c++ -"
)


class Emulation:
    def __init__(self, blueprint, folder):
        self._blueprint = blueprint
        stand_in = Path(__file__).with_name("emulated_ptx.h").read_text()
        source = stand_in + blueprint.source([name for name in HEADERS if name != "ptx"])
        library = folder / f"kernels{len(list(folder.iterdir()))}.so"
        define = f"-DEMULATED_ARCHITECTURE={blueprint.target.capability}"
        subprocess.run([*COMPILE.split(), define, "-o", library], input=source.encode(), check=True)
        self._library = ctypes.CDLL(str(library))
        self._library.launch.restype = ctypes.c_bool

    def run(self, launches, inputs, outputs):
        batch = len(inputs[0])
        sizes = [4, *(size * batch for size in self._blueprint.placement.buffer_bytes)]
        arrays = [np.array(self._blueprint.constants), *(np.zeros(n, np.uint8) for n in sizes)]
        pointers = [array.ctypes.data for array in (*arrays, *inputs, *outputs)]
        call = (ctypes.c_uint64 * (len(pointers) + 1))(*pointers, batch)
        for launch in launches:
            shape = (launch.blocks, launch.threads, launch.shared_bytes)
            assert self._library.launch(self._library[launch.kernel], call, *shape), "deadlock"
