import json

import numpy as np
import pytest

import popcnn
from benchmarks.networks import named_network
from tests.support import HAND_MADE


def test_macs_and_bytes_are_the_networks_and_the_files(tmp_path):
    model = named_network("cifar10-vgg").model
    summary = model.compile("reference").summary()
    first, second = summary.stages[:2]
    assert (first.name, first.precision, first.macs) == ("conv1", "uint8 x bits", 32**2 * 128 * 27)
    assert (second.steps, second.shape) == (("conv3x3", "threshold", "maxpool"), (128, 16, 16))
    assert second.parameter_bytes == 128 * 128 * 9 // 8 + 128 * 4
    model.save(tmp_path / "net.popcnn")
    assert 0 < (tmp_path / "net.popcnn").stat().st_size - summary.parameter_bytes < 8000
    assert json.loads(json.dumps(summary.as_dict()))["macs"] == summary.macs
    assert f"{summary.macs:,}" in str(summary)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("pixel_means_by_channel", "sums them as integers"),
        ("pixel_scales_by_channel", "one positive scale"),
        ("product_of_inner_floats", "no sign comes before it"),
        ("overlapping_pools", "not fused"),
    ],
)
def test_it_says_why_a_stage_is_not_binary(name, reason):
    assert reason in str(HAND_MADE[name]().model.compile("reference").summary())


def test_a_layers_name_cannot_steer_the_terminal():
    b = popcnn.Builder()
    model = b.build(b.binary_dense(b.input((3,)), np.ones((2, 3)), name="a\x1b[2J\nb"))
    text = str(model.compile("reference").summary())
    assert "\x1b" not in text
    assert r"a\x1b[2J\nb" in text
