"""The reference's layers against PyTorch's autograd in float64.

Both get the same rounded operands, so a layer that rounds nothing more must agree exactly.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.integer.twin import Twin, centred
from popcnn import integer
from popcnn.graph.window import Window
from popcnn.integer import draws
from popcnn.integer import reference as formulas
from popcnn.integer.layers import Wiring
from popcnn.integer.reference import Fixed, TrainingStep, requantise
from popcnn.integer.state import initial_state
from tests.integer import cases

EXTENT = (9, 8)


def fixed(shape, s, limit=127):
    return Fixed(np.random.default_rng([s, *shape]).integers(-limit, limit + 1, shape), s)


def real(x):
    return np.ldexp(x.q, -x.s)


def autograd(function, g, *inputs):
    """The output and each input's gradient. Only `function` sees maps with their channels first."""
    leaves = [torch.tensor(real(x), requires_grad=True) for x in inputs]
    y = function(*(x.movedim(-1, 1) if x.ndim == 4 else x for x in leaves)).movedim(1, -1)
    y.backward(torch.tensor(real(g)).reshape(y.shape))
    return y.detach().numpy().reshape(g.q.shape), *(x.grad.numpy() for x in leaves)


def assert_within(found, expected, bound=0):
    assert found.q.shape == expected.shape
    assert np.max(abs(real(found) - expected) - bound) <= 0


def padded(x, window, fill=0.0):
    (top, left), (bottom, right) = window.pad_before, window.pad_after
    return functional.pad(x, (left, right, top, bottom), value=fill)


WINDOWS = [
    Window((3, 3), (1, 1), (1, 1), (1, 1)),
    Window((3, 3), (2, 2), (1, 1), (1, 1)),
    Window((2, 5), (3, 2), (1, 3), (0, 2)),
    Window((1, 1), (2, 2)),
    Window((2, 2), (2, 2)),
    Window((3, 2)),
    Window(EXTENT),
]


@pytest.mark.parametrize("window", WINDOWS)
def test_convolution(window):
    x, w = fixed((3, *EXTENT, 5), 4), fixed((7, *window.size, 5), 9)
    g = fixed((3, *window.output_extent(EXTENT), 7), 13)
    y, dx, dw = autograd(
        lambda x, w: functional.conv2d(padded(x, window), w, stride=window.stride), g, x, w
    )
    assert_within(formulas.convolve(x, w, window), y)
    assert_within(formulas.convolve_backward(g, w, window, EXTENT), dx)
    assert_within(formulas.weight_gradient(g, x, window), dw)


def test_a_weight_gradient_may_pass_32_bits():
    full = Fixed(np.full((300, 32, 32, 1), 127), 0)
    assert formulas.weight_gradient(full, full, Window((1, 1))).q == 300 * 32 * 32 * 127**2


def test_dense():
    x, w, g = fixed((3, *EXTENT, 2), 4), fixed((7, *EXTENT, 2), 9), fixed((3, 1, 1, 7), 13)
    bias, window = fixed((7,), 24, 2**24), Window(EXTENT)
    y, dx, dw, db = autograd(
        lambda x, w, b: functional.linear(x.flatten(1), w.flatten(1), b), g, x, w, bias
    )
    found = formulas.add_bias(formulas.convolve(x, w, window), bias)
    assert_within(found, y, 0.5 * 2.0**-found.s)  # the bias is rounded to the sum's unit
    assert_within(formulas.convolve_backward(g, w, window, EXTENT), dx)
    assert_within(formulas.weight_gradient(g, x, window), dw)
    assert_within(formulas.channel_sums(g), db)


def test_scale():
    x, g = fixed((3, *EXTENT, 5), 4), fixed((3, *EXTENT, 5), 13)
    factor, bias = fixed((5,), 6), fixed((5,), 24, 2**24)
    y, dx, df, db = autograd(
        lambda x, f, b: x * f[:, None, None] + b[:, None, None], g, x, factor, bias
    )
    found = formulas.add_bias(formulas.multiply(x, factor), bias)
    assert_within(found, y, 0.5 * 2.0**-found.s)  # the bias is rounded to the product's unit
    assert_within(formulas.multiply(g, factor), dx)
    assert_within(formulas.channel_sums(formulas.multiply(g, x)), df)
    assert_within(formulas.channel_sums(g), db)


@pytest.mark.parametrize("s", [9, 14, 24])  # at 24, epsilon outweighs the variance
def test_batch_norm(s):
    noise = fixed((4, *EXTENT, 3), s, 2000).q
    z = Fixed(noise * [1, 4, 8] + [30000, 0, -9000], s)
    g = Fixed(fixed(noise.shape, 20, 4000).q + noise * 3 + 5000, 20)  # both means matter
    y, dx = autograd(
        lambda z: functional.batch_norm(z, None, None, training=True, eps=2.0**-17), g, z
    )
    statistics, axes = formulas.Statistics.of(z), (0, 1, 2)
    found, deviation = formulas.normalise(z, statistics), np.sqrt(real(z).var(axes) + 2.0**-17)
    # The reciprocal is floored, the mean is off by half a unit, and the result is rounded.
    relative = 2 / statistics.reciprocal.q
    error = relative * abs(y) + 0.5 * 2.0**-z.s / deviation + 2.0**-13
    assert_within(found, y, error)

    # In g - mean(g) - y * mean(g * y), each y is off by half an int8 unit more.
    x8 = requantise(found)
    error = error.max() + 0.5 * 2.0**-x8.s
    slope, slope_error = abs((real(g) * y).mean(axes)), abs(real(g)).mean(axes) * error
    bound = (error * slope + (abs(y) + error) * slope_error) / deviation + relative * abs(dx)
    passed = formulas.multiply(formulas.centre_gradient(g, x8), statistics.reciprocal)
    assert_within(passed, dx, bound)
    assert bound.max() < 0.1 * abs(dx).max()


@pytest.mark.parametrize("window", WINDOWS)
def test_max_pool(window):
    """Of so few values, most windows tie. PyTorch too takes the first."""
    x, g = fixed((3, *EXTENT, 5), 4, 2), fixed((3, *window.output_extent(EXTENT), 5), 13)
    y, dx = autograd(
        lambda x: functional.max_pool2d(padded(x, window, -np.inf), window.size, window.stride),
        g,
        x,
    )
    found, winners = formulas.max_pool(x, window)
    assert_within(found, y)
    assert_within(formulas.max_pool_backward(g, winners, window, EXTENT), dx)


@pytest.mark.parametrize("window", WINDOWS[3:])
def test_mean_pool(window):
    x, g = fixed((3, *EXTENT, 5), 4), fixed((3, *window.output_extent(EXTENT), 5), 13)
    y, dx = autograd(lambda x: functional.avg_pool2d(x, window.size, window.stride), g, x)
    # Each division is off by half a unit, and a pixel adds one from each window over it.
    half, overlap = 0.5 + 1e-9, np.prod(-(-np.array(window.size) // window.stride))
    assert_within(formulas.mean_pool(x, window), y, half * 2.0**-x.s)
    passed = formulas.mean_pool_backward(g, window, EXTENT)
    assert_within(passed, dx, min(overlap, g.q[0, ..., 0].size) * half * 2.0**-passed.s)


@pytest.mark.parametrize(("s", "units"), [(9, 0), (40, 0.5)])
def test_add(s, units):
    """The finer operand is rounded only where 32 bits cannot hold both."""
    a, b = fixed((3, *EXTENT, 5), 4), fixed((3, *EXTENT, 5), s, 2**20)
    total = formulas.add(a, b)
    assert_within(total, real(a) + real(b), units * 2.0**-total.s)


@pytest.mark.parametrize("s", [8, 16, 18, 30])
def test_softmax_cross_entropy(s):
    logits, classes = fixed((500, 1, 1, 10), s, 2**20), np.arange(500) % 10
    z = torch.tensor(real(logits), requires_grad=True)
    gaps = (z - z.detach().amax(3, keepdim=True)).flatten(1)
    loss = functional.cross_entropy(gaps, torch.tensor(classes), reduction="none")
    loss.sum().backward()
    gradient, bits = formulas.cross_entropy(logits, classes)
    # The parabola is within 0.35% of 2**-f, on one side, and p moves by p * (1 - p) of that.
    assert_within(gradient, z.grad.numpy(), 0.0035 / 4 + 2**-15)
    shown = loss.detach().numpy() + gaps.detach().numpy()[range(500), classes].clip(None, -32) + 32
    assert bits * 2**-16 * np.log(2) == pytest.approx(shown.sum(), abs=500 * 0.0035)


@pytest.mark.parametrize("generator", [draws.counter_draws, draws.lfsr_draws])
def test_stochastic_rounding_is_unbiased(generator):
    values, count = np.array([-1000, -1, 1, 77, 1000]), 255 * 100
    x = Fixed(np.repeat(values, count), 10)
    rounded = real(requantise(x, exponent=5, draws=generator(123, x.q.size))).reshape(5, -1)
    assert abs(rounded - values[:, None] / 1024).max() < 2**-5
    # Four standard errors, of a draw whose deviation is at most half a unit.
    assert abs(rounded.mean(1) - values / 1024).max() < 4 * 0.5 * 2**-5 / count**0.5


@pytest.mark.parametrize("bits", [4, 8, 12])
def test_the_lfsr_has_no_bias_that_would_add_up_over_steps(bits):
    """The register alone rounds these up by 0.0015 to 0.003."""
    x = Fixed(np.repeat([-3, 2**bits * 3 // 4 + 15], 255), bits)
    steps = [draws.lfsr_draws(draws.key(0, step, 1), x.q.size) for step in range(2000)]
    mean = np.mean([requantise(x, exponent=0, draws=drawn).q for drawn in steps], 0)
    assert abs((mean - x.q / 2**bits).reshape(2, -1).mean(1)).max() < 0.0002


def passed_through(network, batch):
    """A step that has run, and the twin after the same batch's backward pass."""
    random, wiring = np.random.default_rng(0), Wiring(network.layers)
    pixels = random.integers(0, 256, (batch, *network.input.shape), np.uint8)
    classes, recipe = random.integers(0, wiring.logits.channels, batch), integer.Recipe(1, batch)
    step, twin = TrainingStep(wiring, recipe, initial_state(wiring, recipe)), Twin(network, 0)
    step.run(pixels, classes)
    logits = twin.double()(centred(torch.tensor(pixels), torch.contiguous_format).double())
    functional.cross_entropy(logits, torch.tensor(classes), reduction="sum").backward()
    return step, twin


def test_relu_and_fork():
    net = integer.Network((3, 4, 4))
    fork = net.scale(net.input)
    relu = net.relu(fork)
    net.dense(net.add(relu, fork), 2)
    (step, _), product = passed_through(net, 5), net.layers[-1]
    x8, g = step._outputs[fork], fixed((5, 4, 4, 3), 13)
    y, dx = autograd(torch.relu, g, x8)
    assert x8.peak <= 127 and not x8.q.all()
    assert_within(step._outputs[relu], y)
    assert_within(step.backward[relu](g), dx)

    y, dx = autograd(lambda x: x.relu() + x, g, x8)
    g = step.backward[product.source](g)
    assert_within(step._outputs[product.source], y)
    assert_within(formulas.add(g, step.backward[relu](g)), dx)


def smooth():
    net = integer.Network((3, 9, 7))
    x = net.scale(net.batch_norm(net.conv(net.input, 6, padding=1)))
    x = net.add(net.scale(net.batch_norm(net.conv(x, 6, padding=1))), x)
    x = net.add(net.conv(x, 9, stride=2, padding=1), net.conv(x, 9, 1, stride=2))
    net.dense(net.batch_norm(net.mean_pool(x, 2, 1)), 5)
    return net


# A tensor whose peak is 4 deviations, at 64 to 127 units, gains noise of up to 4 / 64 / sqrt(6),
# or 2.6%, from a rounding. A gradient depends on about a dozen, which add in squares: 9%. Such
# noise also flips about 2% of each ReLU's signs, which is sqrt(2%), or 14%, for each of three.
@pytest.mark.parametrize(("make", "tolerance"), [(smooth, 0.09), (cases.residual, 0.26)])
def test_a_whole_network(make, tolerance):
    step, twin = passed_through(make(), 32)
    assert step.totals.keys() == twin.owned.keys()
    weights = {site: x.grad for site, x in twin.owned.items()}
    for site, total in step.totals.items():
        expected = (x.movedim(1, -1) if (x := weights[site]).ndim == 4 else x).flatten().numpy()
        # A bias before a batch norm has next to no gradient, so a layer's largest sets the scale.
        size = max(x.norm().item() for other, x in weights.items() if other.layer is site.layer)
        assert np.linalg.norm(real(total).ravel() - expected) < tolerance * size, site.name()
