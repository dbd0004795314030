import numpy as np
import pytest

import popcnn
from popcnn.errors import ModelError
from popcnn.graph import operations as ops
from popcnn.graph.file import network_bytes, network_from_bytes
from popcnn.graph.tensor import BINARY, INT8, TERNARY, Format
from popcnn.graph.weights import Weights
from popcnn.runtime.model import network_of
from tests.support.few_bits import FEW_BIT_CASES
from tests.support.number_cases import NumberSketch


@pytest.mark.parametrize(
    ("levels", "format", "bits"),
    [
        ([-1, 1], BINARY, 1),
        ([1], BINARY, 1),
        ([0], Format(0, 1), 1),
        ([-128], Format(-128, 0, 128), 1),
        ([-127, 127], Format(-127, 127, 254), 1),
        ([-1, 0, 1], TERNARY, 1.6),
        ([-3, -1, 1, 3], Format(-3, 3, 2), 2),
        ([-4, 0, 3], Format(-4, 3), 3.05),
        (range(-8, 8), Format(-8, 7), 4),
        (range(-15, 16, 2), Format(-15, 15, 2), 4),
        (range(-126, 127, 4), Format(-126, 126, 4), 6.4),
        (range(-40, 40), INT8, 8),
    ],
)
def test_weights_are_stored_at_their_own_width(levels, format, bits):
    values = np.random.default_rng(0).choice(np.array(levels, np.int8), (7, 3, 3, 211))
    weights = Weights.narrowest(values)
    assert weights.format == format
    assert weights.data.nbytes * 8 / values.size == pytest.approx(bits, rel=0.01)
    np.testing.assert_array_equal(weights.values(), values, strict=True)
    assert weights.largest_total() == np.abs(values.astype(int)).sum((1, 2, 3)).max()
    moved = weights.rearranged(lambda filters: filters[..., ::-1])
    assert moved.format == format
    np.testing.assert_array_equal(moved.values(), values[..., ::-1])


def test_the_first_ternary_weight_is_the_lowest_digit():
    weights = Weights.narrowest(np.array([1, -1, 0], np.int8).reshape(1, 1, 1, 3))
    assert weights.data.tolist() == [2 + 0 * 3 + 1 * 9]


@pytest.mark.parametrize("format", [Format(0, 0), Format(-3, 4, 2), Format(0, 200, 100)])
def test_other_formats_are_refused(format):
    with pytest.raises(popcnn.ModelError, match="unknown"):
        Weights(format, (1, 1, 1, 1), np.zeros(1, np.uint64))


@pytest.mark.parametrize("name", ["mixed_layers-wt-a3signed", "other_inputs-w2odd"])
def test_a_few_bit_model_is_saved_whole(name, tmp_path):
    case = FEW_BIT_CASES[name]()
    case.model.save(tmp_path / "m.popcnn")
    (x,) = case.inputs(2)[0]
    loaded = popcnn.load(tmp_path / "m.popcnn").compile("reference")
    np.testing.assert_equal(loaded(x), case.model.compile("reference")(x))


@pytest.mark.parametrize("gap", [1, 2, 3])
def test_a_code_stores_each_filter_from_its_own_least_value(gap):
    digits = np.random.default_rng(0).integers(0, 4, (3, 64))
    rows = (digits * gap + [[-100], [1], [90]]).astype(np.int16)
    weights = Weights.coded(INT8, (3, 1, 1, 64), rows)
    np.testing.assert_array_equal(weights.values()[:, 0, 0], rows.astype(np.int8), strict=True)
    assert gap == 3 or weights.nbytes == 3 * 64 // 4 + 3 * 8


def test_a_code_must_give_values_of_its_format():
    weights = Weights.coded(INT8, (1, 1, 1, 2), np.int16([[100, 200]]))
    with pytest.raises(ModelError, match="not all of their Format"):
        weights.values()


def test_equal_weights_take_no_bytes_but_a_file_cannot_claim_any_number():
    def reloaded(depth):
        ones = Weights.coded(INT8, (2, 1, 1, depth), np.ones((2, depth), np.int16))
        assert ones.nbytes == 2 * 8
        b = NumberSketch()
        model = b.build(b.raw(ops.Conv(ones, None), b.input((depth,))))
        return network_from_bytes(network_bytes(network_of(model)))

    assert reloaded(100).graph.nodes[0].operation.weights.values().sum() == 200
    with pytest.raises(ModelError, match=r"past the limit of .* weights"):
        reloaded(2**20)
