"""Networks that Brevitas builds give Brevitas's answers, by both ways in."""

import sys
from unittest import mock

import numpy as np
import pytest

import popcnn

pytest.importorskip("brevitas")

import torch
from brevitas import nn as qnn
from brevitas.export import export_onnx_qcdq, export_qonnx
from brevitas.quant import Int8WeightPerChannelFloat, ShiftedUint8ActPerTensorFloat
from brevitas_examples.bnn_pynq.models.CNV import CNV

# One of each kind of its layers: tracing takes a second for each.
FEWER_LAYERS = {
    "CNV_OUT_CH_POOL": [(64, False), (32, True)],
    "INTERMEDIATE_FC_FEATURES": [(32 * 2 * 2, 512)],
}


@pytest.fixture(scope="module", params=[1, 2], ids=["1 bit", "2 bits"])
def cnv(request):
    """The module, with norms that suit its sums; images; and its layers' precisions."""
    torch.manual_seed(0)
    bits, x = request.param, torch.randint(0, 256, (8, 3, 8, 8)) / 255
    with mock.patch.multiple(sys.modules[CNV.__module__], **FEWER_LAYERS):
        module = CNV(10, weight_bit_width=bits, act_bit_width=bits, in_bit_width=8, in_ch=3)
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            torch.nn.init.uniform_(norm.weight, -0.5, 1.5)
            torch.nn.init.uniform_(norm.bias, -0.3, 0.3)
    with torch.no_grad():
        module(x)
    return (
        module.eval(),
        x,
        ["int8 x int8"] + ["bits x bits" if bits == 1 else "uint2 x ternary"] * 3,
    )


def _through_qonnx(module, x, folder):
    export_qonnx(module, x[:1], export_path=str(folder / "cnv.onnx"), dynamo=False)
    return popcnn.load(folder / "cnv.onnx")


def _through_torch(module, x, folder):
    return popcnn.from_torch(module, x[:1])


@pytest.mark.parametrize("convert", [_through_qonnx, _through_torch])
def test_cnv_matches_brevitas(cnv, convert, tmp_path):
    module, x, precisions = cnv
    with torch.no_grad():
        expected = module(x).numpy()
    model = convert(module, x, tmp_path)
    engine, stages = model.compile("cpu"), model.compile("reference").summary().stages
    assert [stage.precision for stage in stages] == ["-", *precisions]
    np.testing.assert_allclose(engine(x.numpy()), expected, 0, 1e-5 * np.abs(expected).max())
    assert len(np.unique(expected)) > 20


class Residual(torch.nn.Module):
    """Zero points, scales by channel, widths of 3 to 8 bits, and a truncating pool."""

    def __init__(self):
        super().__init__()
        self.input = qnn.QuantIdentity(ShiftedUint8ActPerTensorFloat, return_quant_tensor=True)
        self.first = qnn.QuantConv2d(3, 8, 3, padding=1, weight_quant=Int8WeightPerChannelFloat)
        self.second = qnn.QuantConv2d(8, 8, 3, padding=1, weight_bit_width=4)
        self.relus = torch.nn.ModuleList(
            qnn.QuantReLU(bit_width=4, return_quant_tensor=True) for _ in range(2)
        )
        self.pool = qnn.TruncAvgPool2d(3, bit_width=4)
        self.last = qnn.QuantLinear(32, 5, weight_bit_width=3)

    def forward(self, x):
        x = self.relus[0](self.first(self.input(x)))
        return self.last(self.pool(self.relus[1](self.second(x) + x.value)).value.flatten(1))


@pytest.mark.parametrize("export", [export_qonnx, export_onnx_qcdq])
def test_a_residual_network_of_mixed_widths(export, tmp_path):
    torch.manual_seed(0)
    module, x = Residual(), torch.randn(8, 3, 6, 6)
    with torch.no_grad():
        module(x)
        expected = module.eval()(x).numpy()
    export(module, x[:1], export_path=str(tmp_path / "residual.onnx"), dynamo=False)
    engine = popcnn.load(tmp_path / "residual.onnx").compile("reference")
    assert {stage.precision for stage in engine.summary().stages} == {
        "-",
        "int8 x int8",
        "uint4 x int4",
        "uint4 x int3",
    }
    np.testing.assert_allclose(engine(x.numpy()), expected, 0, 1e-5 * np.abs(expected).max())
