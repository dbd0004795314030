"""`summary`, `bench` and `devices`."""

import json

import pytest

import popcnn
from popcnn.demo.samples import MODEL


def test_summary(popcnn_command):
    summary = popcnn.load(MODEL).compile("cpu").summary()
    assert popcnn_command("summary", MODEL, "--device=cpu").out == f"{summary}\n"
    assert json.loads(popcnn_command("summary", MODEL, "--json").out)["macs"] == summary.macs


def test_bench(popcnn_command):
    flags = ("--device=cpu", "--threads=1", "--batch=3", "--profile")
    report = json.loads(popcnn_command("bench", MODEL, *flags, "--json").out)
    assert report["images_per_second"] == pytest.approx(3 / report["seconds"])
    assert [stage["name"] for stage in report["stages"]] == ["conv1", "conv2", "dense1", "dense2"]


@pytest.mark.usefixtures("one_timed_call")
def test_summary_and_bench_name_the_same_stages(popcnn_command, darknet_model):
    flags = (*darknet_model, "--device=cpu", "--threads=1", "--json")
    stages = json.loads(popcnn_command("summary", *flags).out)["stages"]
    assert [stage["name"] for stage in stages] == [f"layer{n}" for n in (0, 1, 3, 4, 5)]
    assert stages[2]["precision"] == "bits x bits"
    report = json.loads(popcnn_command("bench", *flags, "--profile").out)
    assert [stage["name"] for stage in report["stages"]] == [stage["name"] for stage in stages]
    assert "of ceiling" in popcnn_command("bench", *flags[:-1], "--profile").out
    assert popcnn_command("bench", *flags, "--precision=fp8").status == 2


def test_devices(popcnn_command):
    devices = json.loads(popcnn_command("devices", "--json").out)
    assert {device["name"] for device in devices if device["available"]} >= {"cpu", "reference"}
    assert "cuda" in popcnn_command("devices").out
