"""A GPU for images and boxes: the driver's memory is the host's, and their kernels run under g++.

So the host code, and the layout of each kernel's argument, are tested too. The reference stands in
for the network's kernels.
"""

import ctypes
import functools
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.runtime.images import CudaImages
from popcnn.backends.reference import evaluate
from tests.backends.cuda.emulation import compile_library
from tests.backends.cuda.launch_plans import H100

SUCCESS = cuda.CUresult.CUDA_SUCCESS


def array_at(address, shape, dtype=np.float32):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class EmulatedGpu:
    index = -1  # DLPack views give the host this number

    def __init__(self):
        self._memory = []

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass

    def is_current(self):
        return True

    def own(self, owner, handle, release):
        return handle

    def new_stream(self, owner):
        return cuda.CUstream(7)

    def allocate_pinned(self, owner, size):
        self._memory.append(np.zeros(size + 16, np.uint8))
        return self._memory[-1][-self._memory[-1].ctypes.data % 16 :][:size]

    def allocate(self, owner, size):
        return self.allocate_pinned(owner, size).ctypes.data


class EmulatedBackend:
    request = ("emulated", None, "float32")
    description = "an emulated GPU"
    for_images = CudaImages
    call_on_gpu = NotImplemented

    def compile(self, graph):
        shapes = [graph.types[name].shape for name in (*graph.inputs, *graph.outputs)]

        def enqueue(pointers, batch, stream):
            x, *outputs = (array_at(p, (batch, *s)) for p, s in zip(pointers, shapes, strict=True))
            for output, result in zip(outputs, evaluate(graph, [x]), strict=True):
                output[...] = result

        sizes = [4 * int(np.prod(shape)) for shape in shapes]
        return SimpleNamespace(gpu=EmulatedGpu(), target=H100, enqueue=enqueue, caller_bytes=sizes)


def emulate_driver(patch):
    one_launch_at_a_time = threading.Lock()

    @functools.cache
    def compile_cubin(source, target):
        return compile_library(source, target.capability)

    def launch(config, function, arguments, extra):
        library, name = function
        call = ctypes.c_void_p.from_address(arguments)
        shape = (config.gridDimX, config.blockDimX, config.sharedMemBytes)
        with one_launch_at_a_time:
            assert library.launch(library[name.decode()], call, *shape), "the threads deadlock"

    def copy(destination, source, size, stream):
        ctypes.memmove(destination, source, size)

    patch.setattr("popcnn.backends.cuda.runtime.compiler.compile_cubin", compile_cubin)
    for name, function in {
        "cuModuleLoadData": lambda library: library,
        "cuModuleGetFunction": lambda library, name: (library, name),
        "cuFuncSetAttribute": lambda *arguments: None,
        "cuLaunchKernelEx": launch,
        "cuMemcpyHtoDAsync": copy,
        "cuMemcpyDtoHAsync": copy,
        "cuStreamSynchronize": lambda stream: None,
        "cuThreadExchangeStreamCaptureMode": lambda mode: mode,
    }.items():
        patch.setattr(cuda, name, lambda *arguments, call=function: (SUCCESS, call(*arguments)))
