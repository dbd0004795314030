"""Few-bit models run in ONNX Runtime with popcnn's answers, and load back at their widths."""

import numpy as np
import pytest

import popcnn
from popcnn.formats.onnx.export import write_onnx
from popcnn.graph.network import Network
from popcnn.runtime.model import network_of
from popcnn.transforms.recognize import recognize
from tests.support import Case, assert_close, precisions
from tests.support.exported import run_file
from tests.support.few_bits import FEW_BIT_CASES
from tests.transforms.recognize.plain import Plain


def round_trip(model, exact, path, tolerance=0.0):
    write_onnx(network_of(model), path, exact=exact)
    (x,), again = Case(model).floats(2), popcnn.load(path)
    own, back = (each.compile("reference")(x) for each in (model, again))
    own, back = (y if isinstance(y, tuple) else (y,) for y in (own, back))
    for wanted, *found in zip(own, back, run_file(path, x), strict=True):
        for y in found:
            assert_close(y, wanted, tolerance=tolerance)
    return again


@pytest.mark.parametrize(
    ("widths", "exact"),
    [
        ("w1-a3", False),
        ("wt-at", True),
        ("w2odd-a2", False),
        ("w4-a4signed", True),
        ("w8-a2", False),
    ],
)
def test_layers_of_each_width(widths, exact, tmp_path):
    model = FEW_BIT_CASES[f"mixed_layers-{widths}"]().model
    assert precisions(round_trip(model, exact, tmp_path / "net.onnx")) == precisions(model)


@pytest.mark.parametrize("weights", ["t", "8"])
def test_weights_on_bits_and_on_floats_and_counted_thresholds(weights, tmp_path):
    model = FEW_BIT_CASES[f"other_inputs-w{weights}"]().model
    assert precisions(round_trip(model, False, tmp_path / "net.onnx")) == precisions(model)


@pytest.mark.parametrize("exact", [False, True])
def test_weights_with_centres_and_padding_between_the_levels(exact, tmp_path):
    g = Plain((8, 4, 5))
    two_values = g.conv(g.affine(g.sign("x"), 0.5, 0.125), 4, weights=(0, 1))
    zero_point = g.conv(g.quantize("x", 0.25, 0, 7), 4, weights=(0, 255))
    model = popcnn.Model(Network(recognize(g.graph(two_values, zero_point))))
    again = round_trip(model, exact, tmp_path / "net.onnx")
    assert precisions(again).count("bits x bits") == precisions(model).count("bits x bits") == 2
    assert len(precisions(again)) == len(precisions(model)) == 5


def test_a_quantizer_of_seven_bits_saturates_in_the_qdq_form(tmp_path):
    b, weights = popcnn.Builder(), np.array([[127, -100, 3]])
    levels = b.quantize(b.input((3,)), 512.0, zero=64, high=127)
    model = b.build(b.affine(b.integer_dense(levels, weights, zero=64), 2**-9))
    round_trip(model, False, tmp_path / "net.onnx")
