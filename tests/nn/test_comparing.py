import numpy as np
import pytest
import torch
from torch import nn

import popcnn
from popcnn import ModelError
from popcnn.nn import BinaryConv2d, Sign


class Mistraced(nn.Module):
    """Stands for an operation that the exporter gets wrong."""

    def __init__(self, traced):
        super().__init__()
        self.traced = traced

    def forward(self, x):
        return self.traced(x) if torch.compiler.is_exporting() else x


class BareSign(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 1, 1).round())  # whose zeros stay zeros

    def forward(self, x):
        return torch.conv2d(x.sign(), self.weight.sign())


class Ties(nn.Conv2d):
    """Many of its sums are 0 but for rounding, so their signs depend on the order of adding."""

    def forward(self, x):
        return torch.conv2d(x, 0.1 * self.weight.sign(), padding=1)


def chaotic(*late):
    layers = [Sign(), Ties(16, 16, 3), Sign()]
    for _ in range(3):
        layers += [BinaryConv2d(16, 16, 3, padding=1), Sign()]
    return nn.Sequential(*layers, *late, BinaryConv2d(16, 16, 3), Sign(), BinaryConv2d(16, 4, 3))


def test_a_fault_that_the_example_hides_is_found_on_random_input():
    module = Mistraced(lambda x: 1.01 * x)
    with pytest.raises(ModelError, match=r"Mistraced.*random input, output 0 differs by 0\.99%"):
        popcnn.from_torch(module, torch.zeros(1, 3, 4, 4))


def test_flips_that_spread_are_no_fault():
    module, x = chaotic(), torch.randn(1, 16, 12, 12)
    found = popcnn.from_torch(module, x).compile("reference")(x.numpy())
    assert np.mean(np.abs(found - module(x).detach().numpy()) > 1) > 0.5


def test_a_fault_behind_such_flips_is_found_and_named():
    module = chaotic(nn.Conv2d(16, 16, 1), Mistraced(lambda x: 1.01 * x), nn.Tanh())
    with pytest.raises(ModelError, match="on the example, layer '10' differs"):
        popcnn.from_torch(module, torch.randn(1, 16, 12, 12))


@pytest.mark.parametrize("zero_sign", [1, -1])
def test_the_sign_of_zero_is_no_fault(zero_sign):
    module, x = BareSign(), torch.zeros(1, 4, 3, 3)
    found = popcnn.from_torch(module, x, zero_sign=zero_sign).compile("reference")(x.numpy())
    np.testing.assert_array_equal(found, module(x + zero_sign).detach())


def test_pytorchs_random_state_and_settings_stay():
    class Drawing(nn.Linear):
        def forward(self, x):
            torch.rand(3)
            return super().forward(x)

    module, x = Drawing(3, 2), torch.randn(1, 3)
    state = torch.get_rng_state()
    popcnn.from_torch(module, x)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.backends.cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.gpu
def test_a_module_on_a_gpu_is_compared_in_full_precision():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    layers = (nn.Conv2d(64, 64, 3), nn.Upsample(scale_factor=2.5), nn.AdaptiveMaxPool2d(3))
    module, x = nn.Sequential(*layers, nn.Upsample(5, mode="bilinear")), torch.randn(1, 64, 18, 18)
    expected, state = module(x).detach(), torch.cuda.get_rng_state()
    found = popcnn.from_torch(module.cuda(), x).compile("reference")(x.numpy())
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert torch.equal(torch.cuda.get_rng_state(), state)
