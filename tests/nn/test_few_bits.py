"""Quantizers that people write by hand, and torch.ao's, give PyTorch's answers at their widths."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn import functional

import popcnn
from tests.support import precisions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
FILTER = (1, 2, 3)


def through(x, y):
    return x + (y - x).detach()


def dorefa(bits):
    def rounded(x):
        return through(x, torch.round(x * (2**bits - 1)) / (2**bits - 1))

    def weights(w):
        return 2 * rounded(w.tanh() / (2 * w.tanh().abs().max()) + 0.5) - 1

    return lambda x: rounded(x.clamp(0, 1)), weights


def lsq(step, low, high, offset=0.0):
    def quantized(x):
        steps = ((x - offset) / step).clamp(low, high)
        return through(steps, steps.round()) * step + offset

    return quantized


def twn(w):
    kept = w.abs() > 0.7 * w.abs().mean(FILTER, keepdim=True)
    scale = (w.abs() * kept).sum(FILTER, keepdim=True) / kept.sum(FILTER, keepdim=True)
    return through(w, w.sign() * kept * scale)


def sign(x):
    return torch.where(x >= 0, 1.0, -1.0)


def two_learnt_values(w):
    centre = w.mean(FILTER, keepdim=True)
    return w.std(FILTER, keepdim=True) * sign(w - centre) + centre


def xnor(w):
    return sign(w) * w.abs().mean(FILTER, keepdim=True)


# The quantizers of the input and the weights, and the precisions of the layer's stages.
HAND_WRITTEN = {
    "DoReFa": (*dorefa(2), ["uint2 x int2"]),
    "DoReFa of 8 bits": (*dorefa(8), ["int8 x int8"] * 2),
    "LSQ": (lsq(0.31, 0, 7), lsq(0.4, -4, 3), ["uint3 x int3"]),
    "LSQ+": (lsq(0.31, 0, 15, -0.5), lsq(0.4, -2, 1), ["float32 x float32", "uint4 x int2"]),
    "TWN": (lambda x: x.sign() * (x.abs() > 0.4), twn, ["uint2 x ternary"]),
    "0 and 1": (lambda x: (x > 0.5).float(), xnor, ["bits x bits"]),
    "AdaBin": (
        lambda x: 0.7 * (sign((x - 0.3) / 0.7) + 0.3),
        two_learnt_values,
        ["bits x bits", "bits x bits", "float32 x float32"],
    ),
}


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 9, 3, 3) + 0.1)

    def forward(self, x):
        layers = HAND_WRITTEN.values()
        return [functional.conv2d(f(x), g(self.weight), padding=1) for f, g, _ in layers]


def test_hand_written_quantizers():
    module, x = HandWritten(), torch.randn(3, 9, 5, 7)
    model = popcnn.from_torch(module, x)
    assert sorted(precisions(model)) == sorted(
        p for *_, each in HAND_WRITTEN.values() for p in each
    )
    for name, y, wanted in zip(
        HAND_WRITTEN, model.compile("cpu")(x.numpy()), module(x), strict=True
    ):
        np.testing.assert_allclose(y, wanted.detach(), 0, 3e-5, err_msg=name)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.LeakyReLU(0.2))
        self.join, self.last = torch.ao.nn.quantized.FloatFunctional(), nn.Linear(72, 5)

    def forward(self, x):
        x = self.stem(self.enter(x))
        x = functional.max_pool2d(self.join.add_relu(self.branch(x), x), 2)
        return self.leave(self.last(x.flatten(1)))


FOUR_BITS = quantization.QConfig(
    quantization.FakeQuantize.with_args(quant_min=0, quant_max=15),
    quantization.FakeQuantize.with_args(
        observer=quantization.PerChannelMinMaxObserver,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
        quant_min=-7,
        quant_max=7,
    ),
)


def fake_quantized(x):
    module = quantization.fuse_modules_qat(Residual(), ["stem.0", "stem.1"])
    module.qconfig = FOUR_BITS
    quantization.prepare_qat(module, inplace=True)(x)
    return module.eval().apply(quantization.disable_observer)


def converted(x):
    return quantization.convert(fake_quantized(x))


def converted_from_fx(x):
    mapping = quantization.QConfigMapping().set_global(FOUR_BITS)
    module = quantize_fx.prepare_qat_fx(Residual(), mapping, (x,))
    module(x)
    return quantize_fx.convert_to_reference_fx(module.eval())


@pytest.mark.parametrize(
    ("make", "precision"),
    # A quantised tensor saturates at its type's limits, whatever its quantizer's were.
    [
        (fake_quantized, "uint4 x int4"),
        (converted, "int8 x int8"),
        (converted_from_fx, "int8 x int8"),
    ],
)
def test_torch_ao_with_narrow_ranges(make, precision):
    x = torch.randn(8, 3, 6, 6)
    module = make(x)
    model = popcnn.from_torch(module, x)
    assert precisions(model) == [precision] * 3
    last = model.compile("reference").summary().stages[-1]
    assert last.name.startswith("last") and last.parameter_bytes < 360 / 2 + 5 * 20
    wanted = module(2 * x).detach().numpy()
    np.testing.assert_allclose(model.compile("cpu")(2 * x.numpy()), wanted, 0, 1e-6)
    assert len(np.unique(wanted)) > 8


class Decomposed(nn.Module):
    """As `torchao`'s `convert_pt2e` writes a layer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-2, 2, (4, 3, 3, 3), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(4))

    def forward(self, x):
        ops, grid = torch.ops.quantized_decomposed, (0.3, 2, 0, 7, torch.uint8)
        x = ops.dequantize_per_tensor.default(ops.quantize_per_tensor.default(x, *grid), *grid)
        weight = ops.dequantize_per_channel(self.weight, self.scales, None, 0, -2, 1, torch.int8)
        return functional.conv2d(x, weight, padding=1)


def test_decomposed_quantizers_keep_their_limits():
    module, x = Decomposed(), 3 * torch.randn(2, 3, 4, 4)
    model = popcnn.from_torch(module, x)
    assert precisions(model) == ["uint3 x int2"]
    np.testing.assert_allclose(model.compile("reference")(x.numpy()), module(x), 0, 1e-5)


def test_dynamic_quantisation_is_refused_by_name():
    module = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))
    with pytest.raises(popcnn.ModelError, match=r"layer '0' runs quantized\.linear_dynamic"):
        popcnn.from_torch(module, torch.randn(1, 4))
