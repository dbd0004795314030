"""The kernel from an image of any size to the network's input. `graph/resizing.py` defines it.

For each row of the input it blends two of the image's rows into a line of floats, as wide
vectors. Then a pixel of the input is a blend of two pixels of that line, each one short vector.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy import rec  # now: `np.rec` would be imported during a call, and perhaps across a fork

from popcnn.backends.cpu.ir import F32, I8, I32, I64, POINTER, Function, Index, Module, Type, Value
from popcnn.backends.cpu.jit import Library
from popcnn.backends.cpu.target import Target
from popcnn.backends.forking import compiling
from popcnn.backends.host_images import HostImages
from popcnn.backends.interface import Variant
from popcnn.graph.boxes import Head
from popcnn.graph.images import GREY, MAX_CHANNELS, Axis, Fitting
from popcnn.graph.tensor import Array

_PIXEL = F32 * MAX_CHANNELS
_TAPS = np.dtype([("low", "i4"), ("high", "i4"), ("low_weight", "f4"), ("high_weight", "f4")])
_LANES = 16
_PARAMETERS = (POINTER, I64, POINTER, I64, POINTER, I64, POINTER, POINTER, POINTER)


@compiling()
def image_program(
    target: Target, variant: Variant, fitting: Fitting, heads: Sequence[Head]
) -> HostImages:
    return HostImages(variant, fitting, heads, Resizer(fitting, target).fit)


class Resizer:
    def __init__(self, fitting: Fitting, target: Target) -> None:
        self._fitting = fitting
        self._grey = ((np.float32(GREY) - fitting.mean) * fitting.scale)[:, None, None]
        # The kernel's means and scales are in the image's order, and so are its lanes.
        self._constants = np.zeros((2, 2, MAX_CHANNELS), np.float32)
        module, names = Module(), {}
        for bgr in (False, True):
            order = fitting.channel_order(bgr)
            self._constants[int(bgr)][:, order] = fitting.mean, fitting.scale
            for dtype, element in (("uint8", I8), ("float32", F32)):
                kernel = _write_kernel(fitting, element, order)
                names[np.dtype(dtype), bgr] = module.add_once("resize", kernel)
        library = Library(module, target)
        self._kernels = {key: library.function(n, len(_PARAMETERS)) for key, n in names.items()}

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
    return rec.fromarrays(axis.taps(), _TAPS).view(np.ndarray)


def _write_kernel(fitting: Fitting, element: Type, order: Sequence[int]) -> Function:
    code = Function(*_PARAMETERS)
    pixels, row_length, rows, row_count, columns, column_count, constants, line, out = (
        code.parameters
    )
    height, width = fitting.extent
    mean, scale = constants.item(0, _PIXEL), constants.item(1, _PIXEL)
    with code.loop(0, row_count) as y:
        _blend_rows(pixels, row_length, element, _taps(rows, y), line)
        with code.loop(0, column_count) as x:
            *sources, low_weight, high_weight = _taps(columns, x)
            low, high = ((line + at * (fitting.channels * F32.size)).load(_PIXEL) for at in sources)
            pixel = low * low_weight.broadcast(MAX_CHANNELS)
            pixel = (pixel + high * high_weight.broadcast(MAX_CHANNELS) - mean) * scale
            place = out + (y * width + x) * F32.size
            for channel, lane in enumerate(order):
                (place + channel * height * width * F32.size).store(pixel.lane(lane))
    return code


def _blend_rows(
    pixels: Value, length: Value, element: Type, taps: Sequence[Value], line: Value
) -> None:
    whole = length - length % _LANES
    rows = [pixels + at * length * element.size for at in taps[:2]]
    for lanes, start, stop in ((_LANES, 0, whole), (1, whole, length)):
        low_weight, high_weight = (weight.broadcast(lanes) for weight in taps[2:])
        with pixels.code.loop(start, stop, lanes) as index:
            low, high = (
                (row + index * element.size).load(element * lanes).to(F32, signed=False)
                for row in rows
            )
            (line + index * F32.size).store(low * low_weight + high * high_weight)


def _taps(table: Value, index: Index) -> list[Value]:
    entry = table + index * _TAPS.itemsize
    sources = [entry.item(field, I32).to(I64) for field in (0, 1)]
    return [*sources, entry.item(2, F32), entry.item(3, F32)]
