"""The kernel from an image of any size to the network's input, as `graph/images.py` defines it.

For each row of the input it blends two of the image's rows into a line of floats, as wide
vectors. Then a pixel of the input is a blend of two pixels of that line, each one short vector.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from popcnn.backends.cpu.ir import F32, I32, I64, POINTER, Function, Index, Type, Value
from popcnn.graph.images import MAX_CHANNELS, Fitting

_PIXEL = F32 * MAX_CHANNELS
TAPS = np.dtype([("low", "i4"), ("high", "i4"), ("low_weight", "f4"), ("high_weight", "f4")])
_LANES = 16
RESIZE_PARAMETERS = (POINTER, I64, POINTER, I64, POINTER, I64, POINTER, POINTER, POINTER)


def write_resize(fitting: Fitting, element: Type, order: Sequence[int]) -> Function:
    """`rows` and `columns` are tables of TAPS. `order` has each channel's place in the image."""
    code = Function(*RESIZE_PARAMETERS)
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
    entry = table + index * TAPS.itemsize
    sources = [entry.item(field, I32).to(I64) for field in (0, 1)]
    return [*sources, entry.item(2, F32), entry.item(3, F32)]
