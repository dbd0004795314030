import numpy as np
import pytest
import torch
from torch import nn

from popcnn import ModelError
from popcnn.nn import BinaryConv2d, BinaryLinear, Sign, to_model


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_model_gives_pytorchs_answers(device):
    sign = Sign()
    module = nn.Sequential(
        nn.Sequential(BinaryConv2d(3, 20, (3, 5), (1, 2), 1), nn.BatchNorm2d(20), sign),
        *(BinaryConv2d(20, 33, (2, 4), padding="same"), nn.MaxPool2d(2, ceil_mode=True)),
        *(nn.BatchNorm2d(33), nn.Flatten(), sign, nn.Dropout()),
        *(BinaryLinear(33 * 5 * 3, 40, bias=False), nn.BatchNorm1d(40, affine=False), sign),
        BinaryLinear(40, 6),
    )
    x = torch.randint(-128, 128, (32, 3, 9, 13)) / 64
    module(x)  # moves the running statistics
    for norm in (module[0][1], module[3]):
        nn.init.normal_(norm.weight)
        nn.init.normal_(norm.bias)
    engine = to_model(module, (3, 9, 13)).compile(device)
    np.testing.assert_allclose(engine(x.numpy()), module.eval()(x).detach(), atol=1e-5)
    assert {"0.2", "5", "9"} <= engine.trace(x.numpy()).keys()


@pytest.mark.parametrize("pad_value", [1, -1])
def test_pad_values_and_scales_are_converted(pad_value):
    conv = BinaryConv2d(3, 5, 3, padding=1, bias=False, pad_value=pad_value, scaled=True)
    module = nn.Sequential(Sign(), conv, Sign(), nn.Flatten(), BinaryLinear(80, 4, scaled=True))
    x = torch.randn(6, 3, 4, 4)
    engine = to_model(module, (3, 4, 4)).compile("reference")
    np.testing.assert_allclose(engine(x.numpy()), module(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Conv2d(4, 4, 1), nn.ReLU()], r"'0' \(Conv2d\), '1' \(ReLU\)"),
        ([BinaryConv2d(4, 4, 3, dilation=2)], "no dilation"),
        ([BinaryConv2d(4, 4, 3, groups=2)], "one group"),
        ([BinaryConv2d(4, 4, 3, padding=1, padding_mode="reflect")], "zero padding"),
        ([nn.MaxPool2d(3, padding=1)], "no padding"),
        ([BinaryLinear(8, 2)], "follow a Flatten"),
        ([Sign(), nn.Flatten()], "lead to a BinaryLinear"),
        ([nn.Flatten(2)], "all but the batch"),
        ([nn.Flatten(), nn.BatchNorm1d(256)], "before the Flatten"),
        ([nn.BatchNorm2d(4, track_running_stats=False)], "running statistics"),
        ([BinaryConv2d(3, 4, 3)], "4 input channels"),
    ],
)
def test_what_cannot_be_converted_is_named(layers, message):
    with pytest.raises(ModelError, match=message):
        to_model(nn.Sequential(*layers), (4, 8, 8))
