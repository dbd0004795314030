"""The kernels for float stems, against the reference: emulated and on a GPU."""

import numpy as np
import pytest

from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.runtime.compiler import compile_cubin
from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.runtime.model import network_of
from tests.backends.cuda.emulation import Emulation
from tests.backends.cuda.launch_plans import launch_plan_of
from tests.support.cases import Case
from tests.support.compare import assert_close
from tests.support.number_cases import NumberSketch


def pool(b, x):
    return b.max_pool(b.leaky_relu(x), 3, stride=2, padding=1)


def separable(stride, padding, filters):
    def layers(b, x):
        # Past the last channel, and outside the map, a logarithm is not finite.
        x = b.depthwise(b.raw(ops.Activation("log"), b.sigmoid(x)), stride=stride, padding=padding)
        return b.leaky_relu(b.floats(b.sigmoid(x), filters, size=1))

    return layers


# The input's shape; the filters' count, size, stride and padding; what follows; whether in fp16.
STEMS = [
    ((3, 20, 36), 40, (7, 7), 2, 3, pool, False),
    ((1, 10, 62), 70, (3, 5), (1, 2), (1, 0, 1, 1), pool, False),
    ((4, 14, 6), 9, (4, 3), (3, 1), (0, 1, 0, 1), pool, True),
    ((3, 66, 36), 16, (3, 3), 2, (0, 0, 1, 1), separable(2, (0, 0, 1, 1), 40), False),
    ((3, 33, 34), 27, (3, 3), 2, 1, separable(1, 1, 16), False),
    ((1, 9, 30), 10, (5, 4), (1, 2), (2, 1, 0, 3), separable(1, (2, 0, 0, 2), 64), True),
    ((4, 13, 9), 32, (2, 2), (2, 1), 0, separable(2, 1, 5), True),
]


def stem(shape, filters, size, stride, padding, following):
    b = NumberSketch()
    weights = b.random.normal(size=(filters, shape[0], *size))
    sums = b.conv(
        b.input(shape), weights, b.random.normal(size=filters), stride=stride, padding=padding
    )
    mean, scale = np.linspace(101.3, 127.9, shape[0]), np.linspace(1 / 57, 1 / 63, shape[0])
    return b.build(following(b, sums)).with_preprocessing(mean=mean, scale=scale)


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


@pytest.mark.parametrize("case", STEMS[2:4])
def test_a_stem_compiles_with_its_own_headers_alone(case):
    launch_plan = launch_plan_of(network_of(stem(*case[:-1])).pixel_graph)
    source = launch_plan.write_units(Schedule.THROUGHPUT)[-1]
    assert "KERNEL(merged0" in source
    assert compile_cubin(source, launch_plan.target).startswith(b"\x7fELF")


def test_a_map_that_another_layer_reads_is_no_part_of_a_stem():
    def with_shortcut(b, x):
        return b.add(b.floats(b.depthwise(x), 16, size=1), x)

    model = stem((3, 20, 20), 16, (3, 3), 2, 1, with_shortcut)
    assert not launch_plan_of(network_of(model).pixel_graph).placement.merged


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
