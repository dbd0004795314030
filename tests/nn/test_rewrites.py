"""Operations that PyTorch's exporter gets wrong or lacks. A module has many, as export is slow."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import popcnn
from popcnn import ModelError
from popcnn.runtime.model import network_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")


class Each(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return [function(x) for function in self.functions]


def assert_converts(functions, *shape):
    x = torch.randn(2, *shape)
    engine = popcnn.from_torch(Each(functions), x).compile("reference")
    for function, found in zip(functions, engine(x.numpy()), strict=True):
        np.testing.assert_allclose(found, function(x), atol=1e-4, err_msg=str(function))


def interpolations(modes, **options):
    targets = [{"size": size} for size in (1, 22)]
    targets += [{"scale_factor": factor} for factor in (0.58, 1.02, 2, 2.03)]
    targets += [{"scale_factor": 1.7, "recompute_scale_factor": True}]
    resize = partial(functional.interpolate, **options)
    return [partial(resize, mode=mode, **target) for mode in modes for target in targets]


@pytest.mark.parametrize(
    ("shape", "modes"),
    [((26,), ["linear"]), ((26, 7), ["bilinear", "bicubic"]), ((3, 26, 2), ["trilinear"])],
)
def test_interpolation_reads_pytorchs_positions(shape, modes):
    functions = interpolations(["nearest", "nearest-exact", *modes])
    assert_converts(functions + interpolations(modes, align_corners=True), 2, *shape)


def test_antialiased_and_area_interpolation():
    functions = interpolations(["bilinear", "bicubic"], antialias=True)
    functions += interpolations(["bilinear"], antialias=True, align_corners=True)
    functions += [partial(functional.interpolate, size=(7, 12), mode="area")]
    functions += [partial(functional.interpolate, scale_factor=(0.7, 2.5), mode="bilinear")]
    assert_converts(functions, 2, 50, 9)


def test_an_even_enlargement_stays_a_repetition():
    module = nn.Sequential(nn.Upsample(scale_factor=(2, 3)))
    graph = network_of(popcnn.from_torch(module, torch.randn(1, 2, 3, 4))).graph
    assert {type(node.operation).__name__ for node in graph.nodes} == {"Upsample"}


def test_average_pools_with_a_divisor_and_adaptive_max_pools():
    pools = [
        nn.AvgPool2d(2, divisor_override=1),
        nn.AvgPool2d((3, 2), 2, 1, ceil_mode=True, count_include_pad=False, divisor_override=5),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        lambda x: functional.avg_pool3d(x[:, None], 2, ceil_mode=True, divisor_override=-3),
    ]
    pools += [nn.AdaptiveMaxPool2d(size) for size in (1, 3, (4, None), (16, 10))]
    pools += [lambda x: functional.adaptive_max_pool1d(x.flatten(2), 5)]
    pools += [lambda x: functional.adaptive_max_pool3d(x[:, None], (2, 3, 4))]
    assert_converts(pools, 3, 8, 7)


def test_chunks_and_splits():
    functions = [
        lambda x: torch.cat(x.chunk(3, dim=1)[::-1], 1),
        lambda x: torch.chunk(x, 2, -1)[1],
        lambda x: torch.split(x, 3, 2)[-1],
        lambda x: x.split([2, 5], dim=1)[1],
    ]
    assert_converts(functions, 7, 4, 5)


def test_fake_quantisers_of_any_range():
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 3, -2], dtype=torch.int32)
    functions = [
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15),
        lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
    ]
    assert_converts(functions, 3, 4, 5)


def prepared(version):
    layers = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
    module = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    module.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(quantization.fuse_modules_qat(module, ["1", "2", "3"]))


@pytest.mark.parametrize("version", [0, 1], ids=["plain quantisers", "fused quantisers"])
def test_quantisation_aware_modules_run_as_int8_with_their_present_scales(version):
    module, x = prepared(version), torch.randn(4, 3, 8, 8)
    module(x)
    state = copy.deepcopy(module.state_dict())
    engine = popcnn.from_torch(module, 3 * x).compile("reference")
    torch.testing.assert_close(module.state_dict(), state)
    assert [stage.precision for stage in engine.summary().stages].count("int8 x int8") == 2
    expected = module.eval().apply(quantization.disable_observer)(x).detach()
    steps = np.abs(engine(x.numpy()) - expected.numpy()) / module[4].activation_post_process.scale
    assert steps.max() < 1.01
    assert steps.mean() < 0.05


def test_a_quantiser_without_a_scale_is_refused():
    with pytest.raises(ModelError, match=r"'0\.activation_post_process' has seen no data"):
        popcnn.from_torch(prepared(1), torch.randn(1, 3, 8, 8))
