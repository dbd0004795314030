"""The blocks of published binary networks each become one short stage."""

import numpy as np
import pytest

from popcnn.graph import operations as ops
from popcnn.graph.window import Window
from popcnn.transforms.recognize import recognize
from tests.transforms.recognize.plain import (
    Plain,
    assert_same_answers,
    precisions,
    recognized,
    stages,
)


def _binary(g, x, **options):
    return g.conv(x, 8, scale=g.uniform(x, 0.01, 0.1), **options)


def _bi_real(g, x):
    return g.add(g.norm(_binary(g, g.sign(x))), x)


def _reactnet(g, x):
    def shift(x):
        return g.affine(x, 1, g.uniform(x, -0.5, 0.5))

    total = g.add(g.norm(_binary(g, g.sign(shift(x)))), x)
    return shift(g.apply(ops.Leaky(g.uniform(x, -0.2, 0.4)), shift(total)))


def _quicknet(g, x):
    return g.add(g.norm(g.clip(_binary(g, g.pad(g.sign(x), 1), pad=0), 0.0, None)), x)


def _xnor_net(g, x):
    return g.max_pool(_binary(g, g.sign(g.norm(x))))


BLOCKS = {
    _bi_real: ("affine", "add", "threshold"),
    _reactnet: ("affine", "add", "leaky", "affine", "threshold"),
    _quicknet: ("affine", "relu", "affine", "add", "threshold"),
    _xnor_net: ("threshold", "maxpool"),
}


@pytest.mark.parametrize(
    "device", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_is_one_stage(block, device):
    g = Plain((8, 8, 8))
    source = g.graph(block(g, block(g, block(g, g.norm(g.conv(g.sign("x"), 8), 8)))))
    graph = recognize(source)
    assert_same_answers(graph, source, device=device, tolerance=2e-6)
    assert [stage.steps[1:] for stage in stages(graph)[2:4]] == [BLOCKS[block]] * 2


def test_a_gate_joins_the_stage_of_the_convolution_that_it_scales():
    g = Plain((8, 4, 4))
    squeezed = g.linear(g.apply(ops.MeanPool(Window((4, 4))), "x"), 8, weights="floats")
    gate = g.activation("sigmoid", g.reshape(squeezed, 8, 1, 1))
    gated = g.apply(ops.Combine("multiply"), g.norm(_binary(g, g.sign("x"))), gate)
    graph = recognized(g.graph(g.add(gated, "x")), 2e-6)
    assert stages(graph)[-1].steps == ("conv3x3", "affine", "multiply", "add")


@pytest.mark.parametrize(("pad", "mean", "count"), [(0, 3, 1), (1, 0, 1), (1, 3, 2)])
def test_scalings_fold_into_a_float_convolution_unless_they_would_shift_its_padding(
    pad, mean, count
):
    g = Plain((4, 5, 5))
    x = g.constant("divide", g.affine("x", 1, -mean), [2, 3, 5, 7])
    y = g.conv(x, 6, pad=pad, groups=2, weights="floats", bias=1)
    graph = recognized(g.graph(g.clip(g.affine(g.norm(y), 3), 0.0, None)), 2e-6)
    assert len(stages(graph)) == count
    assert stages(graph)[-1].steps == ("conv3x3", "relu")


def test_scalings_that_would_overflow_when_merged_stay_apart():
    g = Plain((2,))
    graph = g.graph(g.affine(g.affine(g.linear("x", 2, weights="floats"), 1e30), 1e30))
    assert_same_answers(recognize(graph), graph, np.full((1, 2), 1e-30, np.float32), tolerance=1e-6)


@pytest.mark.parametrize(("fill", "count"), [(0, 2), (1, 3)])
def test_a_sign_behind_a_pool_joins_the_stem_if_its_reader_can_flip_falling_channels(fill, count):
    g = Plain((3, 8, 8))
    pooled = g.max_pool(g.conv("x", 4, weights=(-9, 9)))
    bits = g.sign(g.affine(pooled, [1, -1, 0, -0.5], [-4, 4, 0, 3]))
    graph = recognized(g.graph(pooled, g.conv(g.pad(bits, fill), 2, pad=0)))
    assert len(stages(graph)) == count


def test_a_quantizer_behind_a_pool_joins_the_stem():
    g = Plain((3, 8, 8))
    x = g.quantize(g.max_pool(g.conv("x", 4, weights=(-9, 9))), 2, 0, 15)
    graph = recognized(g.graph(g.conv(x, 2, weights=(-9, 9))))
    assert stages(graph)[0].steps == ("conv3x3", "quantize", "maxpool")


@pytest.mark.filterwarnings("error")
def test_a_scale_of_signs_that_would_overflow_in_the_filters_stays_before_them():
    g = Plain((2,))
    huge = g.linear(g.affine(g.above("x", 9), 1e30), 2, scale=1e30)
    tiny = g.linear(g.affine(g.add(g.above("x"), g.above("x", 1)), 1e-42), 2, scale=1e30)
    graph = recognized(g.graph(huge, tiny), 1e-6)
    assert precisions(graph) == ["float32 x bits", "uint2 x bits"]
