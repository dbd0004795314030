import math
import pickle

import pytest
import torch
from torch import nn

from popcnn.nn import (
    BinaryConv2d,
    BinaryLinear,
    QuantConv2d,
    QuantIdentity,
    QuantLinear,
    QuantReLU,
    RPReLU,
    RSign,
    Sign,
    clip_weights,
)


def test_sign_is_exact_and_passes_gradients_near_zero():
    x = torch.tensor([-torch.inf, -1.5, -1, -1e-30, 0, 0.3, 1, 1.5], requires_grad=True)
    y = Sign()(x)
    y.backward(torch.full_like(y, 3))
    assert y.tolist() == [-1, -1, -1, -1, 1, 1, 1, 1]
    assert x.grad.tolist() == [0, 0, 3, 3, 3, 3, 3, 0]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(BinaryLinear(3, 1, bias=False), (1, 3)), (BinaryConv2d(3, 1, 1, bias=False), (1, 3, 1, 1))],
)
def test_layers_multiply_by_the_signs_of_their_weights(layer, shape):
    layer.load_state_dict({"weight": torch.tensor([0.2, -0.01, 0]).reshape(shape)})
    y = layer(torch.tensor([1.0, 2, 4]).reshape(shape))
    y.backward(torch.ones_like(y))
    assert (y.item(), layer.weight.grad.flatten().tolist()) == (3, [1, 2, 4])


@pytest.mark.parametrize(
    ("estimator", "slopes"),
    [
        ("identity", [1, 1, 1, 1]),
        ("polynomial", [0, 1, 2, 1.5]),
        ("tanh", [1 / math.cosh(x) ** 2 for x in (-2, -0.5, 0, 0.25)]),
        (lambda x: 3 * x, [3, 3, 3, 3]),
    ],
)
def test_an_estimator_changes_only_the_gradient(estimator, slopes):
    x = torch.tensor([-2, -0.5, 0, 0.25], requires_grad=True)
    y = Sign(estimator)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([-1, -1, 1, 1], pytest.approx(slopes, abs=1e-6))


@pytest.mark.parametrize("pad_value", [0, 1, -1])
def test_a_convolution_pads_with_its_value_and_scales_its_filters(pad_value):
    conv = BinaryConv2d(4, 6, (3, 2), 2, (1, 2), groups=2, pad_value=pad_value, scaled=True)
    x = torch.randn(2, 4, 5, 7)
    filters = conv.weight.sign() * conv.weight.abs().mean((1, 2, 3), keepdim=True)
    padded = nn.functional.pad(x, (2, 2, 1, 1), value=pad_value)
    torch.testing.assert_close(conv(x), torch.conv2d(padded, filters, conv.bias, 2, groups=2))


@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 1, 1)])
def test_reactnets_layers_learn_per_channel(shape):
    sign, activation, x = RSign(2), RPReLU(2), torch.ones(shape)
    sign.load_state_dict({"threshold": torch.tensor([1.5, 0.75])})
    values = {"threshold": [3.0, 0], "slope": [0.5, 9], "shift": [10.0, 20]}
    activation.load_state_dict({key: torch.tensor(value) for key, value in values.items()})
    sign(x).sum().backward()
    assert (sign(x).flatten().tolist(), sign.threshold.grad.tolist()) == ([-1, 1], [-1, -1.5])
    assert activation(x).flatten().tolist() == [9, 21]


def test_wrong_options_are_refused():
    with pytest.raises(ValueError, match="polynomial"):
        Sign("parabola")
    with pytest.raises(ValueError, match="0, 1 or -1"):
        BinaryConv2d(1, 1, 3, pad_value=2)
    with pytest.raises(ValueError, match="not both"):
        BinaryConv2d(1, 1, 3, pad_value=1, padding_mode="reflect")


def test_only_binary_weights_are_clipped():
    module = nn.Sequential(BinaryConv2d(1, 1, 1), BinaryLinear(1, 1), nn.Linear(1, 1))
    for parameter in module.parameters():
        nn.init.constant_(parameter, -3)
    clip_weights(module)
    assert [parameter.item() for parameter in module.parameters()] == [-1, -3, -1, -3, -3, -3]


def every_layer(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(RSign(2), BinaryConv2d(2, 4, 3, padding=1, pad_value=1, scaled=True), RPReLU(4)),
        *(Sign("tanh"), nn.Flatten(), BinaryLinear(36, 8, scaled=True)),
        *(nn.Unflatten(1, (2, 2, 2)), QuantReLU(4), QuantConv2d(2, 4, 2, weight_bit_width=3)),
        *(nn.Flatten(), QuantLinear(4, 3, input_quantizer=QuantIdentity(8))),
    )


def results(module):
    y = module(torch.linspace(-1, 1, 36).reshape(2, 2, 3, 3))
    y.square().sum().backward()
    return [y, *(parameter.grad for parameter in module.parameters())]


def test_a_state_dict_or_a_pickle_holds_everything():
    other = every_layer(seed=1)
    other.load_state_dict(every_layer().state_dict())
    torch.testing.assert_close(results(other), results(pickle.loads(pickle.dumps(every_layer()))))


def test_autocast_keeps_activations_short_and_gradients_float32():
    with torch.autocast("cpu", torch.bfloat16):
        y, *gradients = results(every_layer())
        assert every_layer()[:3](torch.ones(1, 2, 3, 3)).dtype == y.dtype == torch.bfloat16
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in gradients)
    torch.testing.assert_close(y.float(), results(every_layer())[0], atol=0.03, rtol=0.03)


def test_torch_compile_takes_them_as_one_graph():
    compiled = torch.compile(every_layer(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled), results(every_layer()))


def test_every_parameter_takes_part_in_distributed_training(tmp_path):
    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    try:
        shared = nn.parallel.DistributedDataParallel(every_layer())
        results(shared)
        shared.zero_grad()
        torch.testing.assert_close(results(shared), results(every_layer()))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (1, 2)])
def test_a_binary_convolution_pads_as_conv2d_does(padding, mode):
    options = {"padding": padding, "dilation": (1, 2), "padding_mode": mode}
    binary, plain = BinaryConv2d(2, 3, (2, 3), **options), torch.nn.Conv2d(2, 3, (2, 3), **options)
    plain.load_state_dict({"weight": binary.weight.sign(), "bias": binary.bias})
    x = torch.randn(2, 2, 5, 6)
    torch.testing.assert_close(binary(x), plain(x))
