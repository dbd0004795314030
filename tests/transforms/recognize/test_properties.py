"""Random networks give the same answers once they are recognised."""

import numpy as np
import pytest

from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.transforms.optimize import optimize
from popcnn.transforms.recognize import recognize
from tests.transforms.recognize.plain import Plain, assert_same_answers, quarters
from tests.transforms.recognize.spellings import SIGNS

pytestmark = pytest.mark.filterwarnings("ignore:a Sign that can give 0")


def _pick(g, choices):
    return choices[g.random.integers(len(choices))]


def _activation(g, x):
    low, high = _pick(
        g, [(-1, 1), (0, 3), (-8, 7), (0, 255), (-128, 127), (0, 1), (2, 9), (-9, -2)]
    )
    step, zero = _pick(g, [0.25, 1, 2]), _pick(g, [0, 0, 1, -3])
    rounding = _pick(g, ["round", "round", "floor", "ceil"])
    thresholds = [np.rint(g.uniform(x, -4, 4)) for _ in range(2)]
    return _pick(
        g,
        [
            lambda: _pick(g, list(SIGNS.values()))(g, x),
            lambda: g.activation("sign", x),
            lambda: g.quantize(x, step, low, high, zero, rounding),
            lambda: g.quantize(g.quantize(x, step, low, high), _pick(g, [step, 1]), low, high),
            lambda: g.affine(
                g.activation("round", g.clip(x, float(low), float(high))), -step, zero
            ),
            lambda: g.add(g.at_least(x, thresholds[0]), g.above(x, thresholds[1])),
            lambda: g.where(g.above(x, thresholds[0]), low, high),
            lambda: g.subtract(g.above(x, thresholds[0]), g.constant("less", x, thresholds[1])),
            lambda: g.add(g.constant("less", x, thresholds[0]), g.constant("less_equal", x, 1)),
            lambda: g.where(g.above(g.activation("abs", x), 1), g.activation("sign", x), 0),
            lambda: g.affine(g.quantize(x, step, low, high), 1, 0.125),
            lambda: g.constant("equal", x, thresholds[0]),
            lambda: g.where(g.above(x, 2), 2, x),
        ],
    )()


def _step(g, x):
    """Its constants are short binary fractions, so that no order of evaluation rounds."""
    channels, height, width = g.types[x].shape
    scale = _pick(g, [0.5, -1, g.random.choice([-2, -0.5, 0, 1, 1.5], channels)])
    shift = _pick(g, [0, 1, g.random.integers(-2, 3, channels) / 2])
    return _pick(
        g,
        [
            lambda: g.affine(x, scale, shift),
            lambda: g.apply(ops.Normalize(g.each(x, shift), g.each(x, scale)), x),
            lambda: g.clip(x, *_pick(g, [(0.0, None), (-1.0, 1.0), (None, 3.0)])),
            lambda: g.apply(ops.Leaky(g.each(x, scale)), x),
            lambda: g.max_pool(x) if min(height, width) > 3 else x,
            lambda: g.pad(x, _pick(g, [0, 1, -1]), (1, 0), (1, 1)),
            lambda: g.reshape(x, channels, width, height),
            lambda: g.apply(ops.Concatenate(), x, _pick(g, [x, g.affine(x, -1)])),
            lambda: g.apply(ops.Upsample((1, 2)), x) if width < 6 else x,
            lambda: g.add(x, g.affine(x, scale)),
        ],
    )()


def _conv(g, x):
    channels, *extent = g.types[x].shape
    return g.conv(
        x,
        8,
        size=_pick(g, [1, 3]) if min(extent) > 3 else 1,
        pad=_pick(g, [0, 1]),
        groups=_pick(g, [1, 1, 2]) if channels % 2 == 0 else 1,
        weights=_pick(g, ["binary", "binary", (-1, 1), (-7, 7), (-2, 1), (0, 1), (1, 4)]),
        scale=_pick(g, [1, 0.25, [0.5, 0, -1, 0.125] * 2]),
        bias=_pick(g, [0, 0.5]),
    )


def random_plain_graph(seed):
    g, x, outputs = Plain((3, 6, 7), seed), "x", []
    for _ in range(2):
        for layer in (_activation, _conv):
            for _ in range(g.random.integers(3)):
                x = _step(g, x)
            x = layer(g, x)
            if g.random.random() < 0.15:
                outputs.append(x)
    flat = g.reshape(x, g.types[x].size)
    return g.graph(*outputs, g.linear(_activation(g, flat), 3))


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_recognition_and_the_passes_keep_every_answer(first):
    for seed in range(first, first + 40):
        source = random_plain_graph(seed)
        x, graph = quarters(source, seed=seed), recognize(source)
        optimized = optimize(graph)
        flat = x.reshape(len(x), *optimized.inputs["x"].shape)
        for results in (evaluate(graph, [x]), evaluate(optimized, [flat])):
            for result, expected in zip(results, evaluate(source, [x]), strict=True):
                np.testing.assert_array_equal(result, expected, f"seed {seed}", strict=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_kernels_run_what_recognition_writes(seed, device):
    source = random_plain_graph(seed)
    assert_same_answers(recognize(source), source, device=device)
