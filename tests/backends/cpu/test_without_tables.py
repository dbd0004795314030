"""Where a table of offsets would be too large, kernels compute them."""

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


def test_border_classes(guards, monkeypatch):
    monkeypatch.setattr(sign_sums, "_LONGEST_TABLE", 0)
    b, filters = popcnn.Builder(), np.random.default_rng(0).standard_normal((33, 5, 5, 3))
    sums = b.binary_conv(b.sign(b.input((5, 9, 8))), filters, padding=(2, 1, 4, 2), stride=(2, 1))
    check(b.build(sums, b.sign(sums, 1)))
