"""Launches `resize.cuh`."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.blueprint import Launch
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.launching import Kernels
from popcnn.backends.rounding import divide_up, pad_last
from popcnn.graph.images import GREY, MAX_CHANNELS, Fitting, Images

HEADER = "resize"
_THREADS = 256
_IMAGES = 8  # of different sizes, in one launch
# The parts of the kernel's `Call`.
_CONSTANTS, _BATCH, _IMAGE = map(struct.Struct, ("<8f", "<Qq4i", "<Q3i3f3i3fi4x"))
_FIRST_IMAGE = _CONSTANTS.size + _BATCH.size


def resize_settings(fitting: Fitting) -> dict[str, float]:
    shape = dict(zip(("CHANNELS", "HEIGHT", "WIDTH"), fitting.shape, strict=True))
    return {**shape, "GREY": GREY, "IMAGES": _IMAGES, "THREADS": _THREADS}


class Resizer:
    """For one thread at a time."""

    def __init__(self, kernels: Kernels, fitting: Fitting) -> None:
        self._fitting = fitting
        self._image_bytes = 4 * math.prod(fitting.shape)
        self._blocks = divide_up(math.prod(fitting.extent), _THREADS)
        self._sources = [[*fitting.channel_order(bgr), 0, 0, 0][:4] for bgr in (False, True)]
        self._function = kernels.function(Launch(HEADER, "resize", self._blocks, _THREADS, 0))
        self._config = config = cuda.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX = _THREADS
        self._call = (ctypes.c_uint64 * ((_FIRST_IMAGE + _IMAGES * _IMAGE.size) // 8))()
        self._stream = 0
        self._pointer = ctypes.c_void_p(ctypes.addressof(self._call))
        self._arguments = ctypes.addressof(self._pointer)
        mean, scale = (pad_last(x, MAX_CHANNELS) for x in (fitting.mean, fitting.scale))
        _CONSTANTS.pack_into(self._call, 0, *mean, *scale)

    def enqueue(
        self,
        images: Images,
        addresses: Sequence[int],
        are_floats: Sequence[bool],
        destination: int,
        stream: int,
    ) -> None:
        """`addresses` and `are_floats` are those of the images' arrays, on the GPU."""
        call, config, sizes = self._call, self._config, images.sizes
        config.hStream = self._stream = stream
        for start in range(0, len(sizes), _IMAGES):
            count, stride = min(_IMAGES, len(sizes) - start), 0
            for index in range(start, start + count):
                rows, columns = self._fitting.axes(sizes[index])
                place = _FIRST_IMAGE + (index - start) * _IMAGE.size
                _IMAGE.pack_into(call, place, addresses[index], *rows, *columns, are_floats[index])
            if images.is_stack:
                samples = rows.length * columns.length * self._fitting.channels
                count, stride = images.count, samples * (4 if are_floats[0] else 1)
            first = destination + start * self._image_bytes
            _BATCH.pack_into(call, _CONSTANTS.size, first, stride, *self._sources[images.bgr])
            config.gridDimX = count * self._blocks
            checked(cuda.cuLaunchKernelEx(config, self._function, self._arguments, 0))

    def repeat(self, address: int, stream: int) -> None:
        """The last launch again, for one array like its one."""
        self._call[_FIRST_IMAGE // 8] = address
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        checked(cuda.cuLaunchKernelEx(self._config, self._function, self._arguments, 0))
