import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import popcnn
from popcnn.nn import training
from popcnn.nn.training import TorchTrainer
from popcnn.training.checkpoint import Checkpoint
from tests.support.datasets import write_npz

TRAIN = ("train", "--data", "a.npz", "--out", "runs/m.popcnn", "--batch", "16", "--json")


@pytest.fixture(autouse=True)
def data(tmp_path):
    return write_npz(tmp_path / "a.npz")


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_an_interrupted_run_is_kept_and_resumed(popcnn_command, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    (tmp_path / "names.txt").write_text("dark\ngrey\nlight\n")
    command = (*TRAIN, "--net", "mnist-mlp", "--epochs", "3", "--labels", "names.txt")
    with monkeypatch.context() as patch:
        patch.setattr(TorchTrainer, "test_answers", interrupt)
        assert popcnn_command(*command).status != 0
    assert "step 3 of 9. Add --resume" in popcnn_command(*command).err
    other = popcnn_command(*command, "--resume", "--net", "reactnet-tiny")
    assert (other.status, "from another network" in other.err) == (1, True)

    other = popcnn_command(*command, "--resume", "--integer", "--net", "mlp")
    assert (other.status, "Resume it without --integer" in other.err) == (1, True)

    result = popcnn_command(*command, "--resume", "--plot", "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    *epochs, end = records(result.out)
    assert (result.status, result.err) == (0, "")
    assert ([epoch["epoch"] for epoch in epochs], end["agreement"]) == ([1, 2, 3], 1)
    model = popcnn.load(end["path"])
    assert (model.labels, model.preprocessing.scale) == (("dark", "grey", "light"), (1 / 64,))
    evaluated = popcnn_command("eval", end["path"], "--data", "a.npz", "--json")
    assert json.loads(evaluated.out)["accuracy"] == end["accuracy"]


def test_a_run_learns_from_an_earlier_one_and_resumes_with_its_own_network(
    popcnn_command, tmp_path, monkeypatch
):
    common = ("train", "--data", "a.npz", "--batch", "16", "--json", "--test-every", "4")
    monkeypatch.setattr(TorchTrainer, "finish", mock.Mock(side_effect=KeyboardInterrupt))  # is slow
    first = popcnn_command(*common, "--out", "t.popcnn", "--net", "resnet11-w32", "--epochs", "9")
    assert [epoch["epoch"] for epoch in records(first.out)] == [4, 8, 9]

    command = (*common, "--out", "s.popcnn", "--cutmix", "--teacher", "t.popcnn", "--epochs")
    popcnn_command(*command, "3", "--net", "resnet11-w40", "--bits", "Ternary, 4")
    *_, last = records(popcnn_command(*command, "12", "--resume").out)
    settings = Checkpoint.read(tmp_path / "s.checkpoint").settings
    assert (settings["net"], settings["bits"], last["accuracy"]) == ("resnet11-w40", "ternary,4", 1)

    untaught = popcnn_command(*common, "--out", "s.popcnn", "--cutmix", "--resume")
    assert "teacher checksum" in untaught.err
    assert "other data" in popcnn_command(*command, "13", "--resume", "--input-shape", "1,5,5").err


def test_a_released_run_resumes_with_its_own_network_and_optimiser(popcnn_command, monkeypatch):
    monkeypatch.setattr(TorchTrainer, "finish", mock.Mock(side_effect=KeyboardInterrupt))
    with monkeypatch.context() as patch:
        patch.setattr(training, "Recipe", partial(training.Recipe, optimizer="adam"))
        popcnn_command(*TRAIN, "--net", "reactnet-tiny", "--epochs", "1")
    saved = Checkpoint.read(path := Path("runs/m.checkpoint"))
    added = ("bits", "cutmix", "optimizer", "teacher_checksum")
    replace(saved, settings={k: v for k, v in saved.settings.items() if k not in added}).write(path)

    popcnn_command(*TRAIN, "--resume", "--epochs", "2")
    resumed = Checkpoint.read(path)
    assert (resumed.step, resumed.settings) == (6, saved.settings)


def test_two_workers_train_one_model(popcnn_command, tmp_path):
    """This process leads, to save time. test_same_weights uses torchrun."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def variables(rank):
        return os.environ | {
            **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2"),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }

    command = (*TRAIN, "--steps", "29", "--device", "cpu")
    program = [sys.executable, "-m", "popcnn", *command]
    other = subprocess.Popen(program, env=variables(1), stdout=subprocess.PIPE)
    try:
        with mock.patch.dict(os.environ, variables(0)):
            *epochs, end = records(popcnn_command(*command).out)
        assert (other.communicate()[0], other.returncode) == (b"", 0)
    finally:
        other.kill()
    assert [epoch["step"] for epoch in epochs] == [*range(3, 29, 3), 29]
    assert (end["accuracy"], end["agreement"]) == (1, 1)
    assert sorted(p.name for p in (tmp_path / "runs").iterdir()) == ["m.checkpoint", "m.popcnn"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--out", "a.npz"], 2, "must end in .popcnn"),
        (["--epochs", "1", "--steps", "1"], 2, "not both"),
        (["--learning-rate", "nan"], 2, "above 0"),
        (["--device", "tpu"], 2, "cannot train on"),
        (["--device", f"cuda:{torch.cuda.device_count()}"], 1, "--device cpu"),
        (["--device", "reference"], 2, "cannot train on"),
        (["--decay-divisor", "0"], 2, "--decay-divisor is for integer training"),
        (["--net", "resnet20"], 2, "Add --integer"),
        (["--bits", "5"], 2, "1, 2, 3, 4, 8 or ternary"),
        (["--bits", "2", "--net", "quicknet"], 1, "takes no bits"),
        (["--cutmix", "--integer"], 2, "--cutmix is not for integer training"),
        (["--teacher", "gone.popcnn"], 1, "no checkpoint gone.checkpoint"),
        (["--teacher", "runs/m.popcnn"], 2, "would replace its --teacher"),
        (["--net", "lenet5"], 1, "reactnet-tiny"),
        (["--input-shape", "8,8,1"], 1, "1 to 4 channels"),
        (["--resume"], 1, "no checkpoint"),
        (["--data", "gone"], 1, "no file or folder"),
        (["--learning-rate", "1e30"], 1, "Lower --learning-rate"),
    ],
)
def test_mistakes_are_explained(popcnn_command, tmp_path, flags, status, message):
    result = popcnn_command(*TRAIN, *flags)
    assert (result.status, message in result.err) == (status, True)
    assert not list(tmp_path.glob("runs/*"))


def test_without_pytorch_help_works_and_train_says_what_to_install(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from popcnn.cli import main; main()"
    assert b"train" in subprocess.check_output([sys.executable, "-c", code, "--help"])
    result = subprocess.run([sys.executable, "-c", code, *TRAIN], capture_output=True, cwd=tmp_path)
    assert (result.returncode, b"train extra" in result.stderr) == (1, True)
