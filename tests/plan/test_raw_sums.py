import numpy as np
import pytest

import popcnn
from popcnn.graph.operations import Conv, Threshold
from popcnn.graph.tensor import FLOAT32, Format, TensorType
from popcnn.plan import raw_sums
from popcnn.plan.fusion import make_plan
from popcnn.plan.raw_sums import border_classes
from popcnn.runtime.model import network_of
from tests.support import Case
from tests.support.hand_made import Sketch


@pytest.mark.parametrize("index", [0, 1], ids=["pixels", "bits"])
@pytest.mark.parametrize("options", [{}, {"size": 5, "stride": 2}, {"padding": (0, 2, 1, 0)}])
def test_tables_turn_raw_sums_into_the_references_values(index, options):
    b = Sketch()
    first = b.bits(b.conv(b.input((3, 9, 12)), 33, **options))
    case = Case(b.finish(b.bits(b.conv(first, 20, **options)), mean=[125, 123, 114]))
    pixels = case.pixels(4)
    trace = case.model.compile("reference").trace(pixels)
    stage = make_plan(network_of(case.model).pixel_graph).stages[index]
    conv, threshold = stage.conv, stage.direct_threshold

    stored = (trace[first.name] + 1) / 2 if index else pixels.transpose(0, 3, 1, 2)
    result = TensorType(FLOAT32, stage.domain.shape)
    raw = Conv(conv.weights, conv.window).evaluate([stored], result)
    axes = zip(border_classes(conv), result.extent, strict=True)
    classes = np.ix_(*([axis.class_of(p) for p in range(length)] for axis, length in axes))

    def spread(table):
        return table[classes].transpose(2, 0, 1)

    if index:
        sums = 2 * raw - spread(raw_sums.weight_totals(conv))
    else:
        sums = (raw - spread(raw_sums.pixel_centres(conv))) / 64
    np.testing.assert_array_equal(sums, trace[conv.name])
    assert np.abs(raw).max() <= raw_sums.raw_reach(conv)
    levels = spread(raw_sums.raw_levels(conv, threshold.operation))
    np.testing.assert_array_equal(raw >= levels, trace[threshold.name] > 0)


def test_integer_levels_give_the_same_bits():
    threshold = Threshold(np.float32([-np.inf, -300.5, -0.5, 0, 0.5, 300, 300.5, 1e30, np.inf]))
    levels = raw_sums.integer_levels(threshold, TensorType(Format.symmetric(300), (9,)))
    x = np.arange(-300, 301)[:, None]
    np.testing.assert_array_equal(x >= levels, x >= threshold.levels)


def test_a_mean_whose_total_would_overflow():
    b = popcnn.Builder()
    model = b.build(b.binary_dense(b.input((1, 2, 2)), np.ones((1, 4))))
    engine = model.with_preprocessing(mean=2.0**127, scale=2.0**-120).compile("cpu")
    assert engine(np.zeros((1, 2, 2, 1), np.uint8)).tolist() == [[-512]]
