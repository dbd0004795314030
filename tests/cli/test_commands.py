import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from tests.support.random_networks import random_seeded_network
from tests.support.sbnn_files import write_toml, write_weights


@pytest.fixture
def network(tmp_path):
    network = random_seeded_network(1)
    write_toml(tmp_path / "net.toml", network.architecture)
    write_weights(tmp_path / "net.csv", network)
    return network


def test_convert_stores_everything(popcnn_command, network):
    labels = [f"class {index}" for index in range(network.model.output_shapes[0][0])]
    Path("labels.txt").write_text("\n".join(labels))
    flags = "--weights net.csv --mean 128 --scale 1/64 --resize crop --labels labels.txt --json"
    result = popcnn_command("convert", "net.toml", "net.popcnn", *flags.split())
    assert json.loads(result.out)["bytes"] == Path("net.popcnn").stat().st_size
    model, pixels = popcnn.load("net.popcnn"), network.pixels(2)
    assert (list(model.labels), model.preprocessing.resize) == (labels, "crop")
    expected = network.model.compile("reference")(pixels)
    np.testing.assert_array_equal(model.compile("reference")(pixels), expected)


def test_a_flag_changes_only_its_own_setting(popcnn_command):
    assert popcnn_command("convert", MODEL, "new.popcnn", "--mean", "[ 3 / 2 ]").status == 0
    new = popcnn.load("new.popcnn").preprocessing
    assert (new.mean, new.scale, new.resize) == ((1.5,), (1 / 128,), "stretch")


def test_summary(popcnn_command):
    summary = popcnn.load(MODEL).compile("cpu").summary()
    assert popcnn_command("summary", MODEL, "--device=cpu").out == f"{summary}\n"
    assert json.loads(popcnn_command("summary", MODEL, "--json").out)["macs"] == summary.macs


def test_check_passes_on_random_input_and_on_files(popcnn_command):
    assert "agrees with the reference" in popcnn_command("check", MODEL, "--device=cpu").out
    np.save("x.npy", read_samples()[0][:5])
    result = popcnn_command("check", MODEL, "x.npy", "--device=cpu", "--json")
    report = json.loads(result.out)
    assert (result.status, report["inputs"], report["difference"]) == (0, 5, None)


@pytest.mark.parametrize(
    ("fault", "layer", "words"),
    [
        ({"level": 1.25}, "sign1", "1 of 1 values, whose inputs lie within 0.00998 of their"),
        ({"level": 1.25, "true_level": 1.19999}, "sign1", "order of a float sum"),
        ({"bias": 0.5}, "affine1", "by up to 0.3"),
    ],
)
def test_check_names_the_first_layer_that_differs(popcnn_command, monkeypatch, fault, layer, words):
    def model(bias=0.2, level=1.19002, true_level=None):
        b = popcnn.Builder()
        return b.build(b.binary_dense(b.sign(b.affine(b.input((1,)), 1, bias), level), [[1]]))

    model(level=fault.get("true_level", 1.19002)).save("net.popcnn")
    faulty = model(**fault).compile("reference")
    monkeypatch.setattr("popcnn.cli.options.compile_model", lambda *arguments: faulty)
    np.save("x.npy", np.ones((1, 1)))
    result = popcnn_command("check", "net.popcnn", "x.npy")
    assert result.status == 1
    assert f"first layer that differs is {layer!r}" in result.out
    assert words in result.out


def test_bench(popcnn_command):
    flags = ("--device=cpu", "--threads=1", "--batch=3", "--profile")
    report = json.loads(popcnn_command("bench", MODEL, *flags, "--json").out)
    assert report["images_per_second"] == pytest.approx(3 / report["seconds"])
    assert [stage["name"] for stage in report["stages"]] == ["conv1", "conv2", "dense1", "dense2"]
    assert "of ceiling" in popcnn_command("bench", MODEL, *flags).out


def test_devices(popcnn_command):
    devices = json.loads(popcnn_command("devices", "--json").out)
    assert {device["name"] for device in devices if device["available"]} >= {"cpu", "reference"}
    assert "cuda" in popcnn_command("devices").out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["summary", "gone.popcnn"], 1, "no file gone.popcnn"),
        (["summary", "net.toml"], 1, "--weights"),
        (["summary", "net.csv"], 1, "not a popcnn model"),
        (["summary", "mnist-mlp", "--weights=net.csv"], 1, "the architecture needs"),
        (["summary", MODEL, "--device=cuda:99"], 1, "GPU"),
        (["summary", MODEL, "--mean=1,2"], 1, "mean has 2 values"),
        (["check", MODEL, "gone.png"], 1, "no input to check"),
        (["convert", MODEL, "gone/net.popcnn"], 1, "cannot write"),
        (["convert", "net.toml", "net.csv"], 2, "must end in .popcnn"),
        (["summary", MODEL, "--device=tpu"], 2, "unknown device"),
        (["summary", MODEL, "--scale=1/0"], 2, "--scale"),
        (["summary", MODEL, "--threads=0"], 2, "--threads"),
        (["run", MODEL], 2, "Missing argument"),
        (["fly"], 2, "No such command"),
    ],
)
def test_bad_input_exits_with_1_and_bad_usage_with_2(
    popcnn_command, network, arguments, status, words
):
    result = popcnn_command(*arguments)
    assert (result.status, result.out) == (status, "")
    assert words in result.err


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_json(network, tmp_path):
    ours, theirs = os.openpty()
    command = ["-m", "popcnn", "convert", "net.toml", "net.popcnn", "--weights=net.csv", "--json"]
    environment = {**os.environ, "TERM": "xterm"}
    out = subprocess.check_output(
        [sys.executable, *command], stderr=theirs, cwd=tmp_path, env=environment
    )
    os.close(theirs)
    with os.fdopen(ours, "rb") as terminal:
        assert b"Reading weights" in terminal.read1()
    assert json.loads(out)["path"] == "net.popcnn"
