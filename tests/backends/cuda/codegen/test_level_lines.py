import numpy as np
import pytest

from popcnn.backends.cuda.codegen.level_lines import fit_lines
from popcnn.graph import operations as ops
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support.few_bits import FewBitSketch

CHANNELS = 200


def fitted(activations, steps):
    """The lines for `steps(b, sums)`, or None; every reachable sum; and the reference's levels."""
    b = FewBitSketch("2", activations)
    sums = b.sums(b.levels(b.input((16, 3, 3))), CHANNELS)
    graph = network_of(b.build(steps(b, sums))).graph
    x = np.arange(-graph.types[sums.name].bound, graph.types[sums.name].bound + 1)
    levels = x = np.float32(x[:, None]).repeat(CHANNELS, 1)
    with np.errstate(all="ignore"):
        for node in graph.nodes[2:]:
            levels = node.operation.evaluate([levels], TensorType(FLOAT32, (CHANNELS,)))
    plan = launch_plan_of(graph).plan
    return fit_lines(plan.stages[-1], plan.types).get(graph.outputs[0]), x, levels


def normed(b, sums):
    """Channels that rise, fall, stay flat, jump, or have levels out of reach."""
    scales = b.random.normal(size=CHANNELS) * np.resize([0.02, 0.3, 0, 50, 1e-4], CHANNELS)
    x = b.affine(sums, scales, b.random.normal(size=CHANNELS))
    return b.levels(x if b.zero else b.relu(x))


def counted(b, sums):
    starts, spacings = b.random.uniform((-90, 0), (90, 40), (CHANNELS, 2)).T
    thresholds = np.float32(starts + np.arange(b.high)[:, None] * spacings)
    return b.raw(ops.Quantize(1.0, 0, b.high), b.raw(ops.MultiThreshold(thresholds), sums))


@pytest.mark.parametrize("steps", [normed, counted])
@pytest.mark.parametrize("activations", ["1", "t", "2", "3signed", "4"])
def test_lines_give_the_levels_of_every_sum(activations, steps):
    lines, x, levels = fitted(activations, steps)
    on_top = np.rint(np.float32(x * np.float64(lines.slopes) + lines.offsets)).clip(0, lines.limit)
    bits = FewBitSketch("2", activations).high.bit_length()
    np.testing.assert_array_equal(on_top.astype(int) >> (8 - bits), levels)


def test_channels_of_one_scale_share_a_slope():
    lines, *_ = fitted("3", lambda b, x: b.levels(b.affine(x, 0.013, b.random.random(CHANNELS))))
    assert np.ptp(lines.slopes) == 0


@pytest.mark.parametrize(
    "steps",
    [
        lambda b, x: b.raw(ops.Quantize(1.0, 0, 3), b.affine(x, 1 / 8)),  # ties go to even
        lambda b, x: b.levels(b.affine(b.affine(x, 1e38), 0, 1)),  # large sums give NaN
        lambda b, x: b.levels(b.raw(ops.Activation("abs"), b.affine(x, 0.01))),
    ],
)
def test_other_staircases_get_no_line(steps):
    assert fitted("2", steps)[0] is None
