import pytest

from popcnn.graph import operations as ops
from tests.support import Case, assert_close
from tests.support.number_cases import NumberSketch

FOCUS = [(0, 0), (1, 0), (0, 1), (1, 1)]


def slices(b, x, corners):
    """As YOLOX writes it: `x[:, row::2, column::2]` for each corner, joined."""
    channels, height, width = x.shape
    shape, strides = (channels, height // 2, width // 2), (height * width, 2 * width, 2)
    moves = [ops.Rearrange(shape, shape, strides, row * width + column) for row, column in corners]
    return b.concatenate(*(b.raw(move, x) for move in moves))


def steps_checked(model, tolerance):
    engine, (inputs,) = model.compile("cpu", 1), Case(model).floats(2)
    assert_close(engine(inputs), model.compile("reference")(inputs), tolerance=tolerance)
    return [step for stage in engine.summary().stages for step in stage.steps]


def test_four_slices_and_a_convolution_are_one_stage():
    b = NumberSketch()
    x = slices(b, b.input((3, 10, 14)), FOCUS)
    model = b.build(b.floats(x, 7, (3, 2), padding=(1, 0, 2, 1)))
    assert steps_checked(model, 2e-6) == ["conv6x4"]


@pytest.mark.parametrize("block", [2, 3])
def test_int8_sums_stay_exact(block):
    b = NumberSketch()
    view, shape = (2, 5, block, 7, block), (2 * block**2, 5, 7)
    x = b.quantize(b.input((2, 5 * block, 7 * block)))
    x = b.raw(ops.Rearrange.transposing(view, (2, 4, 0, 1, 3), shape), x)
    assert steps_checked(b.build(b.sums(x, 7)), 0) == ["quantize", f"conv{3 * block}x{3 * block}"]


@pytest.mark.parametrize("corners", [FOCUS[:3], [*FOCUS[:3], FOCUS[0]], FOCUS + FOCUS[:1]])
def test_other_slices_stay(corners):
    b = NumberSketch()
    model = b.build(b.floats(slices(b, b.input((3, 10, 14)), corners), 7))
    assert steps_checked(model, 5e-6)[-1] == "conv3x3"


def test_a_reshape_stays():
    b = NumberSketch()
    model = b.build(b.floats(b.reshape(b.input((3, 10, 14)), (12, 5, 7)), 7))
    assert steps_checked(model, 5e-6) == ["rearrange", "conv3x3"]
