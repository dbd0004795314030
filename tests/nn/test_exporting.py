import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import popcnn
from popcnn import InputError, ModelError
from popcnn.nn import binarize


class CustomSign(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        signs = x.new_empty(x.shape)
        signs[x >= 0] = 1
        signs[x < 0] = -1
        return signs

    @staticmethod
    def backward(context, gradient):
        return gradient


class WithFunction(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(CustomSign.apply(x), CustomSign.apply(self.weight), self.bias)


class WithData(nn.Conv2d):
    """Overwrites its input and weights behind autograd's back, as BinaryNet's code does."""

    def forward(self, x):
        x.data = x.data.sign()
        if not hasattr(self.weight, "latent"):
            self.weight.latent = self.weight.data.clone()
        self.weight.data = self.weight.latent.sign()
        sums = functional.conv2d(x, self.weight)
        sums += self.bias.view(1, -1, 1, 1).expand_as(sums)
        return sums


class WithDetach(nn.Conv2d):
    """Adds and takes away stand-ins, piece by piece, as Bi-Real's code does."""

    def forward(self, x):
        curve = -torch.ones_like(x)
        for edge, piece in [(-1, x * x + 2 * x), (0, 2 * x - x * x), (1, 1)]:
            below = (x < edge).type(torch.float32)
            curve = curve * below + piece * (1 - below)
        signs = x.sign().detach() - curve.detach() + curve
        scaled = self.weight.abs().mean((1, 2, 3), keepdim=True) * self.weight.sign()
        clipped = self.weight.clamp(-1, 1)
        return functional.conv2d(signs, scaled.detach() - clipped.detach() + clipped)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout()

    def forward(self, image, vector):
        features = self.drop(self.norm(self.conv(image)))
        return {"map": features + vector[..., None, None], "mean": features.mean((2, 3)).squeeze()}


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class BranchingOnABuffer(nn.Module):
    """Its buffer depends on the input by the time of the `if`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total[:1].copy_(x.sum())
        return x if self.total[0] > 0 else -x


class Configured(nn.Module):
    def __init__(self, is_on):
        super().__init__()
        self.register_buffer("is_on", torch.tensor([is_on]))
        self.bits = nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        if self.is_on.to(x) == 0:
            return x + self.bits.item()
        return x * 2 ** int(self.bits.round())


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x * Counting.calls


def binary_stages(engine):
    return [stage.precision for stage in engine.summary().stages].count("bits x bits")


def assert_matches(engine, module, x):
    with torch.no_grad():
        expected = module.eval()(x.clone()).numpy()
    np.testing.assert_allclose(engine(x.numpy()), expected, atol=1e-4 * np.abs(expected).max())


def test_peoples_own_signs_run_on_binary_kernels():
    kinds = (WithFunction, WithData, WithDetach)
    module = nn.Sequential(*(m for kind in kinds for m in (kind(8, 8, 3), nn.BatchNorm2d(8))))
    x, state = torch.randn(3, 8, 9, 9), copy.deepcopy(module.state_dict())
    engine = popcnn.from_torch(module, x).compile("cpu")
    torch.testing.assert_close(module.state_dict(), state)
    assert binary_stages(engine) == 3
    assert_matches(engine, module, x)


def test_a_binarized_network_runs_on_binary_kernels():
    layers = (nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Flatten())
    module = binarize(nn.Sequential(*layers, nn.Linear(72, 9), nn.Linear(9, 2)))
    x = torch.randn(3, 3, 5, 5)
    engine = popcnn.from_torch(nn.DataParallel(module), x.numpy()).compile("cpu")
    assert binary_stages(engine) == 2
    assert_matches(engine, module.cpu(), x)  # DataParallel moves it to a GPU


def test_several_inputs_and_outputs_at_any_batch_size_in_eval_mode(capfd):
    module, inputs = TwoWays(), (torch.randn(5, 2, 4, 4), torch.randn(5, 3))
    module.conv.eval()
    model = popcnn.from_torch(module, tuple(x[:2] for x in inputs))
    assert capfd.readouterr() == ("", "")
    assert [layer.training for layer in module.modules()] == [True, False, True, True]
    engine, arrays = model.compile("cpu"), [x.numpy() for x in inputs]
    for found, expected in zip(engine(*arrays), module.eval()(*inputs).values(), strict=True):
        np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
    assert "norm" in engine.trace(*arrays)


def test_brevitas_layers_match_brevitas():
    from brevitas import nn as qnn
    from brevitas.quant import SignedBinaryActPerTensorConst, SignedBinaryWeightPerTensorConst

    module = nn.Sequential(
        qnn.QuantIdentity(act_quant=SignedBinaryActPerTensorConst),
        qnn.QuantConv2d(8, 8, 3, weight_quant=SignedBinaryWeightPerTensorConst),
        qnn.QuantReLU(bit_width=4),
        qnn.QuantConv2d(8, 4, 3, weight_bit_width=4),
    )
    x = torch.randn(3, 8, 6, 6)
    module(x)  # sets the activation's scale
    engine = popcnn.from_torch(module, x).compile("cpu")
    assert binary_stages(engine) == 1
    assert_matches(engine, module, x)


def test_a_quant_tensor_is_its_value():
    from brevitas import nn as qnn

    module = nn.Sequential(
        qnn.QuantIdentity(bit_width=4, return_quant_tensor=True),
        nn.Upsample(scale_factor=2.1),
        qnn.QuantConv2d(3, 4, 3, weight_bit_width=4, return_quant_tensor=True),
        qnn.QuantReLU(bit_width=4, return_quant_tensor=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        qnn.QuantLinear(144, 5, bias=False, return_quant_tensor=True),
    )
    x = torch.randn(3, 3, 7, 7)
    module(x)  # sets the activations' scales
    found = popcnn.from_torch(module, x).compile("reference")(x.numpy())
    np.testing.assert_allclose(found, module.eval()(x).value.detach(), atol=1e-5)


def test_a_compiled_module_is_its_original():
    module, x = nn.Sequential(nn.Linear(3, 2)), torch.randn(2, 3)
    engine = popcnn.from_torch(torch.compile(module, backend="eager"), x).compile("reference")
    assert list(engine.trace(x.numpy()))[-1] == "0"
    assert_matches(engine, module, x)


def test_python_may_read_buffers_and_parameters():
    module, x = nn.Sequential(Configured(0), Configured(1), Configured(0)), torch.randn(2, 3)
    found = popcnn.from_torch(module, x).compile("reference")(x.numpy())
    np.testing.assert_allclose(found, (x + 3) * 8 + 3, rtol=1e-5)


@pytest.mark.parametrize(
    ("module", "example", "error", "message"),
    [
        (Branching(), torch.ones(1, 2), ModelError, "cannot trace Branching.*values"),
        (BranchingOnABuffer(), torch.ones(1, 2), ModelError, "cannot trace Branching.*values"),
        (Counting(), torch.ones(1, 2), ModelError, "other answers"),
        (nn.Linear(3, 1), torch.ones(1, 2), ModelError, "Linear fails on the example: mat1"),
        (nn.Linear(3, 1), (1, 3), InputError, "batch of floats.*not int"),
        (nn.Linear(3, 1), torch.ones(1, 3).byte(), InputError, "not torch.uint8"),
        ({}, torch.ones(1, 3), ModelError, "not dict"),
    ],
)
def test_failures_are_explained(module, example, error, message):
    with pytest.raises(error, match=message):
        popcnn.from_torch(module, example)
