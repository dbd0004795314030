import functools

import numpy as np
import pytest

from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY
from popcnn.transforms.recognize import recognize
from tests.transforms.recognize.plain import (
    Plain,
    assert_same_answers,
    precisions,
    recognized,
    stages,
)

INT8 = "int8 x int8"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("signed", [False, True])
def test_two_to_eight_bits_get_their_formats_and_keep_their_ties(bits, signed):
    g, half = Plain((3, 8, 8)), 2 ** (bits - 1)
    limits = (-half, half - 1) if signed else (0, 2 * half - 1)
    sums = g.conv(g.quantize("x", 0.5, *limits), 4, weights=(-half, half - 1), scale=2 / half)
    x = g.max_pool(g.quantize(g.clip(sums, 0.0, None), 2, *limits))
    graph = recognized(g.graph(g.linear(x, 3, weights=(-127, 127))))
    assert precisions(graph) == [f"uint{bits} x int{bits}" if bits <= 4 else INT8, INT8]
    assert len(stages(graph)) == 3


@pytest.mark.parametrize("step", [6, 10, 14, 1.2])
def test_ties_of_integer_sums_fall_as_the_sources_own_division_has_them(step):
    g = Plain((1,))
    sums = g.linear(g.quantize("x", 1, 0, 255), 64, weights=(1, 1), scale=np.arange(1, 65))
    graph = g.graph(g.quantize(g.affine(g.affine(sums, 0.1), 10), step, 0, 255))
    assert_same_answers(recognize(graph), graph, np.arange(256, dtype=np.float32)[:, None])


def test_after_sums_that_round_a_norm_and_a_quantizer_are_one_scaling():
    g = Plain((3, 6, 6))
    sums = g.conv(g.quantize("x", 0.25, -128, 127), 4, weights=(-127, 127), scale=0.013)
    x = g.quantize(g.clip(g.norm(sums, 8), 0.0, None), 0.3, -128, 127, zero=-128)
    graph = recognized(g.graph(g.conv(x, 2, weights=(-127, 127))), 1e-6)
    assert stages(graph)[1].steps == ("conv3x3", "affine", "quantize")


def test_uint8_passes_pools_and_data_movement_and_a_repeated_quantizer_costs_nothing():
    g = Plain((4, 4, 4))
    again = functools.partial(g.quantize, step=0.5, low=0, high=255, zero=100)
    first, second = (again(g.conv(again("x"), 4, weights=(-3, 3))) for _ in range(2))
    wide = again(g.apply(ops.Upsample((2, 2)), again(g.max_pool(first))))
    joined = again(g.apply(ops.Slice(1, 7), g.apply(ops.Concatenate(), wide, second)))
    graph = recognized(g.graph(g.conv(joined, 2, weights=(-3, 3))))
    assert [stage.steps.count("quantize") for stage in stages(graph)] == [1, 1, 1, 0]
    assert precisions(graph) == [INT8] * 3


def test_parts_with_other_steps_are_requantised_in_their_own_stages():
    g = Plain((4, 4, 4))
    x = g.quantize("x", 0.5, -8, 7)
    parts = (g.quantize(g.conv(x, 4, weights=(-3, 3)), step, -128, 127) for step in (0.75, 1.5))
    joined = g.quantize(g.apply(ops.Concatenate(), *parts), 1.25, -128, 127)
    graph = recognized(g.graph(g.conv(joined, 2, weights=(-3, 3))))
    assert [stage.precision for stage in stages(graph)] == ["-", *["uint4 x int3"] * 2, INT8]


def test_a_shortcut_waits_as_uint8():
    g = Plain((4, 4, 4))
    x = g.quantize(g.conv(g.quantize("x", 0.5, -8, 7), 4, weights=(-3, 3)), 0.75, 0, 255, zero=9)
    total = g.add(g.quantize(g.conv(x, 4, weights=(-3, 3)), 3, -128, 127), x)
    graph = recognized(g.graph(g.quantize(total, 1.5, 0, 255)))
    assert [stage.steps[-1] for stage in stages(graph)] == ["quantize", "quantize", "normalize"]


@pytest.mark.parametrize("limits", [(-128, 127), (-127, 128), (0, 255), (-200, 55), (-255, 0)])
def test_weights_with_a_zero_point_of_their_own_stay_exact(limits):
    g = Plain((600,))
    graph = recognized(g.graph(g.linear(g.quantize("x", 0.25, -8, 7), 3, weights=limits)))
    assert set(precisions(graph)) == {INT8}


def test_binary_input_meets_wider_weights_and_wider_input_meets_binary_weights():
    g = Plain((4, 5, 5))
    sums = g.conv(g.pad(g.sign("x"), 1), 4, pad=0, weights=(-7, 7))
    graph = recognized(g.graph(g.conv(g.quantize(sums, 4, -8, 7), 8)))
    assert precisions(graph) == ["uint1 x int4", "uint4 x bits"]
    assert sum(ops.is_conv(node.operation, BINARY) for node in graph.nodes) == 1


@pytest.mark.parametrize("even", [True, False])
def test_a_sum_of_comparisons_is_one_rounding_where_its_thresholds_are_even(even):
    g = Plain((4, 6, 6))
    sums = g.affine(g.conv(g.quantize("x", 0.25, -8, 7), 5, weights=(-3, 3)), [1, -1, 2, 0, 0.3])
    start, gap = g.uniform(sums, -20, 0), g.uniform(sums, 0.1, 3)
    thresholds = (start + gap * (n if even else n * n) for n in range(15))
    count = functools.reduce(g.add, (g.at_least(sums, levels) for levels in thresholds))
    graph = recognized(g.graph(g.conv(g.affine(count, 0.5, -2), 2, weights=(-3, 3))))
    assert precisions(graph) == ["uint4 x int3"] * 2
    counting = () if even else ("multithreshold",)
    assert stages(graph)[1].steps == ("conv3x3", "affine", *counting, "quantize")


def test_a_quantizer_written_with_where_and_a_straight_through_rounding():
    g = Plain((4, 3, 3))
    steps = g.constant("divide", "x", 0.5)
    steps = g.where(g.above(steps, 3), 3, steps)
    steps = g.where(g.constant("less", steps, -2), -2, steps)
    x = g.add(g.subtract(g.activation("round", steps), steps), steps)
    assert precisions(recognized(g.graph(g.conv(x, 2, weights=(-3, 3))))) == ["uint3 x int3"]


@pytest.mark.parametrize("limits", [(-256, 255), (-1000, 3), (0, 65535)])
def test_more_than_256_levels_stay_floats(limits):
    g = Plain((4, 3, 3))
    graph = g.graph(g.conv(g.quantize("x", 2**-10, *limits), 2, weights=(-3, 3)))
    assert precisions(recognized(graph)) == ["float32 x float32"]
