"""Data movement at every rank, and where a table or unrolled code would be too large."""

import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu.kernels import data_movement
from popcnn.graph import operations as ops
from popcnn.graph.builder import add_operation
from popcnn.graph.operations import Rearrange
from tests.support import Case, assert_matches_reference
from tests.support.number_cases import NumberSketch


@pytest.mark.parametrize("shape", [(70,), (1, 5), (3, 19, 17), (2, 3, 1, 2, 4, 3)])
@pytest.mark.usefixtures("always_shared", "guards")
def test_resampling_and_ranks_on_every_axis(shape):
    b = NumberSketch()
    x = b.reshape(b.input((int(np.prod(shape)),)), shape)
    results = [b.raw(ops.TopK(shape[0], True), x), b.raw(ops.TopK(-(-shape[0] // 2)), x)]
    for axis, length in enumerate(shape):
        positions = b.random.integers(-1, length, (length + 2, 6 - axis), np.int32)
        weights = b.random.normal(size=positions.shape).astype("f") if axis % 2 else None
        results.append(b.raw(ops.Resample(axis, positions, weights, -0.5), x))
    padded = np.pad(np.arange(shape[0], dtype=np.int32), (37, 3), constant_values=-1)
    model = b.build(*results, b.raw(ops.Resample(0, padded[:, None], None, 2.0), x))
    (inputs,) = Case(model).floats(19)
    inputs.flat[::23], inputs.flat[::31] = np.nan, np.inf
    assert_matches_reference(model.compile("cpu", 2), model, inputs)


def check(model):
    assert_matches_reference(model.compile("cpu"), model, Case(model).floats(3))


@pytest.mark.parametrize("limit", ["_LARGEST_TABLE", "_ALL_TABLES"])
def test_rearrangements_without_a_table(limit, guards, monkeypatch):
    monkeypatch.setattr(data_movement, limit, 0)
    b = popcnn.Builder()
    x = b.input((36, 4, 6))
    mirrored = add_operation(b, "mirrored", Rearrange((5, 7), (5, 7), (-24, 0), 101), b.relu(x))
    check(b.build(b.reorg(x), b.space_to_depth(b.relu(x)), b.reshape(x, 864), mirrored))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.usefixtures("always_shared", "guards")
def test_rearrangements_copy_runs_into_every_kind_of_place(threads):
    b = NumberSketch()
    x = b.relu(b.input((37, 24, 42)))
    by_pixel = b.raw(Rearrange.transposing(x.shape, (1, 2, 0), (24 * 42, 1, 37)), x)
    shuffled = b.raw(Rearrange.transposing((37, 24, 42), (0, 2, 1), (37, 42, 24)), x)
    joined = b.concatenate(b.upsample(b.slice(b.space_to_depth(x), 5, 8), 2), x)
    haloed = b.conv(shuffled, np.ones((1, 37, 1, 3)) * np.eye(37)[4][:, None, None], padding=(0, 1))
    model = b.build(b.concatenate(by_pixel, by_pixel), joined, shuffled, haloed)
    assert_matches_reference(model.compile("cpu", threads), model, Case(model).floats(2))


def test_many_stores_to_planes(guards, monkeypatch, tmp_path):
    monkeypatch.setenv("POPCNN_DUMP", str(tmp_path))
    b = popcnn.Builder()
    x = b.relu(b.input((33, 3, 2)))
    check(b.build(b.concatenate(*[x, b.slice(x, 3, 33)] * 12), b.sign(x)))
    stores = max(path.read_text().count("store float") for path in tmp_path.glob("*.ll"))
    assert 0 < stores < 24 * 8
