"""A GPU for images and boxes: the driver's memory is the host's, and their kernels run under g++.

So the host code, and the layout of each kernel's argument, are tested too. The reference stands in
for the network's kernels, and Pillow for nvJPEG.
"""

import ctypes
import functools
import io
import os
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cuda
from PIL import Image

from popcnn.backends.cuda.runtime.host_arrays import HostArrays
from popcnn.backends.cuda.runtime.images import CudaImages
from popcnn.backends.reference import evaluate
from popcnn.runtime.devices import Device, open_backend
from tests.backends.cuda.emulation import compile_library
from tests.backends.cuda.launch_plans import H100

SUCCESS = cuda.CUresult.CUDA_SUCCESS
NOT_CAPTURING = cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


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

    def new_event(self, owner, flags):
        return None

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
        types = [graph.types[name] for name in (*graph.inputs, *graph.outputs)]

        def enqueue(pointers, batch, stream):
            x, *outputs = (
                array_at(pointer, (batch, *t.shape), t.format.dtype)
                for pointer, t in zip(pointers, types, strict=True)
            )
            for output, result in zip(outputs, evaluate(graph, [x]), strict=True):
                output[...] = result

        gpu, sizes = EmulatedGpu(), [t.size * t.format.dtype.itemsize for t in types]
        run = functools.partial(HostArrays(gpu, sizes).run, enqueue)
        return SimpleNamespace(gpu=gpu, target=H100, enqueue=enqueue, run=run, caller_bytes=sizes)


class EmulatedNvjpeg:
    """It refuses images that are `REFUSED_WIDTH` wide."""

    REFUSED_WIDTH = 13

    def nvjpegCreateEx(self, *arguments):
        return 0

    nvjpegJpegStateCreate = nvjpegJpegStateDestroy = nvjpegCreateEx

    def nvjpegDecodeBatchedInitialize(self, handle, state, count, threads, output_format):
        state.value = count << 8 | output_format
        return 0

    def nvjpegDecodeBatched(self, handle, state, contents, lengths, places, stream):
        assert state.value >> 8 == len(contents)
        for content, length, place in zip(contents, lengths, places, strict=True):
            image = Image.open(io.BytesIO(ctypes.string_at(content, length)))
            if image.width == self.REFUSED_WIDTH:
                state.value = 0
                return 4
            pixels = np.array(image.convert("RGB").convert({2: "L", 5: "RGB"}[state.value & 255]))
            rows = array_at(place.planes[0], (image.height, place.pitches[0]), np.uint8)
            rows[...] = pixels.reshape(image.height, -1)
        return 0


def emulate_gpu(patch):
    """The device "emulated" then exists."""
    if not shutil.which("g++"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("emulating the CUDA kernels needs g++")

    def open_emulated(device, *options):
        return EmulatedBackend() if device == "emulated" else open_backend(device, *options)

    emulate_driver(patch)
    patch.setattr("popcnn.backends.cuda.runtime.nvjpeg.load_nvjpeg", EmulatedNvjpeg)
    users = ("runtime.model", "runtime.engine", "vision.detector", "vision.classifier")
    for module in (*users, "bulk.predictor"):
        patch.setattr(f"popcnn.{module}.open_backend", open_emulated)
    for module in ("bulk.job", "bulk.predictor"):
        patch.setattr(f"popcnn.{module}.choose_device", lambda *arguments: Device("cuda"))


@functools.cache
def compile_cubin(source, target):
    return compile_library(source, target.capability)


def emulate_driver(patch):
    one_launch_at_a_time = threading.Lock()

    def launch(config, function, arguments, extra):
        library, name = function
        call = ctypes.c_void_p.from_address(arguments)
        shape = (config.gridDimX, config.blockDimX, config.sharedMemBytes)
        with one_launch_at_a_time:
            assert library.launch(library[name.decode()], call, *shape), "the threads deadlock"

    def copy(destination, source, size, stream):
        ends = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in (destination, source))
        ctypes.memmove(*ends, size)

    patch.setattr("popcnn.backends.cuda.runtime.compiler.compile_cubin", compile_cubin)
    for name, function in {
        "cuModuleLoadData": lambda library: library,
        "cuModuleGetFunction": lambda library, name: (library, name),
        "cuFuncSetAttribute": lambda *arguments: None,
        "cuLaunchKernelEx": launch,
        "cuMemcpyHtoDAsync": copy,
        "cuMemcpyDtoHAsync": copy,
        "cuEventRecord": lambda event, stream: None,
        "cuEventSynchronize": lambda event: None,
        "cuStreamWaitEvent": lambda stream, event, flags: None,
        "cuPointerGetAttributes": lambda count, names, address: [0] * count,
        "cuStreamIsCapturing": lambda stream: NOT_CAPTURING,
        "cuStreamSynchronize": lambda stream: None,
        "cuThreadExchangeStreamCaptureMode": lambda mode: mode,
    }.items():
        patch.setattr(cuda, name, lambda *arguments, call=function: (SUCCESS, call(*arguments)))
