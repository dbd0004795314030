"""The kernel for a float stem and its pool, against the reference: emulated and on a GPU."""

import numpy as np
import pytest

from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.reference import evaluate
from popcnn.runtime.model import network_of
from tests.backends.cuda.emulation import Emulation
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support.cases import Case
from tests.support.compare import assert_close
from tests.support.number_cases import NumberSketch

# The input's shape; the filters' count, size, stride and padding; and whether it runs in fp16.
STEMS = [
    ((3, 20, 36), 40, (7, 7), 2, 3, False),
    ((1, 10, 62), 70, (3, 5), (1, 2), (1, 0, 1, 1), False),
    ((4, 14, 6), 9, (4, 3), (3, 1), (0, 1, 0, 1), True),
]


def stem(shape, filters, size, stride, padding):
    b = NumberSketch()
    weights = b.random.normal(size=(filters, shape[0], *size))
    sums = b.conv(
        b.input(shape), weights, b.random.normal(size=filters), stride=stride, padding=padding
    )
    pooled = b.max_pool(b.leaky_relu(sums), 3, stride=2, padding=1)
    mean, scale = np.linspace(101.3, 127.9, shape[0]), np.linspace(1 / 57, 1 / 63, shape[0])
    return b.build(pooled).with_preprocessing(mean=mean, scale=scale)


@pytest.mark.usefixtures("cxx_compiler")
@pytest.mark.parametrize("case", STEMS)
def test_an_emulated_stem_is_close_to_the_reference(case):
    *layer, fp16 = case
    model = stem(*layer)
    graph, pixels = network_of(model).pixel_graph, Case(model).pixels(3)
    launch_plan = launch_plan_of(graph, Target(90, 2, 200_000, Path.WGMMA, fp16=fp16))
    (expected,) = evaluate(graph, [pixels])
    output = np.full_like(expected, 77)
    Emulation(launch_plan, [Schedule.THROUGHPUT]).run(Schedule.THROUGHPUT, [pixels], [output])
    assert [launch.kernel for launch in launch_plan.launches(3)] == ["merged0"]
    assert_close(output, expected, tolerance=2e-3 if fp16 else 2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("case", STEMS)
def test_a_stem_is_close_to_the_reference_on_a_gpu(case, monkeypatch):
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", "throughput")
    *layer, fp16 = case
    model = stem(*layer)
    engine = model.compile("cuda", precision="fp16" if fp16 else "float32")
    for pixels in map(Case(model).pixels, (1, 1001)):
        expected = model.compile("reference")(pixels)
        assert_close(engine(pixels), expected, tolerance=2e-3 if fp16 else 5e-6)
