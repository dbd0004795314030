import pytest
import torch
from torch import nn

from popcnn import ModelError
from popcnn.nn import BinaryConv2d, BinaryLinear, binarize


def float_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1, groups=8)),
        nn.Sequential(nn.Conv2d(8, 4, 3), nn.ReLU6()),
        *(nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, 2)),
    )


def binary_names(module):
    return [n for n, m in module.named_modules() if isinstance(m, BinaryConv2d | BinaryLinear)]


def test_a_copy_has_binary_hidden_layers_and_the_same_state():
    original = float_network()
    binary = binarize(original)
    assert (binary_names(binary), binary_names(original)) == (["3.0", "5"], [])
    assert (type(binary[1]), type(original[1])) == (nn.Hardtanh, nn.ReLU)
    torch.testing.assert_close(binary.state_dict(), original.state_dict())
    binary(torch.randn(4, 3, 6, 6)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in binary.parameters())


def test_signs_tell_a_relus_zeros_from_its_other_values():
    layer, x = binarize(nn.Linear(3, 1, bias=False), keep=[]), torch.tensor([[0, 0.1, 7]])
    layer.load_state_dict({"weight": torch.tensor([[-0.25, 0.5, 0.75]])})
    assert layer(x).item() == 3 * 0.5


def test_keep_names_layers_or_blocks():
    binary = binarize(float_network(), keep=["3", "0"])
    assert (binary_names(binary), type(binary[3][1])) == (["2", "5", "6"], nn.ReLU6)
    with pytest.raises(ModelError, match="stem"):
        binarize(float_network(), keep="stem")
    with pytest.raises(ModelError, match="no Conv2d or Linear"):
        binarize(nn.Linear(2, 2))
