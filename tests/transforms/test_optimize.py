from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from benchmarks import darknet
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import BINARY
from popcnn.plan.fusion import make_plan
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import (
    PASSES,
    bound_truncation,
    drop_identities,
    flatten_input,
    optimize,
    pool_last,
)
from popcnn.transforms.ranges import magnitudes
from popcnn.transforms.thresholds import fold_into_threshold
from tests.support import EXACT_CASES, FLOAT_CASES, Case
from tests.support.every_case import EVERY_CASE, graphs_and_inputs
from tests.support.hand_made import Sketch
from tests.support.number_cases import NumberSketch
from tests.transforms.comparing import assert_same_outputs, operations, optimized_kinds, run
from tests.transforms.recognize.plain import Plain

CASES = EVERY_CASE | FLOAT_CASES | EXACT_CASES


@pytest.mark.parametrize("name", CASES)
def test_the_passes_keep_the_outputs_and_no_value_exceeds_its_magnitude(name):
    for graph, inputs in graphs_and_inputs(CASES[name]()):
        layers, bounds = tuple(graph.producers), magnitudes(graph)
        values = dict(zip(layers, run(replace(graph, outputs=layers), inputs), strict=True))
        for layer in layers:
            assert bounds[layer] == np.inf or np.abs(values[layer]).max() <= bounds[layer]
        # Each alone, and all together. A pass that finds nothing to do gives the graph itself.
        for rewritten in {apply(graph) for apply in {*PASSES, optimize}} - {graph}:
            for layer, actual in zip(graph.outputs, run(rewritten, inputs), strict=True):
                np.testing.assert_array_equal(actual, values[layer], strict=True)


def test_a_shortcut_from_pixels_is_narrow_and_one_from_floats_is_not():
    b = Sketch()
    sums = b.binary_conv(b.input((3, 7, 7)), np.ones((1, 3, 7, 7)))
    network = network_of(b.finish(b.truncate(sums, name="shortcut")))
    narrow = bound_truncation(network.pixel_graph)
    assert narrow.types["shortcut"].narrowest_dtype == np.int16
    assert run(narrow, [np.zeros((1, 7, 7, 3), np.uint8)])[0].item() == -2 * 147
    assert bound_truncation(network.graph).types["shortcut"].narrowest_dtype == np.int32


def test_a_threshold_climbs_a_chain_of_pools_but_not_past_an_output():
    b = Sketch()
    once = b.max_pool(b.conv(b.stem(), 4), 2)
    bits = b.sign(b.max_pool(once, 2))
    climbed = pool_last(network_of(b.build(bits)).graph)
    assert operations(climbed).endswith("Conv Threshold MaxPool MaxPool")
    stopped = pool_last(network_of(b.build(bits, once)).graph)
    assert operations(stopped).endswith("Conv MaxPool Threshold MaxPool")


def test_an_input_for_a_dense_layer_is_read_as_a_vector():
    b = Sketch()
    case = Case(b.finish(b.dense(b.sign(b.input((3, 4, 5)), [0, 0.5, -1]), 7)))
    for graph, inputs in graphs_and_inputs(case):
        flat = flatten_input(fold_into_threshold(graph))
        assert [source.shape for source in flat.inputs.values()] == [(60,)]
        assert_same_outputs(graph, flat, inputs)


def lone_stages(graph):
    return [stage.values for stage in make_plan(graph).stages if not stage.conv]


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_an_activation_after_a_pool_joins_the_convolution(activation):
    b = NumberSketch()
    case = Case(b.finish(getattr(b, activation)(b.max_pool(b.floats(b.stem(), 6), 2))))
    for graph, inputs in graphs_and_inputs(case):
        assert lone_stages(graph)
        assert not lone_stages(optimize(graph))
        assert_same_outputs(graph, optimize(graph), inputs)


def test_an_activation_that_falls_stays_after_its_pool():
    b = NumberSketch()
    graph = network_of(b.finish(b.leaky_relu(b.max_pool(b.stem(2), 2), [0.1, -0.1]))).graph
    assert operations(optimize(graph)).endswith("MaxPool Leaky")


def test_floats_that_may_be_nan_are_rounded_after_their_pool():
    b = NumberSketch()
    network = network_of(b.finish(b.quantize(b.max_pool(b.stem(), 2))))
    assert operations(optimize(network.graph)).endswith("MaxPool Quantize")
    assert operations(optimize(network.pixel_graph)).endswith("Quantize MaxPool")


def test_layers_that_change_nothing_are_read_past():
    b = NumberSketch()
    x = b.stem(8)
    same = b.upsample(b.concatenate(b.slice(b.max_pool(b.mean_pool(x, 1), 1), 0, 8)), 1)
    changed = b.max_pool(same, 1, stride=2), b.max_pool(same, 3, stride=1, padding=1)
    case = Case(b.finish(same, *changed))
    for graph, inputs in graphs_and_inputs(case):
        assert operations(drop_identities(graph)).endswith("Leaky Upsample MaxPool MaxPool")
        assert_same_outputs(graph, drop_identities(graph), inputs)


def test_work_on_a_concatenation_joins_the_stages_of_its_parts():
    b = NumberSketch()
    x = b.stem(5, (8, 10))
    joined = b.concatenate(x, b.floats(x, 7))
    normed = b.affine(joined, b.random.normal(size=12), b.random.normal(size=12))
    case = Case(b.finish(b.max_pool(b.mish(b.leaky_relu(normed, np.arange(12))), 2), joined))
    for graph, inputs in graphs_and_inputs(case):
        assert lone_stages(graph)
        assert not lone_stages(optimize(graph))
        assert_same_outputs(graph, optimize(graph), inputs)


def test_a_pool_that_cannot_fuse_stays_one_stage():
    b = NumberSketch()
    x = b.stem(5, (8, 10))
    graph = network_of(b.finish(b.max_pool(b.concatenate(x, b.floats(x, 7)), 3, stride=2))).graph
    assert len(lone_stages(optimize(graph))) == 1


@pytest.mark.parametrize(("name", "lone"), [("yolov4-tiny", []), ("tiny-yolo_xnor", [BINARY])])
def test_darknet_networks_fuse_all_but_overlapping_pools(shared, name, lone):
    model = darknet.seeded(darknet.shared_cfg(shared, name), input_shape=(3, 64, 64))
    stages = make_plan(optimize(network_of(model).pixel_graph)).stages
    assert [s.domain.format for s in stages if not (s.conv or s.standalone)] == lone
    assert all(s.direct_threshold for s in stages[:6] if name.endswith("xnor"))


@pytest.mark.parametrize(("scale", "last"), [([1, 2], ops.MaxPool), ([1, -2], ops.Affine)])
def test_only_a_rising_scale_moves_before_a_max_pool(scale, last):
    g = Plain((2, 4, 4))
    assert optimized_kinds(g.graph(g.affine(g.max_pool("x"), scale)))[-1] is last


def test_arithmetic_on_bounded_values_is_bounded_unless_it_divides_by_them():
    g = Plain((2, 4, 4))
    x = g.apply(ops.AsFloat(), g.apply(ops.Quantize(1.0, 0), "x"))
    bounded = g.where(
        g.above(x, 3), g.subtract(x, g.constant("divide", x, 0.5)), g.activation("round", x)
    )
    padded, quotient = g.pad(bounded, -9000), g.constant("divide", x, 1, first=True)
    bounds = magnitudes(g.graph(padded, quotient))
    assert 3 * 255 <= bounds[bounded] < 4 * 255
    assert 9000 <= bounds[padded] < 9999
    assert bounds[quotient] == np.inf


def merged_count(b, *outputs):
    """How many rescalings are left. The input reaches every byte."""
    graph = network_of(b.build(*outputs)).graph
    x = np.float32(np.linspace(-3, 4, 600).repeat(2).reshape(-1, 2))
    return optimized_kinds(graph, x).count(ops.Rescale)


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        (([70, -9], [5, 999], 3, -200, 900), (1, 6, 2, -10, 150), 1),
        (([70, -9], [5, 999], 0, -200, 900), (8, -3, 1, -5000, 2000), 1),
        ((1, 0, 0, 100, 200), (1, 0, 0, 0, 50), 1),
        ((3, 0, 1), (2,), 2),
        ((3, 0, 0, 9, 99), (-1,), 2),
        ((3, 0, 0, 9, 99), (1, [1, 2]), 2),
        ((2**20,), (2**20, 0, 20), 2),
        ((2**30, 0, 32), (1, 2**30, 2), 2),
        ((2**30, -(2**37), 32), (1, 0, 32), 2),
    ],
)
def test_rescalings_merge_only_where_one_step_is_exact(first, second, left):
    b = NumberSketch()
    assert merged_count(b, b.rescale(b.rescale(b.quantize(b.input((2,))), *first), *second)) == left


def test_a_rescaling_that_others_see_stays():
    b = NumberSketch()
    first = b.rescale(b.quantize(b.input((2,))), 3)
    assert merged_count(b, first, b.rescale(first, 2)) == 2


@pytest.mark.parametrize(("mean", "keeps_floats"), [(128, False), ([128, 127], True)])
def test_a_rescaling_reads_pixels_if_the_quantizer_gives_them_back(mean, keeps_floats):
    b = NumberSketch()
    model = b.build(b.rescale(b.raw(ops.Quantize(64.0, 128), b.input((2, 1, 1))), 3))
    graph = network_of(model.with_preprocessing(mean=mean, scale=1 / 64)).pixel_graph
    pixels = np.arange(256, dtype=np.uint8).reshape(-1, 1, 1, 2)
    assert (ops.Quantize in optimized_kinds(graph, pixels)) == keeps_floats


@pytest.mark.parametrize("block", ["pool relu", "norm sign conv", "conv concatenate relu"])
def test_a_pass_builds_the_graph_once_however_many_edits_it_makes(block):
    b = Sketch()
    steps = {
        "pool": lambda x: b.max_pool(b.affine(x, -1), 3, stride=1, padding=1),
        "relu": b.relu,
        "norm": b.mixed_affine,
        "sign": b.sign,
        "conv": lambda x: b.binary_conv(x, np.ones((4, x.shape[0], 1, 1))),
        "concatenate": lambda x: b.concatenate(x, x),
    }
    x = b.input((4, 3, 3))
    for step in block.split() * 40:
        x = steps[step](x)
    graph = network_of(b.build(x)).graph
    with mock.patch.object(
        Graph, "__post_init__", autospec=True, side_effect=Graph.__post_init__
    ) as built:
        optimize(graph)
    assert 1 <= built.call_count <= len(PASSES)


@pytest.mark.parametrize("factors", [None, (0.5, 1, 2), (1, -1, 1)])
@pytest.mark.parametrize(
    ("low", "high", "zero", "saturates"),
    [
        (0, None, 0, True),
        (0, 13, 0, True),
        (0, 2, 0, False),
        (0, None, 1, False),
        (-5, 9, 99, True),
    ],
)
def test_a_clip_is_dropped_only_where_the_quantizer_saturates(low, high, zero, saturates, factors):
    b = NumberSketch()
    x = b.raw(ops.Clip(low, high), b.input((3, 1, 9)))
    x = b.raw(ops.WithConstant("multiply", np.float32(factors)), x) if factors else x
    graph = network_of(b.build(b.sums(b.quantize(x, zero), 2, 1))).graph
    optimized = optimize(graph)
    is_dropped = not any(isinstance(node.operation, ops.Clip) for node in optimized.nodes)
    assert is_dropped == (saturates and factors != (1, -1, 1))
    inputs = [
        np.tile(np.float32([-np.inf, -9, -0.02, 0, 0.02, 3, 99, np.inf, np.nan]), (1, 3, 1, 1))
    ]
    np.testing.assert_equal(run(optimized, inputs), run(graph, inputs))
