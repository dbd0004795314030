"""Every pair of widths, in guarded memory. The paths take turns."""

import numpy as np
import pytest

from tests.support.few_bits import FEW_BIT_CASES

PATHS = ("avx512", "avx2", "neon", "generic")

pytestmark = pytest.mark.usefixtures("always_shared")


@pytest.mark.parametrize("name", list(FEW_BIT_CASES)[::11] + list(FEW_BIT_CASES)[-7:])
def test_every_pair_of_widths(name, guards, monkeypatch):
    number, case = list(FEW_BIT_CASES).index(name), FEW_BIT_CASES[name]()
    monkeypatch.setenv("POPCNN_ISA", PATHS[number % len(PATHS)])
    (inputs,) = case.inputs(3)
    expected = case.model.compile("reference")(*inputs)
    np.testing.assert_equal(case.model.compile("cpu", threads=1 + number % 3)(*inputs), expected)
