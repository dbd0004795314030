"""`convert`, `check`, `summary` and `bench` on models with float and int8 layers."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn.graph import operations as ops
from popcnn.runtime.model import network_of
from tests.support import darknet
from tests.support.number_cases import NumberSketch

CFG = """
[net] width=8 height=8 channels=3
[convolutional] filters=2 size=1 activation=mish
[convolutional] filters=32 size=3 pad=1 activation=leaky
[maxpool] stride=2
[convolutional] filters=32 size=3 pad=1 activation=leaky xnor=1
[convolutional] filters=12 activation=linear
[yolo] classes=1 num=2 anchors=2,3,4,5
"""
MODEL = ("net.cfg", "--weights=net.weights")
INT8 = ("convert", *MODEL, "int8.popcnn", "--int8", "--calibrate=photos", "--device=reference")


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "net.cfg").write_text("\n".join(CFG.split()))
    (tmp_path / "net.weights").write_bytes(darknet.seeded_weights(tmp_path / "net.cfg"))
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (3, 9, 13, 3), "B")):
        Image.fromarray(pixels).save(tmp_path / f"photos/{number}.png")


def test_convert_takes_a_size_and_a_pad_value(popcnn_command):
    flags = ("--input-shape=3,16,12", "--pad-value=0", "--interpolation=half_pixel")
    assert popcnn_command("convert", *MODEL, "net.popcnn", *flags).status == 0
    model = popcnn.load("net.popcnn")
    assert model.output_shapes == ((8, 6, 2, 6),)
    assert model.preprocessing.interpolation == "half_pixel"
    assert network_of(model).graph.producers["layer3.sums"].operation.pad_value == 0


def test_convert_quantises_as_python_does_and_names_what_stays_float(popcnn_command):
    result = popcnn_command(*INT8)
    assert result.status == 0
    assert "2 of 3 float layers are now int8, calibrated on 3 input(s)" in result.out
    assert "layer0 stays float32: its input would need a stage" in result.out
    model = popcnn.load("net.cfg", weights="net.weights")
    pixels = np.full((1, 8, 8, 3), 99, np.uint8)
    models = popcnn.load("int8.popcnn"), popcnn.quantize(model, "photos", device="reference").model
    np.testing.assert_allclose(*(x.compile("reference")(pixels) for x in models), 1e-5)
    strict = json.loads(popcnn_command(*INT8, "--max-noise=0", "--json", "--overwrite").out)
    assert (strict["inputs"], strict["int8_layers"], len(strict["float_layers"])) == (3, [], 3)


def test_calibration_reports_bad_files_and_uses_the_rest(popcnn_command):
    Path("photos/broken.jpg").write_text("no image")
    np.save("nan.npy", np.full((2, 3, 8, 8), np.nan))
    result = popcnn_command(*INT8, "--calibrate=nan.npy")
    assert result.status == 1
    assert "broken.jpg" in result.err
    assert "nan.npy" in result.err
    assert "on 3 input(s)" in result.out


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--int8"], 2, "go together"),
        (["--calibrate=photos"], 2, "go together"),
        (["--max-noise=1"], 2, "needs both"),
        (["--int8", "--calibrate=photos", "--max-noise=nan"], 2, "from 0 to 1"),
        (["--int8", "--calibrate=photos", "--device=tpu"], 2, "unknown device"),
        (["--int8", "--calibrate=gone", "--device=reference"], 1, "no input to calibrate on"),
    ],
)
def test_a_failed_conversion_writes_nothing(popcnn_command, flags, status, words):
    result = popcnn_command("convert", *MODEL, "int8.popcnn", *flags)
    assert (result.status, result.out, Path("int8.popcnn").exists()) == (status, "", False)
    assert words in result.err


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "float32"),
        pytest.param("cuda", "float32", marks=pytest.mark.gpu),
        pytest.param("cuda", "fp16", marks=pytest.mark.gpu),
    ],
)
def test_check_passes_float_and_int8_models_and_gives_the_margin(popcnn_command, device, precision):
    flags = ("photos", f"--device={device}", f"--precision={precision}")
    report = json.loads(popcnn_command("check", *MODEL, *flags, "--json").out)
    assert report["difference"] is None
    assert 0 < report["float_error"] < report["tolerance"]
    popcnn_command(*INT8)
    result = popcnn_command("check", "int8.popcnn", *flags)
    assert result.status == 0
    assert "Floats differ by at most" in result.out


@pytest.mark.parametrize(
    ("fault", "layer"),
    [({"weight": 1.00001}, None), ({"weight": 1.001}, "conv1"), ({"factor": 1.00001}, "raw1")],
)
def test_check_lets_floats_round_but_not_bytes(popcnn_command, monkeypatch, fault, layer):
    def model(weight=1.0, factor=1.0):
        b = NumberSketch()
        x = b.raw(ops.Quantize(factor, 0), b.conv(b.input((1, 1, 1)), np.full([1] * 4, weight)))
        return b.build(b.sums(x, 1, 1))

    model().save("net.popcnn")
    faulty = model(**fault).compile("reference")
    monkeypatch.setattr("popcnn.cli.options.compile_model", lambda *arguments: faulty)
    np.save("x.npy", np.full((1, 1, 1, 1), 2.49999))  # any of the faults moves its byte
    difference = json.loads(popcnn_command("check", "net.popcnn", "x.npy", "--json").out)[
        "difference"
    ]
    assert (difference and difference["layer"]) == layer
    if layer == "raw1":
        assert difference["margin"] == pytest.approx(1e-5, 0.02)


def test_summary_and_bench(popcnn_command):
    flags = (*MODEL, "--device=cpu", "--threads=1", "--json")
    stages = json.loads(popcnn_command("summary", *flags).out)["stages"]
    assert [stage["name"] for stage in stages] == [f"layer{n}" for n in (0, 1, 3, 4, 5)]
    assert stages[2]["precision"] == "bits x bits"
    report = json.loads(popcnn_command("bench", *flags, "--profile").out)
    assert [stage["name"] for stage in report["stages"]] == [stage["name"] for stage in stages]
    assert popcnn_command("bench", *flags, "--precision=fp8").status == 2
