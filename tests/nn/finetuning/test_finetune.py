from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from popcnn import Builder, PopcnnError
from popcnn.nn import finetune, quantized
from popcnn.nn.finetuning import budget, stages
from popcnn.nn.finetuning.augmentation import augmented, mixed
from popcnn.nn.finetuning.learning import Learning, Student
from popcnn.nn.finetuning.results import SHIFTS, Drop, Measurement, hits
from popcnn.nn.finetuning.rounding import fit_layers
from popcnn.nn.quantizing import Bits
from popcnn.training.report import Report


def network():
    def block(inputs, filters, **options):
        conv = nn.Conv2d(inputs, filters, 3, padding=1, **options)
        return nn.Sequential(conv, nn.BatchNorm2d(filters), nn.ReLU(inplace=True))

    blocks = block(1, 16), block(16, 16, padding_mode="reflect"), block(16, 16, stride=2)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))


def stripes(count, batch=16):
    """They run across or down."""
    classes, across = torch.arange(count) % 2, torch.randn(count, 1, 8, 1).expand(-1, -1, -1, 8)
    images = torch.where(classes.bool()[:, None, None, None], across, across.mT)
    return DataLoader(TensorDataset(images, classes), batch, shuffle=True)


def test_a_module_becomes_a_low_bit_model_that_has_learnt():
    module, loader, test = network(), stripes(129), stripes(60)
    before, state = [x.clone() for x in module.state_dict().values()], torch.get_rng_state()
    result = finetune(
        module, loader, bits="ternary,4", test=test, learning_rate=0.01, distill_epochs=3
    )
    assert all(map(torch.equal, before, module.state_dict().values()))
    assert torch.equal(state, torch.get_rng_state())
    assert result.bits == {"1.0": ("ternary", 4), "2.0": ("ternary", 4)}
    images, classes = test.dataset.tensors
    right = (result.model.compile("cpu")(images.numpy()).argmax(1) == classes.numpy()).mean()
    floats, int8, low_bit = result.measurements.values()
    assert low_bit.accuracy == right >= 0.9
    assert low_bit.bytes < int8.bytes < floats.bytes
    stages = result.model.compile("cpu").summary().stages  # by whose names layers are timed
    assert all(any(x.name.startswith(f"{n}.") and x.macs for x in stages) for n in result.bits)
    assert [line.split()[0] for line in str(result).splitlines()[1:]] == list(result.measurements)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 5}, "1, 2, 3, 4, 8 or ternary"),
        ({"bits": 4, "max_drop": 1}, "not both"),
        ({"max_drop": 1}, "needs validation"),
        ({"max_drop": -1}, "0 to 100"),
        ({"distill_epochs": 0}, "1 or more"),
        ({"loader": iter([])}, "many passes"),
        ({"loader": [(torch.zeros(2, 1, 8, 8).byte(), torch.zeros(2).long())]}, "float32 images"),
        ({"loader": [(torch.zeros(2, 1, 8, 8), torch.tensor([0, 2]))]}, "outside .* 0 to 1"),
        ({"test": [(torch.zeros(2, 3, 8, 8), torch.tensor([0, 1]))]}, "fails on a batch of test"),
        ({"loader": stripes(4, batch=1)}, "2 or more images"),
        ({"loader": [(torch.full((2, 1, 8, 8), torch.nan), torch.tensor([0, 1]))]}, "loss is nan"),
    ],
)
def test_what_is_refused(changes, message):
    with pytest.raises(PopcnnError, match=message):
        finetune(network(), **{"loader": stripes(4)} | changes)


@pytest.mark.parametrize("bits", ["1,8", "3,8"])
def test_fitted_weights_err_far_less_than_the_nearest_ones(bits):
    teacher, names = network()[:3].eval(), ["1.0", "2.0"]
    images, others = torch.randn(2, 32, 1, 8, 8)
    student = quantized(teacher, dict.fromkeys(names, bits), images)
    nearest = (student(others) - teacher(others)).square().mean()
    fit_layers(student, teacher, names, images)
    assert (student(others) - teacher(others)).square().mean() < nearest / 2


def test_augmentation_mirrors_only_if_asked():
    ramps = torch.arange(9.0).expand(200, 1, 7, 9)
    for flip, least, most in [(False, 0, 0), (True, 70, 130)]:
        images = augmented(ramps, flip)
        assert least <= (images[:, 0, 0, 2] > images[:, 0, 0, 6]).sum() <= most
    blends = mixed(torch.arange(200.0).reshape(-1, 1, 1, 1).expand(-1, 1, 7, 9))[1:]
    shares = torch.arange(1, 200) - blends.mean((1, 2, 3))
    assert shares.min() == 0 and shares.max() <= 1 and 0.1 < shares.mean() < 0.4


def test_the_smallest_layers_and_the_sensitive_ones_stay_wide():
    widths = [(3, 64, 3, 1), (64, 64, 3, 1), (64, 64, 3, 64), (64, 8, 1, 1), (8, 64, 3, 1)]
    convs = [nn.Conv2d(*shape, padding="same", groups=groups) for *shape, groups in widths]
    module = nn.Sequential(*convs, nn.Conv2d(64, 2, 1))
    assert budget.narrowable_layers(module, torch.zeros(1, 3, 4, 4)) == ["1", "4"]


def test_harm_follows_the_widths_and_the_effect_on_the_scores():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.faint = nn.Conv2d(8, 4, 3), nn.Conv2d(8, 4, 3)

        def forward(self, x):
            return (self.loud(x) + self.faint(x) / 100).mean((2, 3))

    tradeoff = budget.Tradeoff.measure(
        Branches().eval(),
        ["loud", "faint"],
        torch.randn(20, 8, 5, 5),
        lambda copy: Timed(1 if copy.loud.kernel_quantizer.bit_width == 8 else 0.5),
    )
    loud, faint = tradeoff.harms
    assert 0 < loud[0] < loud[1] < loud[2] < loud[4] < loud[6]
    assert faint[1:] == pytest.approx(loud[1:] / 100**2, rel=0.5)
    assert tradeoff.costs[1, :2] == pytest.approx([0.25 + 0.05 / 2, 0.125 + 0.05 / 4])
    assert tradeoff.plan(0.49) == {"faint": (1, 4)}
    assert tradeoff.plan(1) == {"loud": (1, 4), "faint": (1, 4)}


class Timed:
    """A model whose stages each take that long."""

    input_shapes = ((1,),)

    def __init__(self, seconds):
        names = ("loud.conv2d", "loudest", "faint.clamp", "faint.conv2d")
        self.stages = [SimpleNamespace(name=name, seconds=seconds) for name in names]

    def compile(self, *_):
        return SimpleNamespace(profile=lambda image: self.stages)


@pytest.mark.parametrize(
    ("harmless", "low_bit_time", "trials", "narrowed", "said"),
    [
        (
            5,
            0.5,
            [4, 6, 5],
            5,
            "5 layers at 1,4: validation accuracy 99.30%, a drop of 0.70 +- 0.26",
        ),
        (8, 1.0, [4, 6, 7, 8], 8, "8 layers at 1,4: validation accuracy 99.30%"),
        (0, 0.5, [4, 2, 1], 0, "no low-bit model is within the budget, so the result is int8"),
        (8, 1.2, [4, 6, 7, 8], 0, "no model within the budget beats int8 on this CPU, so the"),
    ],
)
def test_the_search_ends_at_the_fastest_model_within_the_budget(
    monkeypatch, harmless, low_bit_time, trials, narrowed, said
):
    """A model stands as its count of narrow layers, and loses 0.7 points, or 0.8 past `harmless`.

    The second is within one standard error of the budget.
    """
    lines, tried = [], []

    def distill(teacher, plan, start):
        assert (len(start.bits) if start else 0) == max([0, *(n for n in tried if n <= harmless)])
        tried.append(len(plan))
        return Student(len(plan), plan)

    def hits(model, loader, threads, shifts):
        assert (loader, len(shifts)) == ("validation", 5)
        mistakes = 0 if model in ("float", "int8") else 7 if model <= harmless else 8
        return 1.0 * (np.arange(1000) >= mistakes)

    def measure(models, *_):
        costs = {"float": (40, 4), "int8": (10, 1), "low-bit": (2, low_bit_time)}
        return {name: Measurement(None, *costs[name]) for name in models}

    def plan(share):
        return {str(n): Bits(1, 4) for n in range(round(8 * share))}

    monkeypatch.setattr(stages, "hits", hits)
    monkeypatch.setattr(stages, "measure", measure)
    monkeypatch.setattr(stages, "narrowable_layers", lambda *_: "01234567")
    monkeypatch.setattr(stages.Tradeoff, "measure", lambda *_: SimpleNamespace(plan=plan))
    learning = SimpleNamespace(report=Report(lines.append), distill=distill)
    deployment = stages.Deployment("teacher", learning, "validation", None)
    known = {"_float": "float", "_int8": "int8", "_converted": int, "_images": torch.zeros(1)}
    vars(deployment).update(known)
    result = deployment.within(1)
    assert (tried, len(result.bits), result.model) == (trials, narrowed, narrowed or "int8")
    assert lines[-1].startswith(said)
    assert ("low-bit" in result.measurements) == bool(narrowed)


def test_gains_and_losses_that_cancel_are_no_drop():
    assert Drop.between(np.array([0.8, 0.0]), np.array([0.6, 0.2])).mean == 0
    assert Drop.between(np.array([0.8, 0.8]), np.array([0.6, 0.6])).is_within(20)


@pytest.mark.parametrize("as_pixels", [False, True])
def test_a_validation_image_is_scored_at_five_shifts(as_pixels):
    """The class is 1 where pixel (8, 16) is lit. Shifts move one row and two columns."""
    b = Builder()
    weights = np.zeros((2, 1, 16, 32), np.float32)
    weights[1, 0, 8, 16] = 1
    scores = b.dense(b.input((1, 16, 32)), weights.reshape(2, -1))
    model = b.build(scores).with_preprocessing(mean=0, scale=1)
    images = torch.zeros(4, 1, 16, 32)
    images[0] = images[1, 0, 8, 16] = images[2, 0, [7, 9], [18, 14]] = images[3, 0, 9, 17] = 1
    images = images.permute(0, 2, 3, 1).byte() if as_pixels else images
    loader = [(x, torch.ones(len(x))) for x in images.split(3)]
    assert hits(model, loader, 1).tolist() == [1, 1, 0, 0]
    assert hits(model, loader, 1, SHIFTS).tolist() == [1, 0.2, 0.4, 0]


@pytest.mark.parametrize(("activation", "low"), [(nn.Hardswish(), -1), (nn.Tanh(), -4)])
def test_an_input_gets_negative_levels_as_far_as_it_needs_them(activation, low):
    teacher, images = nn.Sequential(activation, nn.Linear(8, 4)), 2 * torch.randn(200, 8) - 0.2
    student = quantized(teacher, {"1": "8,3"}, images)
    fit_layers(student, teacher, ["1"], images)
    levels, _ = student[1].input_quantizer.levels(torch.linspace(-9, 9, 999))
    assert levels.unique().tolist() == list(range(low, low + 8))


def test_a_later_copy_starts_from_an_earlier_one(monkeypatch):
    monkeypatch.setattr(Learning, "_run", lambda *_: None)
    learning, teacher = Learning(stripes(32), torch.device("cpu"), Report()), network().eval()
    first = learning.distill(teacher, {"1.0": Bits(1, 4)})
    first.module[0][1].bias.data += 1
    second = learning.distill(teacher, {"1.0": Bits(1, 4), "2.0": Bits(8, 8)}, first)
    images, _ = next(iter(learning.loader))
    assert second.module[1][0] is not first.module[1][0]
    assert torch.equal(second.module[:2](images), first.module[:2](images))
    torch.testing.assert_close(second.module(images), first.module(images), atol=0.005, rtol=0)
