from dataclasses import replace

import numpy as np
import pytest

import popcnn
from popcnn.backends.reference import evaluate
from popcnn.graph.tensor import Kind
from popcnn.passes import PASSES, optimize
from popcnn.passes.bound_truncation import bound_truncation
from popcnn.passes.drop_unused import drop_unused
from popcnn.passes.flatten_input import flatten_input
from popcnn.passes.fold_into_threshold import fold_into_threshold
from popcnn.passes.magnitudes import magnitudes
from popcnn.passes.pool_after_threshold import pool_after_threshold
from tests.support import HAND_MADE, Case
from tests.support.every_case import EVERY_CASE, graphs_and_inputs
from tests.support.hand_made import Sketch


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


@pytest.mark.parametrize("name", EVERY_CASE)
def test_each_pass_and_all_together_keep_the_outputs(name):
    for graph, inputs in graphs_and_inputs(EVERY_CASE[name]()):
        for rewrite in (*dict.fromkeys(PASSES), optimize):
            assert_same_outputs(graph, rewrite(graph), inputs)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_no_value_exceeds_its_magnitude(name):
    for graph, inputs in graphs_and_inputs(EVERY_CASE[name]()):
        traced, bounds = replace(graph, outputs=tuple(graph.producers)), magnitudes(graph)
        for layer, values in zip(traced.outputs, run(traced, inputs), strict=True):
            assert np.abs(values).max() <= bounds[layer]


def test_unused_layers_are_dropped():
    b = Sketch()
    x = b.stem()
    b.bits(b.conv(x, 4))
    assert operations(drop_unused(b.build(x)._network.graph)) == "Conv Threshold"


def test_a_shortcut_from_pixels_is_narrow_and_one_from_floats_is_not():
    b = Sketch()
    sums = b.binary_conv(b.input((3, 7, 7)), np.ones((1, 3, 7, 7)))
    network = b.finish(b.truncate(sums, name="shortcut"))._network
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
    graph = b.build(b.sign(b.affine(sums, scales, biases), 0.1))._network.graph
    folded = fold_into_threshold(graph)
    assert operations(folded) == "Threshold Dense Threshold"
    assert_same_outputs(graph, folded, [np.tri(fan_in + 1, fan_in, -1, np.float32) - 0.5])


def test_a_norm_of_floats_folds_to_the_last_bit():
    b, random = popcnn.Builder(), np.random.default_rng(0)
    scaled = b.affine(b.input((500,)), random.uniform(0.01, 3, 500), random.normal(size=500))
    graph = b.build(b.sign(scaled, random.normal(size=500)))._network.graph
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
    graph = b.build(b.conv(first, 3), second)._network.graph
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
    graph = case.model._network.pixel_graph
    assert operations(optimize(graph)) == "Normalize " + "Conv Threshold MaxPool " * 2 + "Dense"
    assert_same_outputs(graph, optimize(graph), [case.pixels(8)])


def test_a_threshold_climbs_a_chain_of_pools_but_not_past_an_output():
    b = Sketch()
    once = b.max_pool(b.conv(b.stem(), 4), 2)
    bits = b.sign(b.max_pool(once, 2))
    climbed = pool_after_threshold(b.build(bits)._network.graph)
    assert operations(climbed).endswith("Conv Threshold MaxPool MaxPool")
    stopped = pool_after_threshold(b.build(bits, once)._network.graph)
    assert operations(stopped).endswith("Conv MaxPool Threshold MaxPool")


def test_binarised_pixels_need_no_floats():
    graph = optimize(HAND_MADE["binarised_pixels"]().model._network.pixel_graph)
    assert Kind.FLOAT not in {tensor.kind for tensor in graph.types.values()}


def test_an_input_for_a_dense_layer_is_read_as_a_vector():
    b = Sketch()
    case = Case(b.finish(b.dense(b.sign(b.input((3, 4, 5)), [0, 0.5, -1]), 7)))
    for graph, inputs in graphs_and_inputs(case):
        flat = flatten_input(fold_into_threshold(graph))
        assert [source.shape for source in flat.inputs.values()] == [(60,)]
        assert_same_outputs(graph, flat, inputs)
