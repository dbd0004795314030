import numpy as np
import pytest

from popcnn.backends.reference import evaluate
from popcnn.errors import ModelError
from popcnn.graph import operations as ops
from popcnn.graph.tensor import INT8
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.transforms.recognize import recognize
from tests.transforms.recognize.plain import (
    Plain,
    assert_same_answers,
    precisions,
    quarters,
    recognized,
    stages,
)
from tests.transforms.recognize.spellings import SIGNS

BINARY = "bits x bits"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("spelling", SIGNS)
def test_every_spelling_of_a_sign_is_binary_and_keeps_its_rule_at_zero(spelling):
    g, sign = Plain((4, 6, 6)), SIGNS[spelling]
    sums = g.conv(sign(g, "x"), 6)  # even, so often 0
    graph = recognized(g.graph(g.conv(sign(g, sums), 3)))
    assert [stage.steps for stage in stages(graph)] == [
        ("threshold",),
        ("conv3x3", "threshold"),
        ("conv3x3", "affine"),
    ]
    assert precisions(graph) == [BINARY] * 2


def test_the_least_floats_beside_a_threshold_keep_their_sides():
    g = Plain((3,))
    levels = np.array([0, 0.3, -7], np.float32)
    graph = g.graph(
        *(
            g.where(g.constant(f, "x", levels, first), 1, -1)
            for f in ("less", "less_equal")
            for first in (False, True)
        )
    )
    x = np.stack(
        [np.nextafter(levels, np.float32(-9)), levels, np.nextafter(levels, np.float32(9))]
    )
    assert_same_answers(recognize(graph), graph, x)


def test_norms_with_negative_and_zero_scales_fold_into_the_threshold():
    g = Plain((4, 6, 6))
    sums = g.conv(g.sign("x"), 6)
    normalized = g.apply(
        ops.Normalize(g.each(sums, 2), g.each(sums, [0.1, -0.1, 0, 0, 3, -3])), sums
    )
    bits = g.sign(g.affine(normalized, 1, [0, 0, 0, -1, 6, 6]))
    graph = recognized(g.graph(g.conv(bits, 3)))
    assert stages(graph)[1].steps == ("conv3x3", "threshold")


@pytest.mark.parametrize(("low", "high"), [(0, 1), (1, 0), (-0.5, 0.5), (2, -2), (0, -3)])
def test_two_values_fold_into_the_convolution(low, high):
    g = Plain((4, 6, 6))
    graph = recognized(g.graph(g.conv(g.max_pool(g.where(g.above("x"), high, low)), 3)))
    assert precisions(graph) == [BINARY]


def test_two_values_that_differ_by_channel_fold_where_the_filters_stay_even():
    g = Plain((4, 6, 6))
    flipped = g.affine(g.sign("x"), [1, -1, -1, 1])
    scaled = g.affine(g.sign("x"), [1, 2, 0.5, 4], [1, 0, 3, 0])
    graph = recognized(g.graph(g.conv(flipped, 3), g.conv(scaled, 4, pad=0, groups=4)))
    assert precisions(graph) == [BINARY] * 2


@pytest.mark.parametrize(
    "options", [{}, {"groups": 2}, {"dilation": 2}, {"stride": 2, "size": 1, "pad": 0}]
)
@pytest.mark.parametrize("binary_input", [True, False])
def test_weights_of_plus_or_minus_alpha_take_one_bit(options, binary_input):
    g = Plain((4, 7, 7))
    x = g.sign("x") if binary_input else "x"
    graph = g.graph(g.conv(x, 4, scale=[0.37, 0, -1.9, 1e-4], bias=0.25, **options))
    kinds = [type(node.operation) for node in recognized(graph, 1e-6).nodes]
    assert kinds == [ops.Threshold] * binary_input + [ops.Conv, ops.Affine]


def test_weights_that_a_straight_through_sign_left_slightly_uneven_are_signs():
    g = Plain((64,))
    latent = g.random.uniform(-1, 1, (8, 1, 1, 64)).astype(np.float32)
    weights = (np.float32(0.02) * np.sign(latent) - latent) + latent
    assert len(np.unique(np.abs(weights))) > 1
    graph = g.graph(
        g.apply(ops.Conv(Weights.of(weights), None, bias=np.zeros(8, "f")), g.sign("x"))
    )
    assert precisions(recognized(graph, 5e-6)) == [BINARY]


def test_one_weight_that_differs_keeps_a_layer_from_being_binary():
    g = Plain((64,))
    weights = np.ones((8, 1, 1, 64), np.float32)
    weights[7, 0, 0, 62:] = -1, 1.0003
    graph = g.graph(
        g.apply(ops.Conv(Weights.of(weights), None, bias=np.zeros(8, "f")), g.sign("x"))
    )
    assert stages(recognized(graph))[-1].note.endswith(
        "3 values a filter, but they are unevenly spaced"
    )


@pytest.mark.parametrize("fill", [-1, 0, 1])
@pytest.mark.parametrize("before_sign", [False, True])
def test_a_constant_pad_becomes_the_window(fill, before_sign):
    g = Plain((3, 6, 5))
    margins = {"rows": (0, 1), "columns": (2, 1)}
    x = g.sign(g.pad("x", fill, **margins)) if before_sign else g.pad(g.sign("x"), fill, **margins)
    _, conv, _ = recognized(g.graph(g.conv(x, 4, pad=0, stride=2))).nodes
    assert conv.operation.window == Window((3, 3), (2, 2), (0, 2), (1, 1))
    assert conv.operation.pad_value == (fill or 1 if before_sign else fill)


@pytest.mark.parametrize(("fill", "own_pad"), [(0.5, 0), (1, 1)])
def test_a_pad_that_no_window_can_hold_keeps_the_answers(fill, own_pad):
    g = Plain((3, 6, 5))
    graph = recognized(g.graph(g.conv(g.pad(g.sign("x"), fill), 4, pad=own_pad)))
    assert precisions(graph) != [BINARY]
    assert stages(graph)[-1].note.startswith("not binary")


def test_a_bare_sign_is_binary_where_zero_is_out_of_reach():
    g = Plain((3, 9, 9))
    odd = g.conv(g.sign("x"), 4, pad=0)
    normalized = g.norm(g.max_pool(g.conv(g.activation("sign", odd), 5)), 6)
    graph = recognized(g.graph(g.linear(g.activation("sign", normalized), 3)))
    assert precisions(graph) == [BINARY] * 3


@pytest.mark.parametrize("zero_pad", [True, False])
def test_a_bare_sign_that_can_give_zero_stays_exact_and_says_so(zero_pad):
    g = Plain((3, 6, 6))
    sums = (
        g.conv(g.sign("x"), 4, pad=1)
        if zero_pad
        else g.affine(g.conv(g.sign("x"), 4, pad=0), 1, [0, 0, 3, 0])
    )
    sign = g.activation("sign", sums)
    last = g.conv(g.max_pool(sign), 3)
    with pytest.warns(UserWarning, match=rf"'{last}' \(after '{sign}'\).*zero_sign=\+1"):
        graph = recognized(g.graph(last))
    assert precisions(graph) == [BINARY, "uint2 x bits"]
    assert "Sign before it can give 0" in stages(graph)[-1].note
    assert not any(ops.is_conv(node.operation, INT8) for node in graph.nodes)


@pytest.mark.parametrize("zero_sign", [1, -1])
def test_zero_sign_makes_a_bare_sign_binary_and_leaves_other_signs_alone(zero_sign):
    def network(sign):
        g = Plain((4, 6, 6))
        first = sign(g, "x")
        return g.graph(first, g.conv(SIGNS["sign nudged up"](g, g.conv(first, 4)), 3))

    graph = recognize(network(lambda g, x: g.activation("sign", x)), zero_sign)
    assert_same_answers(graph, network(SIGNS["where >=" if zero_sign > 0 else "where >"]))
    assert precisions(graph) == [BINARY] * 2


def test_zero_sign_is_a_sign():
    g = Plain((4,))
    with pytest.raises(ModelError, match=r"zero_sign is \+1 or -1, not 0"):
        recognize(g.graph(g.sign("x")), 0)


def test_binary_stays_binary_through_data_movement():
    g = Plain((4, 4, 4))
    joined = g.apply(ops.Concatenate(), g.sign("x"), g.sign(g.affine("x", -1)))
    moved = g.apply(ops.Upsample((2, 2)), g.apply(ops.Slice(1, 7), joined))
    assert precisions(recognized(g.graph(g.conv(moved, 3)))) == [BINARY]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_a_flatten_before_the_sign_costs_no_stage(order):
    g = Plain((2, 3, 4))
    flat = g.apply(ops.Rearrange.transposing((2, 3, 4), order, (24,)), "x")
    graph = recognized(g.graph(g.linear(g.sign(g.affine(flat, 2, -1)), 5)))
    assert [stage.steps for stage in stages(graph)] == [("threshold",), ("dense", "affine")]


def test_one_dimensional_layers_keep_their_bits_between_them():
    g, x = Plain((4, 12)), "x"
    for _ in range(3):
        row = g.reshape(g.sign(g.norm(x)), 4, 1, 12)
        x = g.reshape(g.linear(row, 4, Window((1, 3), (1, 1), (0, 1), (0, 1))), 4, 12)
    graph = recognized(g.graph(x))
    assert [stage.steps for stage in stages(graph)[-3:-1]] == [("conv1x3", "threshold")] * 2


def test_steps_that_are_not_a_quantizer_are_left_alone():
    g = Plain((4, 3, 3))
    gated = g.apply(ops.Combine("multiply"), g.sign("x"), "x")
    two_sources = g.add(g.sign("x"), g.sign(g.affine("x", 1, 1)))
    not_through = g.add("x", g.subtract("x", g.sign("x")))
    graph = g.graph(*(g.conv(x, 2) for x in (gated, two_sources, not_through)))
    assert precisions(recognized(graph)) == ["float32 x bits"] * 3
    assert np.ptp(evaluate(graph, [quarters(graph)])[0]) > 0


@pytest.mark.parametrize(("level", "value"), [(0.5, 1), (-0.5, 1), (0, -3), (0, np.nan)])
def test_assignments_that_leave_values_or_overwrite_each_other_stay_exact(level, value):
    g = Plain((4, 6, 6))
    first = g.where(g.at_least("x", level), value, "x")
    graph = g.graph(g.where(g.constant("less", first, 0), -1, first))
    assert_same_answers(recognize(graph), graph)


@pytest.mark.parametrize("on_sums", [False, True])
@pytest.mark.parametrize("function", ["less", "less_equal", "equal"])
@pytest.mark.parametrize("first", [False, True])
def test_infinite_limits_in_some_channels_stay_exact(on_sums, function, first):
    g = Plain((4, 6, 6))
    x = g.conv(g.sign("x"), 4) if on_sums else "x"
    limits = [-np.inf, 0, 1, -np.inf], [-np.inf, 2, np.inf, 0]
    low, high = (g.constant(function, x, values, first) for values in limits)
    recognized(g.graph(*(g.conv(y, 3) for y in (g.where(high, 1, -1), g.add(low, high)))))


@pytest.mark.parametrize("top", [1, [1, 1, 2, 2]])
def test_signs_of_sums_whose_rule_at_zero_differs_by_channel_stay_exact(top):
    g = Plain((4, 6, 6))
    signs = g.activation("sign", g.conv(g.sign("x"), 4))
    steps = g.activation("sign", g.affine(signs, 1, [0.1, -0.1, 0.1, -0.1]))
    recognized(g.graph(g.conv(g.affine(g.clip(steps, 0.0), top), 3)))
