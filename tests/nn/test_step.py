import copy

import numpy as np
import pytest
import torch
from torch import nn

from popcnn.nn import BinaryConv2d
from popcnn.nn.optimizer import Optimizer, orthogonalized
from popcnn.nn.step import Step, cutmix, draw_boxes


def make_network(seed=0, device="cpu"):
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 16, 3, bias=False), nn.ReLU()),
        *(BinaryConv2d(16, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)),
        *(nn.Conv2d(8, 8, 2, groups=8), nn.Flatten(), nn.Linear(8, 3)),
    )
    return network.to(device, memory_format=torch.channels_last)


def make_batch(count=32, device="cpu"):
    inputs = torch.randn(count, 2, 6, 6, generator=torch.Generator().manual_seed(count))
    return inputs.to(device), torch.arange(count, device=device) % 3


@pytest.mark.parametrize("shape", [(2, 8, 40), (1, 40, 8)])
def test_orthogonalizing_keeps_singular_vectors_and_evens_their_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-6
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalized(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert torch.allclose(values, diagonal.diag_embed(), atol=1e-4)
    assert 0.65 < diagonal.min() <= diagonal.max() < 1.25
    assert not orthogonalized(torch.zeros(shape)).any()


def test_muon_moves_hidden_filters_by_its_rate():
    network = make_network()
    before, optimizer = copy.deepcopy(network), Optimizer(network, 0.01, muon_rate=0.002)
    Step(network, optimizer)(*make_batch(), rate=0.5)
    moved = [(network[n].weight - before[n].weight).square().mean().sqrt() for n in (0, 2, 4)]
    assert [x.item() for x in moved] == pytest.approx([0.005, 0.001, 0.005], rel=0.25)
    assert [key for key in optimizer.state() if "muon" in key] == ["muon.2.weight", "muon.4.weight"]


@pytest.mark.parametrize("muon_rate", [0, 0.002])
def test_only_float_filters_decay(muon_rate):
    network = make_network()
    before, optimizer = copy.deepcopy(network), Optimizer(network, 0.01, muon_rate, decay=0.2)
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.set_rate(0.5)
    optimizer.step()
    for name, parameter in network.named_parameters():
        factor = 0.9 if name in ("0.weight", "2.weight", "6.weight", "8.weight") else 1
        assert torch.allclose(parameter, before.get_parameter(name) * factor)


def test_a_student_follows_its_teacher_and_not_the_labels():
    inputs, classes = make_batch()
    teacher, student = make_network(1), make_network(2)
    for network, its_teacher, targets in (
        (teacher, None, classes),
        (student, teacher, classes * 0),
    ):
        step = Step(network, Optimizer(network, 0.02, 0.004), its_teacher)
        for number in range(60):
            step(inputs, targets, 1 - number / 60)
    assert torch.equal(student(inputs).argmax(1), classes)


def test_cutmix_gives_each_class_its_share_of_the_pixels():
    classes = torch.arange(200) % 3
    inputs = classes.reshape(-1, 1, 1, 1).expand(200, 2, 5, 9).float()
    boxes = torch.as_tensor(draw_boxes(np.random.default_rng(0), 200, 5, 9))
    mixed, targets = cutmix(inputs, classes, boxes, 4)
    shares = torch.stack([(mixed == n).float().mean((1, 2, 3)) for n in range(4)], 1)
    assert torch.allclose(targets, shares)
    assert 70 < (targets.amax(1) < 1).sum() < 120


def test_training_goes_on_where_the_compiler_fails(monkeypatch):
    def fail(_):
        raise RuntimeError("no C compiler\nand more")

    monkeypatch.setattr(torch, "compile", lambda module, **_: fail)
    ours, plain = make_network(), make_network()
    with pytest.warns(UserWarning, match="slower: no C compiler$"):
        loss = Step(ours, Optimizer(ours, 0.01), compiles=True)(*make_batch(), 1)
    assert loss == Step(plain, Optimizer(plain, 0.01))(*make_batch(), 1)


@pytest.mark.gpu
def test_replayed_steps_equal_plain_ones():
    losses = {}
    for captures in (True, False):
        network = make_network(device="cuda")
        step = Step(network, Optimizer(network, 0.01, 0.002, 0.001), captures=captures)
        batches = [make_batch(count, "cuda") for count in (*[32] * 6, 20, *[32] * 5)]
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            losses[captures] = [
                step(x.roll(n, 1), y, 1 - n / 12).item() for n, (x, y) in enumerate(batches)
            ]
    assert losses[True] == pytest.approx(losses[False], rel=1e-3)
    assert losses[True][-1] < losses[True][0]
