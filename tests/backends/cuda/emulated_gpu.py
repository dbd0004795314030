"""A GPU for images and boxes: the driver's memory is the host's, and their kernels run under g++.

So the host code, and the layout of each kernel's argument, are tested too. The reference stands in
for the network's kernels.
"""

import ctypes
import functools
import subprocess
import threading
from importlib import resources
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.images import CudaImages
from popcnn.backends.reference import evaluate
from tests.backends.cuda.blueprints import H100
from tests.backends.cuda.emulation import COMPILE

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
    for_images = staticmethod(functools.partial(CudaImages, H100))
    call_on_gpu = NotImplemented

    def compile(self, graph):
        shapes = [graph.types[name].shape for name in (*graph.inputs, *graph.outputs)]

        def enqueue(pointers, batch, stream):
            x, *outputs = (array_at(p, (batch, *s)) for p, s in zip(pointers, shapes, strict=True))
            for output, result in zip(outputs, evaluate(graph, [x]), strict=True):
                output[...] = result

        placement = SimpleNamespace(caller_bytes=[4 * int(np.prod(shape)) for shape in shapes])
        blueprint = SimpleNamespace(placement=placement)
        executor = SimpleNamespace(gpu=EmulatedGpu(), enqueue=enqueue, blueprint=blueprint)
        return SimpleNamespace(executor=executor)


def emulate_driver(patch, folder):
    one_launch_at_a_time = threading.Lock()

    @functools.cache
    def compile_library(source, target):
        wrappers = (resources.files("popcnn.backends.cuda") / "kernels/ptx.cuh").read_text()
        names = ("emulated_ptx.h", "emulated_images.h")
        stand_ins = "\n".join(Path(__file__).with_name(name).read_text() for name in names)
        path = folder / f"{len(list(folder.iterdir()))}.so"
        command = [*COMPILE.split(), f"-DEMULATED_ARCHITECTURE={target.capability}", "-o", path]
        subprocess.run(command, input=source.replace(wrappers, stand_ins).encode(), check=True)
        return ctypes.CDLL(str(path))

    def launch(config, function, arguments, extra):
        library, name = function
        call = ctypes.c_void_p.from_address(arguments)
        shape = (config.gridDimX, config.blockDimX, config.sharedMemBytes)
        with one_launch_at_a_time:
            assert library.launch(library[name.decode()], call, *shape) & 1, "the threads deadlock"

    def copy(destination, source, size, stream):
        ctypes.memmove(destination, source, size)

    patch.setattr("popcnn.backends.cuda.standalone.compile_cubin", compile_library)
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
