import math

import numpy as np
import pytest
import torch
from torch import nn

import popcnn
from popcnn.graph import operations as ops
from popcnn.nn import KernelQuantizer, QuantConv2d, QuantIdentity, QuantLinear, QuantReLU, Sign
from popcnn.runtime.model import network_of


def with_step(quantizer, step):
    nn.init.constant_(quantizer.log_step, math.log(step))
    return quantizer


@pytest.mark.parametrize(
    ("bit_width", "signed", "levels"),
    [
        (1, True, [-1, 1]),
        (1, False, [0, 1]),
        ("ternary", True, [-1, 0, 1]),
        (2, True, range(-2, 2)),
        (3, False, range(8)),
        (4, True, range(-8, 8)),
        (8, False, range(256)),
    ],
)
def test_a_quantizer_gives_its_levels_times_its_step(bit_width, signed, levels):
    quantizer = with_step(QuantIdentity(bit_width, signed=signed), 0.5)
    found = quantizer(torch.linspace(-200, 200, 4001)).unique()
    assert found.tolist() == pytest.approx([level / 2 for level in levels])


def test_activations_and_their_step_get_the_gradients_of_lsq():
    quantizer = with_step(QuantReLU(2), 2)
    x = torch.tensor([-1.0, 0.5, 3.5, 9], requires_grad=True)
    y = quantizer(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 0, 4, 6], [0, 1, 1, 0])
    assert quantizer.log_step.grad.item() == pytest.approx(-0.5 + 0.5 + 6)


@pytest.mark.parametrize(
    ("bit_width", "values", "step_gradient"),
    [(1, [2, -2, 2], 2), ("ternary", [0, -2, 2], -0.25 - 0.5 + 2)],
)
def test_every_weight_gets_a_gradient(bit_width, values, step_gradient):
    quantizer = with_step(KernelQuantizer(bit_width), 1)
    weight = torch.tensor([[0.25, -1.5, 4.25]], requires_grad=True)
    y = quantizer(weight)
    y.sum().backward()
    assert (y.tolist(), weight.grad.tolist()) == ([values], [[1, 1, 1]])
    assert quantizer.log_step.grad.item() == pytest.approx(step_gradient)


def test_fitting_finds_the_step_of_values_on_a_grid():
    activations, weights = QuantReLU(3), KernelQuantizer(3, filters=3)
    x = torch.arange(100_000.0) % 8 * 40
    filters = torch.arange(-3.0, 4) * torch.tensor([[1e-3], [5], [0]])
    activations.fit(x)
    weights.fit(filters)
    torch.testing.assert_close((activations(x), weights(filters)), (x, filters))


@pytest.mark.parametrize("quantizer", [KernelQuantizer(4, 6), KernelQuantizer(1), Sign()])
def test_both_modes_convolve_the_quantized_values(quantizer):
    options = {"stride": 2, "padding": 1, "groups": 2}
    conv = QuantConv2d(4, 6, 3, **options, kernel_quantizer=quantizer, input_quantizer=QuantReLU(3))
    x = torch.randn(2, 4, 5, 7)
    expected = torch.conv2d(conv.input_quantizer(x), quantizer(conv.weight), conv.bias, **options)
    torch.testing.assert_close((conv(x), torch.no_grad()(conv.eval())(x)), (expected, expected))


def test_wrong_widths_are_refused():
    for bit_width in (0, 5, 2.0, True, "binary"):
        with pytest.raises(ValueError, match="1, 2, 3, 4, 8 or 'ternary'"):
            QuantLinear(2, 2, weight_bit_width=bit_width)
    with pytest.raises(ValueError, match="not both"):
        QuantLinear(2, 2, weight_bit_width=1, kernel_quantizer=Sign())
    for options in ({"kernel_quantizer": "ste_sign"}, {"input_quantizer": Sign}):
        with pytest.raises(TypeError, match=r"a module, such as Sign\(\)"):
            QuantLinear(2, 2, **options)


def test_from_torch_gives_what_they_compute():
    torch.manual_seed(0)
    inputs = [QuantReLU(3), QuantIdentity(1), QuantIdentity("ternary"), QuantReLU(1), QuantReLU(8)]
    layers = [
        layer
        for quantizer, bits in zip(inputs, [1, "ternary", 2, 4, 8], strict=True)
        for layer in (quantizer, QuantConv2d(8, 8, 3, padding=1, weight_bit_width=bits))
    ]
    dense = QuantLinear(200, 3, weight_bit_width=3, input_quantizer=QuantIdentity(4))
    module, x = nn.Sequential(*layers, nn.Flatten(), dense).eval(), torch.randn(4, 8, 5, 5)
    model = popcnn.from_torch(module, x)
    np.testing.assert_allclose(model.compile("cpu")(x.numpy()), module(x).detach(), atol=1e-6)
    operations = [node.operation for node in network_of(model).graph.nodes]
    weights = [x.weights.values() for x in operations if isinstance(x, ops.Conv)]
    assert [len(np.unique(x)) for x in weights[:2]] == [2, 3]
    assert [x.dtype.kind for x in weights] == ["i"] * 6
