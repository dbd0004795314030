"""Where a table or unrolled code would be too large, kernels compute or loop."""

import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu import routines
from popcnn.backends.cpu.products import sign_sums
from popcnn.graph.operations import Rearrange
from tests.support import Case, assert_matches_reference


def check(model):
    assert_matches_reference(model.compile("cpu"), model, Case(model).floats(3))


@pytest.mark.parametrize("limit", ["_LARGEST_TABLE", "_ALL_TABLES"])
def test_rearrangements(limit, guards, monkeypatch):
    monkeypatch.setattr(routines, limit, 0)
    b = popcnn.Builder()
    x = b.input((36, 4, 6))
    mirrored = b._add("mirrored", lambda: Rearrange((5, 7), (5, 7), (-24, 0), 101), b.relu(x))
    check(b.build(b.reorg(x), b.space_to_depth(b.relu(x)), b.reshape(x, 864), mirrored))


def test_many_stores_to_planes(guards, monkeypatch, tmp_path):
    monkeypatch.setenv("POPCNN_DUMP", str(tmp_path))
    b = popcnn.Builder()
    x = b.relu(b.input((33, 3, 2)))
    check(b.build(b.concatenate(*[x, b.slice(x, 3, 33)] * 12), b.sign(x)))
    stores = max(path.read_text().count("store float") for path in tmp_path.glob("*.ll"))
    assert 0 < stores < 24 * 8


def test_a_long_chain_is_cut_into_stages():
    b = popcnn.Builder()
    x = b.input((3, 2, 2))
    for _ in range(70):
        x = b.leaky_relu(b.affine(x, -1.0, 0.25), 0.5)
    engine, inputs = b.build(x).compile("cpu"), Case(b.build(x)).floats(2)
    assert len(engine.summary().as_dict()["stages"]) == 3
    np.testing.assert_array_equal(engine(*inputs), b.build(x).compile("reference")(*inputs))


def test_border_classes(guards, monkeypatch):
    monkeypatch.setattr(sign_sums, "_LONGEST_TABLE", 0)
    b, filters = popcnn.Builder(), np.random.default_rng(0).standard_normal((33, 5, 5, 3))
    sums = b.binary_conv(b.sign(b.input((5, 9, 8))), filters, padding=(2, 1, 4, 2), stride=(2, 1))
    check(b.build(sums, b.sign(sums, 1)))
