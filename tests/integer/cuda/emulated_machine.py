"""A machine that runs the CUDA kernels on the CPU."""

import ctypes
import subprocess
from pathlib import Path

from popcnn.integer.cuda.launches import bundle, write_unit
from popcnn.integer.cuda.tiles import THREADS
from tests.backends.cuda import emulation
from tests.integer.interpreter import HostMemory


class EmulatedMachine:
    description, stream = "emulated GPU", None
    allocate = HostMemory

    def __init__(self, folder, capability=90, multiprocessors=3):
        self._folder, self._capability, self._multiprocessors = folder, capability, multiprocessors
        self._kernels = {}

    def prepare(self, runs):
        count = self._multiprocessors
        bundled = [[each for phase in run for each in bundle(phase, count)] for run in runs]
        if new := list({each for run in bundled for each, _ in run} - set(self._kernels)):
            self._compile(new)
        return [lambda run=run: self._run(run) for run in bundled]

    def _compile(self, bundles):
        stand_in = Path(emulation.__file__).with_name("emulated_ptx.h").read_text()
        text = write_unit([each.write(f"phase{i}") for i, each in enumerate(bundles)], stand_in)
        path = self._folder / f"kernels{len(self._kernels)}.so"
        options = ["-O0", f"-DEMULATED_ARCHITECTURE={self._capability}", "-o", path]
        subprocess.run([*emulation.COMPILE.split(), *options], input=text.encode(), check=True)
        library = ctypes.CDLL(str(path))
        library.launch.restype = ctypes.c_bool
        for i, each in enumerate(bundles):
            self._kernels[each] = library.launch, library[f"phase{i}"], each

    def _run(self, run):
        for each, addresses in run:
            launch, kernel, compiled = self._kernels[each]
            slots = (ctypes.c_uint64 * len(addresses))(*addresses)
            shape = compiled.blocks, THREADS, compiled.shared_bytes
            assert launch(kernel, slots, *shape), "the threads deadlock"
