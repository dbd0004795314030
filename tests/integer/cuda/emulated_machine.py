"""A machine that runs the CUDA kernels on the CPU."""

import ctypes

from popcnn.integer.cuda.codegen import THREADS, bundle, write_unit
from tests.backends.cuda.emulation import compile_library
from tests.integer.interpreter import HostMemory


class EmulatedMachine:
    description, stream = "emulated GPU", None
    allocate = HostMemory

    def __init__(self, capability=90, multiprocessors=3):
        self._capability, self._multiprocessors = capability, multiprocessors
        self._kernels = {}

    def prepare(self, runs):
        count = self._multiprocessors
        bundled = [[each for phase in run for each in bundle(phase, count)] for run in runs]
        if new := list({each for run in bundled for each, _ in run} - set(self._kernels)):
            self._compile(new)
        return [lambda run=run: self._run(run) for run in bundled]

    def _compile(self, bundles):
        text = write_unit([each.write(f"phase{i}") for i, each in enumerate(bundles)])
        library = compile_library(text, self._capability)
        for i, each in enumerate(bundles):
            self._kernels[each] = library.launch, library[f"phase{i}"], each

    def _run(self, run):
        for each, addresses in run:
            launch, kernel, compiled = self._kernels[each]
            slots = (ctypes.c_uint64 * len(addresses))(*addresses)
            shape = compiled.blocks, THREADS, compiled.shared_bytes
            assert launch(kernel, slots, *shape), "the threads deadlock"
