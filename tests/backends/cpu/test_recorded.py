"""Outputs that other software recorded, on every path and number of threads."""

import numpy as np
import pytest

from tests.support import NAMES, six_network, xilinx_cnv


@pytest.fixture(scope="module", params=NAMES)
def network(request, tmp_path_factory):
    return six_network(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def cnv(shared, tmp_path_factory):
    return xilinx_cnv(shared, tmp_path_factory.mktemp("cnv"))


def test_six_networks(network, isa):
    for threads in (1, 2, 3):
        engine = network.model.compile("cpu", threads)
        np.testing.assert_array_equal(engine(network.floats), network.logits, strict=True)
        np.testing.assert_array_equal(engine(network.pixels), network.logits, strict=True)


def test_xilinx_cnv(cnv, isa):
    for threads in (1, 2, 3):
        engine = cnv.model.compile("cpu", threads)
        np.testing.assert_array_equal(engine(cnv.floats[:100]), cnv.logits[:100])
        scores = engine(cnv.pixels)
        np.testing.assert_array_equal(scores, cnv.logits)
        assert np.count_nonzero(scores[:, :10].argmax(axis=1) == cnv.classes) == 805
