from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from popcnn import ModelError
from popcnn.integer import Network, Recipe, Trainer
from popcnn.training.checkpoint import Checkpoint, Epoch

# `make_trainer()` after 5 steps.
SAMPLE = Path(__file__).with_name("samples") / "version2.checkpoint"
BINARY = Path(__file__).parents[1] / "nn/samples/version1.checkpoint"
RECIPE = Recipe(steps=12, batch=8, shift=1, flip=True)
CLASSES = np.arange(24) % 2
PIXELS = np.arange(24 * 32).reshape(24, 4, 4, 2) * 37 % 101 + 150 * CLASSES.reshape(-1, 1, 1, 1)
PIXELS = PIXELS.astype(np.uint8)


def make_trainer(device="reference", pool="max_pool", pixels=PIXELS, classes=CLASSES, **changes):
    net = Network((2, 4, 4))
    x = net.relu(net.scale(net.batch_norm(net.conv(net.input, 3))))
    net.dense(getattr(net, pool)(x, 2) if pool else x, 2)
    return Trainer(net, pixels, classes, replace(RECIPE, **changes), device)


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (("reference", "cpu"), {}),
        (("cpu", "reference"), {"exponents": "lagging", "weights": "int8", "generator": "lfsr"}),
        pytest.param(("cuda", "cpu"), {}, marks=pytest.mark.gpu),
        pytest.param(("cpu", "cuda"), {"exponents": "lagging"}, marks=pytest.mark.gpu),
    ],
)
def test_a_run_resumes_within_an_epoch_on_another_device(tmp_path, devices, options):
    unbroken, first, second = (make_trainer(name, **options) for name in ("reference", *devices))
    unbroken.train()
    unbroken.save(tmp_path / "unbroken")
    first.train(5)
    first.save(str(tmp_path / "half"))
    second.resume(str(tmp_path / "half"))
    assert second.step == 5
    second.train()
    second.save(tmp_path / "resumed")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_a_checkpoint_of_version_2_resumes_and_gives_a_model():
    resumed, unbroken = make_trainer(), make_trainer()
    with pytest.raises(ModelError, match="at least one step"):
        resumed.to_model()
    resumed.resume(SAMPLE)
    resumed.train()
    unbroken.train()
    np.testing.assert_equal(resumed.state(), unbroken.state())
    scores = resumed.to_model().compile("reference")(PIXELS)
    np.testing.assert_array_equal(scores, resumed.logits(PIXELS).astype(np.float32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pool": None}, "another network: its layer count is 6, not 5"),
        ({"pool": "mean_pool"}, "another network: its layer checksum"),
        ({"classes": 1 - CLASSES}, "another run: its data checksum"),
        ({"pixels": PIXELS[:, ::-1]}, "another run: its data checksum"),
        ({"seed": 1}, "its seed is 0, not 1"),
        ({"weights": "int8"}, "its weights is 'int32', not 'int8'"),
        ({"steps": 13}, "12 steps, not 13.*another length is another run"),
    ],
)
def test_another_runs_checkpoint_is_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        make_trainer(**changes).resume(SAMPLE)


def test_a_checkpoint_of_binary_training_is_refused():
    with pytest.raises(ModelError, match="Resume it without --integer"):
        make_trainer().resume(BINARY)


@pytest.mark.parametrize(
    ("arrays", "fields", "message"),
    [
        ({"1.weight": None}, {}, "'1.weight' is missing"),
        ({"9.weight": np.zeros(1)}, {}, "'9.weight' belongs to no layer"),
        ({"2.mean": np.zeros(4, np.int64)}, {}, r"is int64 of \(4,\), not int64 of \(3,\)"),
        ({"2.mean": np.zeros(3, np.float32)}, {}, "is float32"),
        ({"2.variance": np.full(3, -1)}, {}, "'2.variance' has impossible values"),
        ({"1.weight.exponent": np.int32([2**30])}, {}, "exponent' has impossible values"),
        ({"2.input.exponent": np.int32([25])}, {}, "exponent' has impossible values"),
        ({"step": np.int32([12])}, {}, "'step' has impossible values"),
        ({"step": np.int32([13])}, {"step": 13}, "step 13 of 12"),
        ({"step": np.int32([-1])}, {"step": -1}, "step -1 of 12"),
        ({}, {"step": "5"}, "not a checkpoint"),
        ({}, {"history": (Epoch(6, 0.5),)}, "history goes past"),
    ],
)
def test_an_impossible_checkpoint_changes_nothing(tmp_path, arrays, fields, message):
    good, trainer = Checkpoint.read(SAMPLE), make_trainer()
    kept = {name: x for name, x in (good.arrays | arrays).items() if x is not None}
    replace(good, arrays=kept, **fields).write(tmp_path / "bad")
    with pytest.raises(ModelError, match=f"bad is damaged.*{message}"):
        trainer.resume(tmp_path / "bad")
    np.testing.assert_equal(trainer.state(), make_trainer().state())
