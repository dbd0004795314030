import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from popcnn import InputError, ModelError
from popcnn.data import Dataset, Split
from popcnn.nn import BinaryConv2d, BinaryLinear, RSign, zoo
from popcnn.nn.training import Batches, Recipe, TorchTrainer
from popcnn.training.checkpoint import Checkpoint
from popcnn.training.workers import Worker

SAMPLE = Path(__file__).with_name("samples") / "version1.checkpoint"
RECIPE = Recipe("sample", batch=8, learning_rate=0.05, shift=1, flip=True, seed=0)
RELEASED = replace(RECIPE, optimizer="adam")
CPU = torch.device("cpu")
CLASSES = np.arange(24) % 2
PIXELS = np.arange(24 * 32).reshape(24, 4, 4, 2) * 37 % 101 + 150 * CLASSES.reshape(-1, 1, 1, 1)
DATA = Dataset(*[Split(PIXELS.astype(np.uint8), CLASSES)] * 2, ("dark", "light"))


def make_trainer(seed=0, recipe=RECIPE, data=DATA, width=4, steps=12):
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(BinaryConv2d(2, width, 3), nn.BatchNorm2d(width), RSign(width), nn.Flatten()),
        *(BinaryLinear(4 * width, 2), nn.BatchNorm1d(2)),
    )
    return TorchTrainer(network, data, recipe, Worker(), CPU, epochs=1, steps=steps)


def train(trainer, epochs):
    for _ in range(epochs):
        trainer.train_epoch(lambda done, total: None)
    return trainer


def resume(trainer, path):
    trainer.restore(Checkpoint.read(path), path)


def test_a_resumed_run_ends_as_an_unbroken_one_does(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        network = zoo.build("resnet11-w32", 2, DATA.input_shape, "2,2")
        return TorchTrainer(network, DATA, replace(RECIPE, cutmix=True), Worker(), CPU, epochs=2)

    train(make(0), 2).checkpoint().write(tmp_path / "unbroken")
    train(make(0), 1).checkpoint().write(tmp_path / "half")
    resumed = make(1)
    resume(resumed, tmp_path / "half")
    train(resumed, 1).checkpoint().write(tmp_path / "resumed")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_a_network_of_thermometer_codes_ends_with_one_batchs_statistics():
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(2, 4, 1), nn.ReLU(), zoo.ThermometerCode(4, (-0.5, 0.5))),
        *(BinaryConv2d(8, 2, 3), nn.BatchNorm2d(2), zoo.classifier(2, 2)),
    )
    train(TorchTrainer(network, DATA, RECIPE, Worker(), CPU, epochs=2), 2)
    images = torch.cat([x for x, _ in Batches(DATA, RECIPE, Worker(), CPU).training(0, 0, 3)])
    for place, norm in ((2, network[2].norm), (4, network[4])):
        x = copy.deepcopy(network[:place]).train()(images)
        expected = x.mean((0, 2, 3)), x.var((0, 2, 3))
        torch.testing.assert_close((norm.running_mean, norm.running_var), expected)


def test_a_checkpoint_of_version_1_resumes():
    trainer = make_trainer(seed=1, recipe=RELEASED, steps=15)
    resume(trainer, SAMPLE)
    assert trainer.test_answers(exact=True).tolist() == CLASSES.tolist()
    assert (trainer.step, train(trainer, 1).step) == (12, 15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": replace(RECIPE, net="other")}, "another network.*'sample', not 'other'"),
        ({"width": 5}, "another network, with other layers"),
        ({"recipe": replace(RECIPE, batch=4)}, "batch is 8, not 4"),
        ({"data": replace(DATA, labels=("a", "b"))}, "list of classes"),
        ({"data": replace(DATA, train=Split(DATA.train.pixels, 1 - CLASSES))}, "data checksum"),
        ({"steps": 3}, "past this run's 3"),
    ],
)
def test_another_runs_checkpoint_is_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        resume(make_trainer(**{"recipe": RELEASED} | changes), SAMPLE)


def test_images_are_shifted_and_mirrored_and_keep_their_classes():
    mean, scale = DATA.normalization()
    padded = np.pad(PIXELS, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    batches, moves = Batches(DATA, RECIPE, Worker(), CPU), set()
    for inputs, classes in (batch for epoch in range(9) for batch in batches.training(epoch, 0, 3)):
        for x, number in zip(inputs.permute(0, 2, 3, 1).numpy(), classes.tolist(), strict=True):
            found = {
                (top, left, step)
                for top, left in np.ndindex(3, 3)
                for step in (1, -1)
                for image in padded[number == CLASSES, top : top + 4, left : left + 4]
                if np.array_equal(image[:, ::step], x / scale + mean)
            }
            assert found
            moves |= found
    assert len(moves) == 18


def test_workers_share_each_batch():
    def second_batch(worker):
        return next(Batches(DATA, RECIPE, worker, CPU).training(0, 1, 2))[0]

    for rank in range(3):
        share = second_batch(Worker(rank, count=3))
        assert torch.equal(share, second_batch(Worker())[rank::3])
    with pytest.raises(InputError, match="too small"):
        TorchTrainer(nn.Identity(), DATA, RECIPE, Worker(count=5), CPU, epochs=1)
