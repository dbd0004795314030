"""Kernels find values where the diagrams of the layouts put them."""

import numpy as np
import pytest

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import F32, I16, POINTER, Function, Module
from popcnn.backends.cpu.memory import WORD, Haloed, Interleaved, Packed, Planar
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.cpu.runtime.loader import load
from popcnn.graph.tensor import FLOAT32, TensorType

PIXELS = 5
LAYOUTS = [
    layout
    for channels in (1, 12, 32, 53)
    for layout in (
        Packed(channels, PIXELS),
        Interleaved(channels, PIXELS, I16),
        Interleaved(channels, PIXELS, F32, spare=16),
        Planar(channels, PIXELS, F32),
    )
]


def signs(layout):
    return np.random.default_rng(0).choice([-1, 1], (layout.channels, PIXELS))


def pack(layout, values):
    """The bytes for values of shape (channels, pixels)."""
    if isinstance(layout, Packed):
        return np.packbits(values.T > 0, axis=1, bitorder="little").reshape(-1)
    if isinstance(layout, Interleaved):
        values = np.pad(values.T, [(0, 0), (0, layout.spare)])
    return values.astype(layout.element.dtype).reshape(-1).view(np.uint8)


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_kernels_find_values_where_pack_puts_them(layout, guards):
    code, module = Function(POINTER, POINTER), Module()
    source, target = code.parameters
    for channel in range(0, layout.channels, WORD):
        count = min(layout.channels - channel, WORD)
        with code.loop(0, PIXELS) as pixel:
            value = layout.load(source, pixel, channel, count)
            layout.store(target, PIXELS - 1 - pixel, channel, count, value)
    module.add("mirror", code)
    before, after = guards.copy(pack(layout, signs(layout))), guards.allocate(layout.size)
    after[:] = 0  # kernels leave spare elements alone
    load(module, host_target()).function("mirror", 2)(*map(memory.address, (before, after)))
    np.testing.assert_array_equal(after, pack(layout, signs(layout)[:, ::-1]))


@pytest.mark.parametrize(("before", "after"), [((1, 1), (1, 1)), ((0, 3), (2, 0))])
def test_a_halo_is_cleared_and_holds_every_window(before, after, guards):
    values = np.arange(1.0, 1 + 35 * 3 * 4).reshape(35, 3, 4)
    layout = Haloed.around(TensorType(FLOAT32, values.shape), before, after)
    floats = guards.allocate(layout.size).view(np.float32).reshape(-1, 35).T  # all NaN
    floats[:, layout.index(*np.indices((3, 4)), 4)] = values

    code, module = Function(POINTER), Module()
    with code.loop(0, 4) as row:
        layout.clear_gap(code.parameters[0], row)
    module.add("clear", code)
    load(module, host_target()).function("clear", 1)(memory.address(floats))
    y, x = np.mgrid[-before[0] : 3 + after[0], -before[1] : 4 + after[1]]
    padded = np.pad(values, [(0, 0), *zip(before, after, strict=True)])
    np.testing.assert_array_equal(floats[:, layout.index(y, x, 4)], padded)
