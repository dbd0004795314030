"""Binary weights: every layer of many networks, on every path, in guarded memory."""

import os
from dataclasses import replace

import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu.kernels import binary, table
from popcnn.backends.cpu.kernels.lookup import Pairing, tables
from popcnn.backends.cpu.runtime import host
from popcnn.backends.cpu.target import INSTRUCTION_SETS
from tests.support import HAND_MADE, Case, assert_matches_reference, random_graph, random_sbnn

# Each path gets seeds of its own, so that together they see more networks.
SEEDS = int(os.environ.get("POPCNN_TEST_SEEDS", 4))
PATHS = list(INSTRUCTION_SETS)
# With 3 threads, 5 images are run whole and by tiles; 19 take two rounds or two groups.
BATCHES = (5, 19)

pytestmark = pytest.mark.usefixtures("always_shared")


def check(case, guards, number, forms=slice(None)):
    guards.at_start = number % 4 == 3
    engine = case.model.compile("cpu", threads=1 + number % 3)
    for inputs in case.inputs(BATCHES[number % 2])[forms]:
        assert_matches_reference(engine, case.model, inputs)


@pytest.mark.parametrize("number", range(SEEDS))
@pytest.mark.parametrize("draw", [random_sbnn, random_graph])
def test_random_networks(draw, number, isa, guards):
    """Floats and pixels take turns: each needs three compiles, and most of their code is alike."""
    form = slice(-1, None) if (number // 2 + PATHS.index(isa)) % 2 else slice(1)
    check(draw(number * len(PATHS) + PATHS.index(isa)), guards, number, form)


@pytest.mark.parametrize("name", HAND_MADE)
def test_hand_made_graphs(name, guards, monkeypatch):
    number = list(HAND_MADE).index(name)
    monkeypatch.setenv("POPCNN_ISA", PATHS[number % len(PATHS)])
    check(HAND_MADE[name](), guards, number)


def has_a_map(conv):
    return conv.window.output_extent(conv.source_type.extent) != (1, 1)


@pytest.mark.parametrize("seed", [100, 101])
@pytest.mark.parametrize("row", range(1, 4))
def test_avx512_with_each_binary_kernel(seed, row, guards, monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "avx512")
    forced = table.TABLE[row]._replace(accepts=lambda _, conv: has_a_map(conv))
    monkeypatch.setattr(table, "TABLE", (forced, *table.TABLE[3:]))
    check(random_sbnn(seed), guards, seed, slice(-1, None) if seed % 2 else slice(1))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_six_bit_lookup_on_odd_shapes(seed, guards, monkeypatch):
    """Odd seeds emulate the instruction."""
    target = host.host_target()
    target = replace(target, isa=INSTRUCTION_SETS["avx512"])
    if seed % 2 or not target.can_look_up_64_bytes:
        target = replace(target, cpu="x86-64", features=target.features & {"sse2", "ssse3", "neon"})
    monkeypatch.setattr(host, "host_target", lambda: target)
    random, b = np.random.default_rng(seed), popcnn.Builder()
    x = b.sign(b.input((random.integers(1, 300), *random.integers(4, 17, 2))))
    for size in ((3, 3), random.integers(2, 6, 2)):
        weights = random.normal(size=(random.integers(49, 200), x.shape[0], *size))
        x = b.sign(sums := b.binary_conv(x, weights, padding=1, pad_value=random.integers(-1, 2)))
    model = b.build(sums)
    engine = model.compile("cpu", 1 + seed % 3)
    assert [stage.kernel for stage in engine.summary().stages[1:]] == ["avx512 6-bit lookup"] * 2
    assert_matches_reference(engine, model, Case(model).floats(2))


def test_counters_hold_the_most_extreme_sextets(guards, monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "avx512")
    signs = np.where(np.arange(64)[:, None] >> np.arange(600) % 6 & 1, 1.0, -1.0)
    b, repeated = popcnn.Builder(), np.broadcast_to(signs[:, :, None, None], (64, 600, 6, 5))
    model = b.build(b.binary_conv(b.sign(b.input((600, 6, 5))), repeated[:, :, :5]))
    sums = model.compile("cpu", 1)(repeated)
    np.testing.assert_array_equal(sums[:, :, :, 0].T, [signs @ signs.T * 25] * 2)


@pytest.mark.parametrize(("channels", "size"), [(64, 3), (504, 1), (512, 3), (660, 5), (1400, 5)])
def test_counters_hold_the_most_extreme_bits(channels, size, isa, guards):
    """Each filter repeats one nibble and each image another, so every table entry is repeated."""
    nibbles = np.where(np.arange(16)[:, None] >> np.arange(channels) % 4 & 1, 1.0, -1.0)
    builder = popcnn.Builder()
    x = builder.sign(builder.input((channels, size + 1, size)))
    weights = np.broadcast_to(nibbles[:, :, None, None], (16, channels, size, size))
    engine = builder.build(builder.binary_conv(x, weights)).compile("cpu", 1)
    sums = engine(np.broadcast_to(nibbles[:, :, None, None], (16, channels, size + 1, size)))
    np.testing.assert_array_equal(sums[:, :, :, 0].T, [nibbles @ nibbles.T * size**2] * 2)


@pytest.mark.parametrize("channels", [3, 4])
def test_counters_hold_the_most_extreme_pixels(channels, isa, guards):
    builder = popcnn.Builder()
    weights = np.resize([1, -1], (channels, 13, 13, 40)).transpose(3, 0, 1, 2)
    sums = builder.binary_conv(builder.input((channels, 14, 14)), weights)
    model = builder.build(sums).with_preprocessing(mean=0, scale=1)
    pixels = np.uint8([0, 255]).repeat(14 * 14 * channels).reshape(2, 14, 14, channels)
    expected = np.outer([0, 255 * 13 * 13 * channels], np.resize([1, -1], 40))
    np.testing.assert_array_equal(model.compile("cpu", 1)(pixels)[:, :, 1, 1], expected)


@pytest.mark.parametrize("number", range(max(SEEDS // 2, 3)))
def test_grouped_and_dilated_bits_stay_on_the_binary_kernels(number, isa, guards):
    seed = number * len(PATHS) + PATHS.index(isa)
    random, b = np.random.default_rng(seed), popcnn.Builder()
    groups, depth = random.choice([2, 3]), random.choice([8, 24, 32, 72])
    x = b.sign(b.input((groups * depth, *random.integers(1, 15, 2))))
    for layer_groups in (groups, 1):
        size, dilation, stride = (random.integers(1, end, 2) for end in (4, 5, 3))
        filters = random.choice([32, 64, 96, 160]) * layer_groups - 5 * (layer_groups == 1)
        sums = b.binary_conv(
            x,
            random.normal(size=(filters, x.shape[0] // layer_groups, *size)),
            **{"groups": layer_groups, "dilation": dilation, "stride": stride},
            **{"padding": size // 2 * dilation, "pad_value": random.integers(-1, 2)},
        )
        x = b.sign(sums)
    model = b.build(sums)
    engine, inputs = model.compile("cpu", 1 + number % 3), Case(model).floats(3)
    assert len(engine.summary().stages) == 3
    assert_matches_reference(engine, model, inputs)


def test_nan_and_infinity(isa, guards):
    builder = popcnn.Builder()
    x = builder.input((3, 6, 8))
    sums = builder.binary_conv(x, np.random.default_rng(0).normal(size=(20, 3, 3, 3)), padding=1)
    pools = builder.max_pool(x, 3, stride=1), builder.max_pool(sums, 2)
    model = builder.build(*pools, builder.sign(sums), builder.truncate(sums))
    (floats,) = Case(model).floats(3)
    floats[0, 1, 2, 3], floats[1, 0, 0, 0], floats[2, 2, 5, 6:] = np.nan, np.inf, -np.inf
    assert_matches_reference(model.compile("cpu", 1), model, floats)


def test_pixel_sums_are_the_same_on_every_path(monkeypatch):
    """Even where the mean and the scale make float32 round."""
    builder, results = popcnn.Builder(), []
    weights = np.random.default_rng(0).normal(size=(40, 3, 5, 5))
    model = builder.build(builder.binary_conv(builder.input((3, 9, 9)), weights, padding=2))
    model = model.with_preprocessing(mean=[125.3, 123.0, 113.9], scale=0.016)
    pixels = Case(model).pixels(2)
    for path in PATHS:
        monkeypatch.setenv("POPCNN_ISA", path)
        results.append(model.compile("cpu", 1)(pixels))
    np.testing.assert_array_equal(results[1:], results[:-1])
    np.testing.assert_allclose(results[0], model.compile("reference")(pixels), atol=1e-4)


@pytest.mark.parametrize("extent", [(1, 37), (37, 1), (7, 7), (3, 2)])
@pytest.mark.parametrize("stride", [1, 2, 2**28])
def test_thin_maps_and_strides_that_are_never_taken(extent, stride, guards, monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "avx2")
    random, builder = np.random.default_rng(0), popcnn.Builder()
    x = builder.input((3, *extent))
    filters = [random.normal(size=(count, 3, 3, 3)) for count in (8, 70)]
    sums = [builder.binary_conv(builder.sign(x), w, stride=stride, padding=1) for w in filters]
    model = builder.build(*sums, builder.binary_conv(x, filters[0], stride=stride, padding=1))
    (floats,) = Case(model).floats(2)
    results = zip(model.compile("cpu", 1)(floats), model.compile("reference")(floats), strict=True)
    for result, expected in results:
        np.testing.assert_array_equal(result, expected)


def test_border_classes_without_a_table(guards, monkeypatch):
    monkeypatch.setattr(binary, "_LONGEST_TABLE", 0)
    b, filters = popcnn.Builder(), np.random.default_rng(0).standard_normal((33, 5, 5, 3))
    sums = b.binary_conv(b.sign(b.input((5, 9, 8))), filters, padding=(2, 1, 4, 2), stride=(2, 1))
    model = b.build(sums, b.sign(sums, 1))
    assert_matches_reference(model.compile("cpu"), model, Case(model).floats(3))


@pytest.mark.parametrize("together", [1, 2, 4])
@pytest.mark.parametrize("tile", [(1, 1), (1, 9), (4, 4), (7, 7), (5, 2)])
def test_each_pixel_of_a_tile_is_in_one_pair(tile, together):
    pairing = Pairing(tile, together)
    assert pairing.pixels().shape == (pairing.count, 2)
    uses = np.bincount(pairing.pixels().flat, minlength=np.prod(pairing.extent))
    assert (uses.reshape(pairing.extent)[:, : tile[1]] == 1).all()


@pytest.mark.parametrize("bits", [4, 6])
def test_lookup_tables_give_both_pixels_popcounts(bits):
    lower, upper, w = np.indices((2**bits,) * 3)
    both = tables(bits).astype(int)
    for a, half in ((upper, both & 15), (lower, both >> 4)):
        assert half.max() == bits // 2
        counts = 2 * half - np.bitwise_count(a) % 2 + np.bitwise_count(w) % 2
        np.testing.assert_array_equal(counts, np.bitwise_count(a ^ w))
