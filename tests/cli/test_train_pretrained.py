"""Fine-tuning from the command line, on a tiny network of timm's with seeded weights."""

import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import popcnn
from popcnn.data.examples import Examples
from popcnn.graph.images import Fitting
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.nn.finetuning import batches, command
from popcnn.nn.finetuning.results import FineTuned, Measurement
from popcnn.training.report import Report
from tests.support.pretrained import import_timm

NET = "test_resnet.r160_in1k"


@pytest.fixture
def train(popcnn_command, tmp_path, monkeypatch):
    torch.manual_seed(0)
    weights = tmp_path / "model.safetensors"
    safetensors.torch.save_file(import_timm().create_model(NET).state_dict(), weights)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: str(weights))
    random = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green")):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(30):
            pixels = random.integers(0, 100, (10, 9, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / f"{number}.png")
    flags = ("--data=photos", f"--net=timm:{NET}", "--out=m.popcnn", "--device=cpu")
    return lambda *more: popcnn_command("train", *flags, *more)


def test_the_table_gives_what_eval_finds_in_the_file(train, popcnn_command, tmp_path):
    (tmp_path / "labels.txt").write_text("red\ngreen\n")
    (tmp_path / "photos/red/broken.png").write_text("no image")
    run = train("--labels=labels.txt", "--epochs=12", "--learning-rate=0.01", "--json")
    last = json.loads(run.out.splitlines()[-1])
    assert run.err.count("broken.png") == 1
    model = popcnn.load(tmp_path / "m.popcnn")
    assert (model.labels, model.input_shapes) == (("red", "green"), ((3, 32, 32),))
    assert last["models"]["int8"]["bytes"] == (tmp_path / "m.popcnn").stat().st_size
    scored = json.loads(popcnn_command("eval", "m.popcnn", "--data=photos", "--json").out)
    assert last["accuracy"] == scored["accuracy"] == 1

    # A budget needs validation images that the float network has not seen.
    refused = train("--labels=labels.txt", "--resume", "--max-drop=1")
    assert refused.status == 1 and "count of training images is 55, not 49" in refused.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bits=7"], "1, 2, 3, 4, 8 or ternary"),
        (["--bits=4", "--max-drop=1"], "not both"),
        (["--max-drop=nan"], "0 to 100"),
        (["--shift=0"], "--shift is for training from scratch"),
        (["--net=reactnet-tiny", "--max-drop=0"], "--max-drop is for fine-tuning"),
        (["--net=timm:test_resnot"], "Did you mean test_resnet"),
        (["--input-shape=1,32,32"], "3 channels"),
        (["--resume"], "no checkpoint"),
    ],
)
def test_what_is_refused_writes_nothing(train, tmp_path, flags, message):
    run = train(*flags)
    assert run.status and message in " ".join(run.err.split())
    assert not list(tmp_path.glob("m.*"))


def test_a_set_that_streams_from_disk_gives_the_same_batches(train, tmp_path, monkeypatch):
    files = sorted(tmp_path.glob("photos/red/*"))[:7]
    files[2].write_text("no image")
    fitting = Fitting(
        Preprocessing.from_arguments(resize="stretch"), TensorType(FLOAT32, (3, 4, 5))
    )
    warnings, passes = [], []
    for most_bytes in (7 * 60, 7 * 60 - 1):
        monkeypatch.setattr(batches, "MOST_BYTES_IN_MEMORY", most_bytes)
        examples, report = Examples("red", files, np.arange(7)), Report(warn=warnings.append)
        pixels = batches.Pixels(examples, fitting, 3, torch.device("cpu"), report)
        passes += [[torch.cat(x).tolist() for x in zip(*pixels, strict=True)] for _ in range(2)]
    assert passes[0][1] == [0, 1, 3, 4, 5, 6] and passes == passes[:1] * 4 and len(warnings) == 2
    files[0].unlink()
    assert next(iter(pixels))[1].tolist() == [1]


@pytest.mark.parametrize(("accuracy", "warned"), [(0.89, []), (0.885, ["it loses 1.5 points"])])
def test_a_test_drop_past_the_budget_is_reported(accuracy, warned):
    rows = {"float": 0.9, "int8": 0.5, "low-bit": accuracy}
    result = FineTuned(None, None, {}, {name: Measurement(x, 1, 1) for name, x in rows.items()})
    command._report_excess(result, 1, Report(warn=(warnings := []).append))
    assert [line.partition(" on ")[0] for line in warnings] == warned
