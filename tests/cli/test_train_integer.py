import json
import subprocess
import sys

import numpy as np
import pytest

import popcnn
from popcnn.integer import Recipe, Trainer, build
from popcnn.integer.reference import ReferenceRunner
from popcnn.training import loop
from popcnn.training.checkpoint import Checkpoint
from tests.support.datasets import shaded, write_cifar, write_npz

TRAIN = ("train", "--integer", "--data", "a.npz", "--out", "runs/m.popcnn", "--batch", "16")
TRAIN += ("--device", "reference", "--net", "lenet", "--json")


@pytest.fixture(autouse=True)
def data(tmp_path):
    return write_npz(tmp_path / "a.npz")


def records(result):
    assert (result.status, result.err) == (0, "")
    return [json.loads(line) for line in result.out.splitlines()]


def test_the_flags_give_the_recipe(popcnn_command, tmp_path):
    flags = "--epochs 2 --seed 5 --shift 1 --flip --rate-divisor 20 --momentum-percent 80"
    flags += " --decay-divisor 0 --exponents Lagging --generator lfsr --weight-type int8"
    *epochs, end = records(popcnn_command(*TRAIN, *flags.split()))
    recipe = Recipe(6, 16, 5, 20, 80, 0, 1, True, "lagging", "lfsr", "int8")
    trainer = Trainer(build("lenet", 3, (1, 8, 8)), *shaded(48), recipe, "reference")
    assert [epoch["loss"] for epoch in epochs] == pytest.approx([trainer.train(3), trainer.train()])
    saved = Checkpoint.read(tmp_path / "runs/m.checkpoint")
    np.testing.assert_equal(saved.arrays, trainer.state())
    assert (end["accuracy"], end["agreement"]) == (epochs[-1]["accuracy"], 1)


@pytest.mark.parametrize(("step", "whole_epochs"), [(5, 1), (6, 1), (8, 2)])
def test_ctrl_c_saves_the_step_and_the_resumed_run_plots_every_epoch(
    popcnn_command, tmp_path, monkeypatch, step, whole_epochs
):
    """Epochs end at steps 3, 6 and 8."""

    def interrupted(runner, count):
        if take_steps(runner, 1) and runner.state()["step"] == step:
            raise KeyboardInterrupt
        return interrupted(runner, count - 1) if count > 1 else take_steps(runner, 0)

    command, take_steps, draw = (*TRAIN, "--steps", "8"), ReferenceRunner.take_steps, loop.draw_plot
    *unbroken, _ = records(popcnn_command(*command, "--out", "unbroken.popcnn"))
    with monkeypatch.context() as patch:
        patch.setattr(ReferenceRunner, "take_steps", interrupted)
        stopped = popcnn_command(*command)
    assert (stopped.status, f"after step {step}. Add --resume" in stopped.err) == (130, True)
    assert step == 8 or f"step {step} of 8. Add --resume" in popcnn_command(*command).err
    assert "another network" in popcnn_command(*command, "--resume", "--net", "mlp").err
    assert "another length" in popcnn_command(*command, "--resume", "--steps", "9").err
    binary = popcnn_command("train", *TRAIN[2:8], "--resume")
    assert (binary.status, "Resume it with --integer" in binary.err) == (1, True)

    drawn = []
    monkeypatch.setattr(loop, "draw_plot", lambda *args: drawn.extend(args[0]) or draw(*args))
    *resumed, _ = records(popcnn_command(*command, "--resume", "--plot", "a/b.SVG"))
    assert resumed == unbroken[whole_epochs:]
    assert drawn == [(epoch["step"], epoch["loss"], epoch["accuracy"]) for epoch in unbroken]
    assert "training loss" in (tmp_path / "a/b.SVG").read_text()
    assert (tmp_path / "runs/m.popcnn").read_bytes() == (tmp_path / "unbroken.popcnn").read_bytes()


def test_cifar_files_are_learnt_and_evaluated_without_pytorch(popcnn_command, tmp_path):
    write_cifar(tmp_path / "cifar-10-batches-bin", "abcdefghij")
    code = "import sys; from popcnn.cli import app; app(standalone_mode=False)\n"
    code += "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    flags = ["--data", ".", "--net", "mlp", "--steps", "30", "--device", "cpu"]
    out = subprocess.check_output([sys.executable, "-c", code, *TRAIN, *flags], cwd=tmp_path)
    end = json.loads(out.splitlines()[-1])
    assert (end["agreement"], end["accuracy"] > 0.4) == (1, True)
    model = popcnn.load(tmp_path / end["path"])
    assert (model.labels, model.preprocessing.resize) == (tuple("abcdefghij"), "stretch")
    (tmp_path / "other.txt").write_text("\n".join("ABCDEFGHIJ"))
    for names in ([], ["--labels", "other.txt"]):
        (score,) = records(popcnn_command("eval", end["path"], "--data", ".", "--json", *names))
        assert score["accuracy"] == end["accuracy"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--learning-rate 0.1", 2, "--rate-divisor 10 means 0.1"),
        ("--momentum-percent 100", 2, "0 to 99"),
        ("--seed 4294967296", 2, "seed is a whole number"),
        ("--exponents late", 2, "lagging"),
        ("--device tpu", 2, "unknown device"),
        ("--plot curves.txt", 2, ".png"),
        ("--plot curves.png", 1, "plot extra"),
        ("--net reactnet-tiny", 1, "mlp, lenet, resnet8, resnet20"),
        ("--batch 49", 1, "48 images do not fill a batch of 49"),
        ("--input-shape 1,2,2", 1, "MaxPool"),
        ("--resume", 1, "no checkpoint"),
        ("--data short.npz", 1, "47 labels"),
        ("--data wild.npz", 1, "out of range"),
    ],
)
def test_mistakes_are_explained(popcnn_command, tmp_path, monkeypatch, flags, status, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_npz(tmp_path / "short.npz", y_train=np.arange(47) % 3)
    write_npz(tmp_path / "wild.npz", y_test=np.arange(12))
    result = popcnn_command(*TRAIN, *flags.split())
    assert (result.status, message in result.err) == (status, True), result.err
    assert not list(tmp_path.glob("runs/*"))
