import pytest
import torch
from torch import nn

from popcnn import InputError, ModelError
from popcnn.nn import QuantConv2d, QuantLinear, quantized
from popcnn.nn.quantizing import Bits


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.left, self.right, self.unused = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.signed, self.head = nn.Conv2d(8, 8, 3), nn.Linear(8, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.signed(self.left(x) + self.right(x)).mean((2, 3)))


@pytest.mark.parametrize(
    ("given", "bits"),
    [(8, (8, 8)), ("1,3", (1, 3)), (" Ternary, 4", ("ternary", 4)), ((4, "2"), (4, 2))],
)
def test_bits_are_read_as_users_write_them(given, bits):
    assert Bits.of(given) == bits


@pytest.mark.parametrize("given", ["", "5", "1,2,3", "4.4", 16, None])
def test_other_bits_are_refused(given):
    with pytest.raises(InputError, match="1, 2, 3, 4, 8 or ternary"):
        Bits.of(given)


def test_inner_layers_get_quantizers_that_suit_their_input():
    module, x = Branches(), 50 * torch.randn(8, 3, 7, 7)
    low = quantized(module, "ternary,4", x)
    converted = [name for name, layer in low.named_modules() if type(layer) is QuantConv2d]
    assert converted == ["left", "right", "signed"] and type(module.left) is nn.Conv2d
    assert low.left.input_quantizer is low.right.input_quantizer
    assert [low.get_submodule(x).input_quantizer.low for x in converted] == [0, 0, -8]
    assert low.signed.kernel_quantizer.bit_width == "ternary"
    assert all(torch.equal(low.state_dict()[key], y) for key, y in module.state_dict().items())


def test_eight_bits_stay_near_the_float_network_at_any_scale():
    module, x = Branches().eval(), 50 * torch.randn(8, 3, 7, 7)
    low = quantized(module, dict.fromkeys(["stem.0", "signed", "head"], 8), x)
    assert (type(low.head), type(low.left)) == (QuantLinear, nn.Conv2d)
    assert 0 < (low(x) - module(x)).norm() < 0.02 * module(x).norm()
    with pytest.raises(ModelError, match=r"\['stem'\]"):
        quantized(module, {"stem": 4}, x)


class Reusing(nn.Module):
    """It calls one layer twice, and changes a tensor in place between two readers."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.twice = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = x.relu()
        y = self.first(x) + self.second(x.sub_(1))
        return self.twice(self.twice(y).relu())


def test_a_quantizer_suits_every_input_of_its_layer():
    torch.manual_seed(0)
    module, x = Reusing(), torch.randn(64, 16)
    wanted = module(x)
    assert (quantized(module, 8, x, keep=[])(x) - wanted).std() < 0.05 * wanted.std()
