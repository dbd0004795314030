"""Networks as their frameworks write them: the same answers, and no needless stage."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from popcnn import ModelError
from tests.formats.onnx.graphs import Sketch, assert_as_runtime, imported, stages_of
from tests.support import assert_close

TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def conv_norm(inputs, outputs, size, stride=1):
    norm = nn.BatchNorm2d(outputs)
    for values in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
        values.uniform_(0.5, 1.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = conv_norm(3, 8, 7, 2), conv_norm(8, 16, 1, 2)
        self.first = nn.Sequential(conv_norm(8, 8, 3), nn.ReLU(), conv_norm(8, 8, 3))
        self.second = nn.Sequential(conv_norm(8, 16, 3, 2), nn.ReLU(), conv_norm(16, 16, 3))
        self.head = nn.Sequential(nn.Linear(16, 12), nn.BatchNorm1d(12))

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = (self.first(x) + x).relu()
        x = (self.second(x) + self.down(x)).relu()
        return self.head(functional.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


class Medley(nn.Module):
    """The ways in which mobile networks, detectors and transformers move values."""

    def __init__(self):
        super().__init__()
        self.stem, self.gate = (
            nn.Conv2d(12, 8, 3, padding=1, padding_mode="reflect"),
            nn.Linear(8, 8),
        )
        self.norm, self.groups = nn.LayerNorm(8), nn.GroupNorm(2, 8)
        self.up, self.qkv = nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Linear(8, 24)
        self.token = nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, x):
        corners = [x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]
        x = functional.silu(self.stem(torch.cat(corners, 1)))
        x = x * functional.hardsigmoid(self.gate(x.mean((2, 3))))[..., None, None]
        batch, _, height, width = x.shape
        x = x.view(batch, 2, 4, height, width).transpose(1, 2).reshape(batch, 8, height, width)
        x = functional.gelu(self.norm(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        large = self.up(self.groups(x)) + functional.interpolate(x, scale_factor=2, mode="bilinear")
        tokens = torch.cat([self.token.expand(batch, -1, -1), x.flatten(2).transpose(1, 2)], 1)
        q, k, v = self.qkv(tokens).reshape(batch, -1, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        attended = (q @ k.transpose(-2, -1)).softmax(-1) @ v
        return functional.pixel_shuffle(large, 2), attended[:, :, 0], x.flatten(1).argmax(1)


class AddsIntoLastChannels(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        x = self.wide(x)
        y = x.clone()
        y[:, -2:] += self.narrow(x)
        return y


def exported(kind, opset, batch):
    """With an opset, by the older exporter, which folds no batch norm here."""
    torch.manual_seed(0)
    module, example = kind().eval(), (torch.randn(2 if batch == "N" else batch, 3, 16, 24),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if opset is None:
            shapes = ({0: batch},) if batch == "N" else None
            program = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False)
            return module, program.model_proto
        file, axes = io.BytesIO(), {"x": {0: batch}} if batch == "N" else None
        settings = {"opset_version": opset, "do_constant_folding": False, "dynamic_axes": axes}
        torch.onnx.export(module, example, file, dynamo=False, input_names=["x"], **settings)
    return module, onnx.load_from_string(file.getvalue())


def assert_as_torch(module, proto, device="reference"):
    model, x = imported(proto), torch.randn(3, 3, 16, 24)
    outputs, expected = model.compile(device)(x.numpy()), module(x)
    if not isinstance(expected, tuple):
        outputs, expected = (outputs,), (expected,)
    for output, wanted in zip(outputs, expected, strict=True):
        assert_close(output, wanted.detach().numpy(), tolerance=1e-5)
    return model


@pytest.mark.parametrize(("opset", "batch"), [(7, 1), (9, "N"), (13, 4), (None, "N")])
def test_a_resnet_is_its_convolutions_and_pools(opset, batch):
    stages = stages_of(assert_as_torch(*exported(ResNet, opset, batch)))
    layers = ["conv7x7", "maxpool", *["conv3x3"] * 4, "conv1x1", "meanpool", "dense"]
    assert [steps.split()[0] for steps in stages] == layers


@pytest.mark.parametrize(("opset", "batch"), [(11, "N"), (17, 1), (20, 4)])
def test_a_medley_runs_at_any_batch_size(opset, batch):
    assert_as_torch(*exported(Medley, opset, batch))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_medley_compiled(device):
    assert_as_torch(*exported(Medley, 17, "N"), device)


@pytest.mark.parametrize(("opset", "batch"), [(13, 1), (13, "N"), (None, "N")])
def test_an_assignment_to_a_slice(opset, batch):
    model = assert_as_torch(*exported(AddsIntoLastChannels, opset, batch))
    assert "rearrange" not in stages_of(model)


def keras_style(colours):
    """As tf2onnx writes it without its optimiser: each window between a pair of transposes."""
    s = Sketch(opset=13)

    def channels_first(layer, x, *constants, **attributes):
        y = layer(s.Transpose(x, perm=TO_NCHW), *constants, **attributes)
        return s.Transpose(y, perm=TO_NHWC)

    x = s.Sub(s.Mul(s.input("N", 12, 10, colours), 1 / 128), 1.0)
    x = s.Relu(s.Add(channels_first(s.Conv, x, s.normal(8, colours, 3, 3)), s.normal(8)))
    y = channels_first(s.Conv, x, s.normal(8, 8, 3, 3), auto_pad="SAME_UPPER")
    x = s.Add(s.PRelu(s.Mul(y, s.normal(1, 1, 1, 8)), s.normal(8)), x)
    x = channels_first(s.MaxPool, x, kernel_shape=[2, 2], strides=[2, 2])
    x = s.Concat(*(channels_first(s.Conv, x, s.normal(4, 8, 1, 1)) for _ in range(2)), axis=3)
    x = s.Add(s.MatMul(s.Reshape(x, [-1, 5 * 4 * 8]), s.normal(160, 6)), s.normal(6))
    statistics = [np.abs(s.normal(6)) for _ in range(4)]
    return s.model(s.Squeeze(s.BatchNormalization(s.Unsqueeze(x, [2]), *statistics), [2]))


@pytest.mark.parametrize("colours", [1, 3])
def test_keras_transposes_cost_one_stage_and_with_pixels_none(colours):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 12, 10, colours), np.uint8)
    model = assert_as_runtime(keras_style(colours), pixels.astype(np.float32))
    layers = ["conv3x3", "conv3x3", "conv1x1", "conv1x1", "dense"]
    assert [steps.split()[0] for steps in stages_of(model)] == ["rearrange", "affine", *layers]

    for_pixels = model.with_preprocessing(scale=1)
    assert for_pixels.input_shapes == ((colours, 12, 10),)
    assert "rearrange" not in stages_of(for_pixels)
    expected = model.compile("reference")(pixels.astype(np.float32))
    assert_close(for_pixels.compile("reference")(pixels), expected)


@pytest.mark.parametrize("channels", [1, 3, 16])
def test_signs_that_are_padded_before_the_first_transpose_run_binary(channels):
    s = Sketch(opset=13)
    signs = s.Sign(s.Add(s.Sign(s.Sub(s.input("N", 7, 6, channels), 2.0)), 0.1))
    padded = s.Transpose(s.Pad(signs, [0, 1, 1, 0] * 2, 1.0), perm=TO_NCHW)
    proto = s.model(s.Conv(padded, np.sign(s.normal(8, channels, 3, 3))))
    pixels = np.random.default_rng(0).integers(0, 5, (2, 7, 6, channels), np.uint8)
    model = assert_as_runtime(proto, pixels.astype(np.float32))
    assert "resample" not in stages_of(model)
    assert "bits x bits" in str(model.compile("reference").summary())
    if channels < 16:
        expected = model.compile("reference")(pixels.astype(np.float32))
        assert_close(model.with_preprocessing(scale=1).compile("reference")(pixels), expected)


def test_a_size_that_the_export_fixed_is_named_when_another_fails():
    s = Sketch()
    proto = s.model(s.Add(s.input(1, 2, 6, 6), s.normal(1, 2, 6, 6)))
    with pytest.raises(ModelError, match=r"input shape \(2, 6, 6\).*export it for \(2, 9, 7\)"):
        imported(proto, input_shape=(2, 9, 7))
