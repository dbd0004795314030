import numpy as np
import pytest
import torch

import popcnn
from benchmarks.modern_networks import binary_module
from popcnn import ModelError
from popcnn.formats.sbnn import NAMED_NETWORKS
from popcnn.formats.sbnn.architecture import read_architecture
from popcnn.nn import BinaryConv2d, BinaryLinear, QuantConv2d, zoo

# These are only wider or longer than reactnet-tiny and cifar10-vgg.
ENLARGED = ("reactnet-small", "imagenet-vgg16")
BINARY = [name for name in zoo.NAMES if "binary" in name or not name.startswith("resnet")]
# After this many distinct blocks, a network's blocks differ from earlier ones only in width.
DISTINCT_BLOCKS = {"reactnet-tiny": 2, "reactnet-a": 6, "bireal18": 3, "quicknet": 3}
DISTINCT_BLOCKS["resnet13-binary"] = 3


def shortened(name, input_shape, build=zoo.build):
    """Export is slow, and a second block of the same kind would show nothing new."""
    module = build(name, 10, input_shape)
    if name in DISTINCT_BLOCKS:
        blocks = list({repr(x): x for x in module.blocks}.values())
        module.blocks = torch.nn.Sequential(*blocks[: DISTINCT_BLOCKS[name]])
        module.head.dense = torch.nn.LazyLinear(10)
    return module


@pytest.mark.parametrize("name", [name for name in BINARY if name not in ENLARGED])
def test_a_network_runs_on_binary_kernels_and_matches_pytorch(name, monkeypatch):
    monkeypatch.setattr(zoo, "build", shortened)
    shape = (3, 21, 32) if name.startswith(("imagenet", "reactnet-a", "bireal")) else (2, 9, 12)
    module = binary_module(name, shape)
    x = torch.randint(-128, 128, (5, *shape), generator=torch.Generator().manual_seed(0)) / 64
    engine = popcnn.from_torch(module, x).compile("cpu", threads=1)

    layers = sum(isinstance(layer, BinaryConv2d | BinaryLinear) for layer in module.modules())
    reads_floats = name in NAMED_NETWORKS and name != "mnist-mlp"
    precisions = [stage.precision for stage in engine.summary().stages]
    assert precisions.count("bits x bits") == layers - reads_floats

    with torch.no_grad():
        expected = module(x).numpy()
    errors = np.abs(engine(x.numpy()) - expected).max(axis=1) / np.abs(expected).max()
    # A value within rounding of a threshold can flip a bit, and so change one image's scores.
    assert np.sum(errors > 1e-4) <= 1


@pytest.mark.parametrize(("name", "count"), [("resnet11-w32", 9), ("resnet13", 11)])
def test_bits_reach_all_layers_but_the_first_and_the_last(name, count):
    module = zoo.build(name, 3, (1, 5, 6), bits="ternary,3")
    layers = [x for x in module.modules() if isinstance(x, torch.nn.Conv2d | torch.nn.Linear)]
    assert [type(x) for x in layers] == [torch.nn.Conv2d, *[QuantConv2d] * count, torch.nn.Linear]
    quantizers = [(x.kernel_quantizer, x.input_quantizer) for x in layers[1:-1]]
    assert {(w.low, w.high, a.low, a.high) for w, a in quantizers} == {(-1, 1, 0, 7)}


def on_meta(name, *arguments):
    with torch.device("meta"):
        return zoo.build(name, *arguments)


@pytest.mark.parametrize(
    ("name", "millions"), [("bireal18", 11.7), ("quicknet", 13.2), ("reactnet-a", 29.3)]
)
def test_the_published_networks_have_their_sizes(name, millions):
    assert round(sum(p.numel() for p in on_meta(name).parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("name", NAMED_NETWORKS)
def test_sbnns_networks_have_the_shapes_of_their_files(name):
    paper = read_architecture(NAMED_NETWORKS[name])
    module = on_meta(name)
    x, saved = torch.zeros(2, *zoo.default_input_shape(name), device="meta"), None
    for stated, layer in zip(paper.layers, module.layers.values(), strict=True):
        x, saved = layer(x, saved)
        assert x.shape[1:] == stated.output_shape


@pytest.mark.parametrize(
    "name", ["quicknet", "bireal18", "reactnet-a", "resnet13-binary", "cifar10-resnet14"]
)
def test_gradients_reach_every_parameter(name):
    module = zoo.build(name, 3, (1, 5, 6))
    torch.nn.functional.cross_entropy(
        module(torch.randn(6, 1, 5, 6)), torch.arange(6) % 3
    ).backward()
    assert all(p.grad is not None for p in module.parameters() if p.requires_grad)
    assert next(module.parameters()).grad.any()


@pytest.mark.parametrize(("name", "bits"), [("resnet13", "1,3"), ("resnet13-binary", None)])
def test_compiling_keeps_the_gradients(name, bits):
    """PyTorch 2.11's compiler gave 0 for a custom function that ended in a needless `to`."""
    module, x = zoo.build(name, bits=bits).blocks[0], torch.randn(4, 32, 6, 6)
    eager, compiled = (
        torch.autograd.grad(run(x).square().sum(), list(module.parameters()))
        for run in (module, torch.compile(module, backend="aot_eager", fullgraph=True))
    )
    assert all(gradient.any() for gradient in eager)
    torch.testing.assert_close(compiled, eager)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["resnet"], "bireal18"), (["quicknet", 0], "one class"), (["quicknet", 2, (8, 8)], "height")],
)
def test_wrong_requests_are_explained(arguments, message):
    with pytest.raises(ModelError, match=message):
        zoo.build(*arguments)
