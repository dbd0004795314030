"""The reference is slow, so it runs a few images. The back ends' tests run them all."""

import numpy as np
import pytest

from tests.support import NAMES, six_network, xilinx_cnv


@pytest.mark.parametrize("name", NAMES)
def test_the_six_networks_give_sbnns_own_logits(name, tmp_path_factory):
    network = six_network(name, tmp_path_factory)
    engine = network.model.compile("reference")
    np.testing.assert_array_equal(engine(network.floats[:1]), network.logits[:1], strict=True)
    np.testing.assert_array_equal(engine(network.pixels[-1:]), network.logits[-1:], strict=True)


def test_xilinx_cnv_gives_its_recorded_scores(shared, tmp_path):
    cnv = xilinx_cnv(shared, tmp_path)
    engine = cnv.model.compile("reference")
    np.testing.assert_array_equal(engine(cnv.pixels[:50]), cnv.logits[:50], strict=True)
    np.testing.assert_array_equal(engine(cnv.floats[:20]), cnv.logits[:20])
