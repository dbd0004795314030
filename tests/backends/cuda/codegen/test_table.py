import pytest

from popcnn.backends.cuda.codegen.table import KERNELS
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support.hand_made import Sketch
from tests.support.number_cases import NumberSketch

# In the table's order: a builder, the pixels' channels, a layer on them, and its kernel's name.
ROWS = [
    (Sketch, 3, lambda b, x: b.conv(b.sign(x), 8), "mma b1"),
    (Sketch, 4, lambda b, x: b.conv(x, 8), "mma u8"),
    (Sketch, 3, lambda b, x: b.conv(x, 8), "mma u8"),
    (Sketch, 3, lambda b, x: b.conv(b.relu(x), 8), "mma bf16x3"),
    (NumberSketch, 3, lambda b, x: b.sums(b.quantize(x), 3, groups=3), "depthwise u8"),
    (NumberSketch, 3, lambda b, x: b.sums(b.quantize(x), 8), "mma u8"),
    (NumberSketch, 3, lambda b, x: b.floats(x, 3, groups=3), "depthwise f32"),
    (NumberSketch, 3, lambda b, x: b.floats(x, 8), "mma f16x2"),
    (NumberSketch, 5, lambda b, x: b.floats(x, 8), "mma f16x2"),
]


@pytest.mark.parametrize(("row", "case"), [*zip(KERNELS, ROWS, strict=True)])
def test_each_row_gets_its_layers(row, case):
    builder, channels, layer, name = case
    b = builder()
    model = b.build(layer(b, b.input((channels, 6, 6)))).with_preprocessing()
    launch_plan = launch_plan_of(network_of(model).pixel_graph)
    assert launch_plan.plan.stages[-1].conv.kernel is row
    assert name in launch_plan.choices()[-1].kernel
    assert bool(launch_plan.placement.staged) == bool(row.staged_as)
