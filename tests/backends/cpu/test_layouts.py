import numpy as np
import pytest

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import F32, I16, POINTER, Function, Module
from popcnn.backends.cpu.jit import Library
from popcnn.backends.cpu.layouts import WORD, Framed, Interleaved, Packed, Planar
from popcnn.backends.cpu.products.lookup import make_tables
from popcnn.backends.cpu.products.pairs import Pairing
from popcnn.backends.cpu.products.weights import pack_panels, unpack_panels
from popcnn.backends.cpu.target import host_target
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


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_unpack_inverts_pack(layout):
    packed = layout.pack(signs(layout))
    assert packed.shape == (layout.size,)
    np.testing.assert_array_equal(layout.unpack(packed), signs(layout))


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
    before, after = guards.copy(layout.pack(signs(layout))), guards.allocate(layout.size)
    Library(module, host_target()).function("mirror", 2)(*map(memory.address, (before, after)))
    np.testing.assert_array_equal(layout.unpack(after), signs(layout)[:, ::-1])


@pytest.mark.parametrize(("before", "after"), [((1, 1), (1, 1)), ((0, 3), (2, 0))])
def test_a_frame_is_cleared_and_holds_every_window(before, after, guards):
    values = np.arange(1.0, 1 + 35 * 3 * 4).reshape(35, 3, 4)
    layout = Framed.around(TensorType(FLOAT32, values.shape), before, after)
    packed = layout.pack(values.reshape(35, -1))
    np.testing.assert_array_equal(layout.unpack(packed), values.reshape(35, -1))

    code, module = Function(POINTER), Module()
    with code.loop(0, 4) as row:
        layout.clear_gap(code.parameters[0], row)
    module.add("clear", code)
    floats = guards.copy(np.where(packed.view(np.float32), packed.view(np.float32), np.nan))
    Library(module, host_target()).function("clear", 1)(memory.address(floats))
    y, x = np.mgrid[-before[0] : 3 + after[0], -before[1] : 4 + after[1]]
    padded = np.pad(values, [(0, 0), *zip(before, after, strict=True)])
    np.testing.assert_array_equal(floats.reshape(-1, 35).T[:, layout.index(y, x, 4)], padded)


@pytest.mark.parametrize("filters", [1, 32, 70])
def test_unpack_panels_inverts_pack_panels(filters):
    entries = np.arange(filters * 9).reshape(filters, 9)
    panels = pack_panels(entries, 32)
    assert panels[0, 4, 0] == entries[0, 4]
    np.testing.assert_array_equal(unpack_panels(panels, filters), entries)


@pytest.mark.parametrize("together", [1, 2, 4])
@pytest.mark.parametrize("tile", [(1, 1), (1, 9), (4, 4), (7, 7), (5, 2)])
def test_each_pixel_of_a_tile_is_in_one_pair(tile, together):
    pairing = Pairing(tile, together)
    assert pairing.pixels().shape == (pairing.count, 2)
    uses = np.bincount(pairing.pixels().flat, minlength=np.prod(pairing.extent))
    assert (uses.reshape(pairing.extent)[:, : tile[1]] == 1).all()


def test_lookup_tables_give_both_pixels_popcounts():
    lower, upper, w = np.indices((16, 16, 16))
    tables = make_tables()[0].astype(int)
    for a, half in ((upper, tables & 15), (lower, tables >> 4)):
        assert half.max() == 2
        counts = 2 * half - np.bitwise_count(a) % 2 + np.bitwise_count(w) % 2
        np.testing.assert_array_equal(counts, np.bitwise_count(a ^ w))
