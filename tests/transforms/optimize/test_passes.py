from dataclasses import replace

import numpy as np
import pytest

import popcnn
from popcnn.backends.reference import evaluate
from popcnn.graph.tensor import BINARY, FLOAT32
from popcnn.plan.fusion import make_plan
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import PASSES, optimize
from popcnn.transforms.optimize.bound_truncation import bound_truncation
from popcnn.transforms.optimize.drop_identities import drop_identities
from popcnn.transforms.optimize.drop_unused import drop_unused
from popcnn.transforms.optimize.flatten_input import flatten_input
from popcnn.transforms.optimize.fold_into_threshold import fold_into_threshold
from popcnn.transforms.optimize.magnitudes import magnitudes
from popcnn.transforms.optimize.pool_last import pool_last
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, Case, darknet
from tests.support.every_case import EVERY_CASE, graphs_and_inputs
from tests.support.hand_made import Sketch
from tests.support.number_cases import NumberSketch

CASES = EVERY_CASE | FLOAT_CASES | EXACT_CASES


def run(graph, inputs):
    """Rewrites may read an input as a vector, in memory order."""
    sources = graph.inputs.values()
    shaped = [
        x.reshape(len(x), -1) if len(source.shape) == 1 else x
        for x, source in zip(inputs, sources, strict=True)
    ]
    return evaluate(graph, shaped)


def assert_same_outputs(graph, rewritten, inputs):
    for actual, expected in zip(run(rewritten, inputs), run(graph, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def operations(graph):
    return " ".join(type(node.operation).__name__ for node in graph.nodes)


@pytest.mark.parametrize("name", CASES)
def test_each_pass_and_all_together_keep_the_outputs(name):
    for graph, inputs in graphs_and_inputs(CASES[name]()):
        for rewrite in (*dict.fromkeys(PASSES), optimize):
            assert_same_outputs(graph, rewrite(graph), inputs)


@pytest.mark.parametrize("name", CASES)
def test_no_value_exceeds_its_magnitude(name):
    for graph, inputs in graphs_and_inputs(CASES[name]()):
        traced, bounds = replace(graph, outputs=tuple(graph.producers)), magnitudes(graph)
        for layer, values in zip(traced.outputs, run(traced, inputs), strict=True):
            assert bounds[layer] == np.inf or np.abs(values).max() <= bounds[layer]


def test_unused_layers_are_dropped():
    b = Sketch()
    x = b.stem()
    b.bits(b.conv(x, 4))
    assert operations(drop_unused(network_of(b.build(x)).graph)) == "Conv Threshold"


def test_a_shortcut_from_pixels_is_narrow_and_one_from_floats_is_not():
    b = Sketch()
    sums = b.binary_conv(b.input((3, 7, 7)), np.ones((1, 3, 7, 7)))
    network = network_of(b.finish(b.truncate(sums, name="shortcut")))
    narrow = bound_truncation(network.pixel_graph)
    assert narrow.types["shortcut"].narrowest_dtype == np.int16
    assert run(narrow, [np.zeros((1, 7, 7, 3), np.uint8)])[0].item() == -2 * 147
    assert bound_truncation(network.graph).types["shortcut"].narrowest_dtype == np.int32


def test_a_folded_norm_gives_the_same_bit_for_every_reachable_sum():
    fan_in, channels, random = 200, 3000, np.random.default_rng(0)
    # Biases that put the boundary within rounding of an integer, where algebra is off by one.
    scales = random.normal(size=channels).astype(np.float32)
    biases = -scales * random.integers(-fan_in, fan_in + 1, channels) + np.float32(0.1)
    scales[:3], biases[:3] = 0, (0, 0.1, 1)
    b = popcnn.Builder()
    sums = b.binary_dense(b.sign(b.input((fan_in,))), np.ones((channels, fan_in)))
    graph = network_of(b.build(b.sign(b.affine(sums, scales, biases), 0.1))).graph
    folded = fold_into_threshold(graph)
    assert operations(folded) == "Threshold Conv Threshold"
    assert_same_outputs(graph, folded, [np.tri(fan_in + 1, fan_in, -1, np.float32) - 0.5])


def test_a_norm_of_floats_folds_to_the_last_bit():
    b, random = popcnn.Builder(), np.random.default_rng(0)
    scaled = b.affine(b.input((500,)), random.uniform(0.01, 3, 500), random.normal(size=500))
    graph = network_of(b.build(b.sign(scaled, random.normal(size=500)))).graph
    folded = fold_into_threshold(graph)
    assert operations(folded) == "Threshold"
    levels = folded.nodes[0].operation.levels
    odd = [np.full_like(levels, value) for value in (np.nan, np.inf, -np.inf)]
    assert_same_outputs(graph, folded, [np.stack([levels, np.nextafter(levels, -np.inf), *odd])])


@pytest.mark.parametrize("scale", [0, -1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rewrites_keep_what_infinities_and_nan_give(scale, value):
    b = Sketch()
    x = b.input((2, 4, 4))
    first, second = b.sign(b.affine(x, scale, 1)), b.sign(b.max_pool(x, 2))
    graph = network_of(b.build(b.conv(first, 3), second)).graph
    floats = np.ones((1, 2, 4, 4), np.float32)
    floats[0, 0, 1, 1] = value
    assert_same_outputs(graph, optimize(graph), [floats])


@pytest.mark.parametrize("order", ["norm pool sign", "pool norm sign", "bias norm sign pool"])
def test_every_spelling_of_a_block_becomes_a_threshold_and_an_or(order):
    b = Sketch()
    steps = {
        "bias": lambda x: b.affine(x, bias=0.3),
        "norm": b.mixed_affine,
        "pool": lambda x: b.max_pool(x, 2),
        "sign": b.sign,
    }
    x = b.input((3, 12, 12))
    for _ in range(2):  # from pixels, then from bits
        x = b.conv(x, 20)
        for step in order.split():
            x = steps[step](x)
    case = Case(b.finish(b.dense(x, 10)))
    graph = network_of(case.model).pixel_graph
    assert operations(optimize(graph)) == "Normalize " + "Conv Threshold MaxPool " * 2 + "Conv"
    assert_same_outputs(graph, optimize(graph), [case.pixels(8)])


def test_a_threshold_climbs_a_chain_of_pools_but_not_past_an_output():
    b = Sketch()
    once = b.max_pool(b.conv(b.stem(), 4), 2)
    bits = b.sign(b.max_pool(once, 2))
    climbed = pool_last(network_of(b.build(bits)).graph)
    assert operations(climbed).endswith("Conv Threshold MaxPool MaxPool")
    stopped = pool_last(network_of(b.build(bits, once)).graph)
    assert operations(stopped).endswith("Conv MaxPool Threshold MaxPool")


def test_binarised_pixels_need_no_floats():
    graph = optimize(network_of(HAND_MADE["binarised_pixels"]().model).pixel_graph)
    assert FLOAT32 not in {tensor.format for tensor in graph.types.values()}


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
def test_an_activation_after_a_pool_joins_the_product(activation):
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


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_an_activation_folds_into_a_threshold(activation):
    b = Sketch()
    x = getattr(b, activation)(b.mixed_affine(b.conv(b.stem(), 40)))
    case = Case(b.finish(b.sign(x, np.linspace(-0.5, 2, 40))))
    for graph, inputs in graphs_and_inputs(case):
        assert operations(optimize(graph)).endswith("Conv Threshold")
        assert_same_outputs(graph, optimize(graph), inputs)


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
