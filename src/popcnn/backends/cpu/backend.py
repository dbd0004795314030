"""The CPU as a device: it generates code for this host, and loads it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy import rec  # now: `np.rec` would be imported during a call, and perhaps across a fork

from popcnn.backends.cpu.ir import F32, I8, Module
from popcnn.backends.cpu.kernels.resize import RESIZE_PARAMETERS, TAPS, write_resize
from popcnn.backends.cpu.runtime.host import Processor
from popcnn.backends.cpu.runtime.loader import load
from popcnn.backends.cpu.runtime.program import CpuProgram
from popcnn.backends.cpu.target import Target
from popcnn.backends.forking import compiling
from popcnn.backends.host_images import HostImages
from popcnn.backends.interface import Request, Variant
from popcnn.graph.boxes import Head
from popcnn.graph.graph import Graph
from popcnn.graph.images import MAX_CHANNELS, Axis, Fitting
from popcnn.graph.tensor import Array


class CpuBackend(Processor):
    request: Request

    @compiling()
    def compile(self, graph: Graph) -> CpuProgram:
        return CpuProgram(graph, self.target, self.pool, cached=False)

    @compiling()
    def compile_cached(self, graph: Graph) -> CpuProgram:
        return CpuProgram(graph, self.target, self.pool, cached=True)

    @compiling()
    def for_images(self, variant: Variant, fitting: Fitting, heads: Sequence[Head]) -> HostImages:
        return HostImages(variant, fitting, heads, _Resizer(fitting, self.target).fit)


class _Resizer:
    """The resize kernel, loaded for each type and channel order of an image."""

    def __init__(self, fitting: Fitting, target: Target) -> None:
        self._fitting = fitting
        fill = np.float32(fitting.preprocessing.fill)
        self._grey = ((fill - fitting.mean) * fitting.scale)[:, None, None]
        # The kernel's means and scales are in the image's order, and so are its lanes.
        self._constants = np.zeros((2, 2, MAX_CHANNELS), np.float32)
        module, names = Module(), {}
        for bgr in (False, True):
            order = fitting.channel_order(bgr)
            self._constants[int(bgr)][:, order] = fitting.mean, fitting.scale
            for dtype, element in (("uint8", I8), ("float32", F32)):
                kernel = write_resize(fitting, element, order)
                names[np.dtype(dtype), bgr] = module.add_once("resize", kernel)
        library = load(module, target)
        count = len(RESIZE_PARAMETERS)
        self._kernels = {key: library.function(name, count) for key, name in names.items()}

    def fit(self, image: Array, bgr: bool, out: Array) -> None:
        """As `Fitting.fit`, for C-contiguous arrays."""
        vertical, horizontal = self._fitting.axes(image.shape[:2])
        rows, columns = _table(vertical), _table(horizontal)
        if (len(rows), len(columns)) != self._fitting.extent:
            out[...] = self._grey
        line = np.zeros(image[0].size + MAX_CHANNELS, np.float32)
        self._kernels[image.dtype, bgr](
            image.ctypes.data,
            image[0].size,
            rows.ctypes.data,
            len(rows),
            columns.ctypes.data,
            len(columns),
            self._constants[int(bgr)].ctypes.data,
            line.ctypes.data,
            out[0, vertical.first, horizontal.first :].ctypes.data,
        )


@functools.lru_cache(maxsize=256)
def _table(axis: Axis) -> Array:
    return rec.fromarrays(axis.taps(), TAPS).view(np.ndarray)
