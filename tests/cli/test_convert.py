"""`convert` and `export`."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser, save

import popcnn
from benchmarks import darknet
from popcnn.demo.samples import MODEL
from popcnn.runtime.model import network_of
from tests.support import HAND_MADE, Case


def test_convert_stores_everything(popcnn_command, sbnn_network):
    labels = [f"class {index}" for index in range(sbnn_network.model.output_shapes[0][0])]
    Path("labels.txt").write_text("\n".join(labels))
    flags = "--weights net.csv --mean 128 --scale 1/64 --resize crop --labels labels.txt --json"
    result = popcnn_command("convert", "net.toml", "net.popcnn", *flags.split())
    assert json.loads(result.out)["bytes"] == Path("net.popcnn").stat().st_size
    model, pixels = popcnn.load("net.popcnn"), sbnn_network.pixels(2)
    assert (list(model.labels), model.preprocessing.resize) == (labels, "crop")
    expected = sbnn_network.model.compile("reference")(pixels)
    np.testing.assert_array_equal(model.compile("reference")(pixels), expected)


def test_a_flag_changes_only_its_own_setting(popcnn_command):
    assert popcnn_command("convert", MODEL, "new.popcnn", "--mean", "[ 3 / 2 ]").status == 0
    new = popcnn.load("new.popcnn").preprocessing
    assert (new.mean, new.scale, new.resize) == ((1.5,), (1 / 128,), "stretch")


def test_convert_takes_a_size_and_a_pad_value(popcnn_command, darknet_model):
    flags = ("--input-shape=3,16,12", "--pad-value=0", "--interpolation=half_pixel")
    assert popcnn_command("convert", *darknet_model, "net.popcnn", *flags).status == 0
    model = popcnn.load("net.popcnn")
    assert model.output_shapes == ((8, 6, 2, 6),)
    assert model.preprocessing.interpolation == "half_pixel"
    assert network_of(model).graph.producers["layer3.sums"].operation.pad_value == 0


def test_convert_quantizes_as_python_does_and_names_what_stays_float(convert_to_int8):
    result = convert_to_int8()
    assert result.status == 0
    assert "1 of 3 float layers are now int8, calibrated on 3 input(s)" in result.out
    assert "layer1 stays float32: as int8, it alone would move the outputs" in result.out
    assert "layer0 stays float32: its input would need a stage" in result.out
    assert "on 3 of those inputs, the outputs differ from float32's by" in result.out
    model = popcnn.load("net.cfg", weights="net.weights")
    pixels = np.full((1, 8, 8, 3), 99, np.uint8)
    models = popcnn.load("int8.popcnn"), popcnn.quantize(model, "photos", device="reference").model
    np.testing.assert_allclose(*(x.compile("reference")(pixels) for x in models), 1e-5)
    strict = json.loads(convert_to_int8("--max-noise=0", "--json", "--overwrite").out)
    assert (strict["inputs"], strict["int8_layers"], len(strict["float_layers"])) == (3, [], 3)
    assert (strict["compared"], strict["error"], strict["agreement"]) == (3, 0, None)


def test_calibration_reports_bad_files_and_uses_the_rest(convert_to_int8):
    Path("photos/broken.jpg").write_text("no image")
    np.save("nan.npy", np.full((2, 3, 8, 8), np.nan))
    result = convert_to_int8("--calibrate=nan.npy")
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
def test_a_failed_conversion_writes_nothing(popcnn_command, darknet_model, flags, status, words):
    result = popcnn_command("convert", *darknet_model, "int8.popcnn", *flags)
    assert (result.status, result.out, Path("int8.popcnn").exists()) == (status, "", False)
    assert words in result.err


def test_a_model_with_integer_outputs_can_be_calibrated(tmp_path):
    proto = parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> g (float[N, 20] x) => (int64[N] y)'
        "{ s = MatMul(x, w)  y = ArgMax<axis = 1, keepdims = 0>(s) }"
    )
    weights = np.eye(20, dtype=np.float32) + np.random.default_rng(0).random((20, 20), "f") / 9
    proto.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    save(proto, tmp_path / "best.onnx")
    x = np.eye(20, dtype=np.float32)
    model = popcnn.quantize(popcnn.load(tmp_path / "best.onnx"), x, device="reference").model
    np.testing.assert_array_equal(model.compile("reference")(x), np.arange(20), strict=True)


@pytest.fixture
def model(tmp_path):
    model = HAND_MADE["mixed_scales_before_sign"]().model
    model.save(tmp_path / "net.popcnn")
    return model


def test_an_export_runs_at_any_batch_and_describes_its_images(popcnn_command, model):
    labels = [f'größe "{number}"' for number in range(10)]
    Path("labels.txt").write_text("\n".join(labels), encoding="utf-8")
    flags = ("--labels=labels.txt", "--resize=crop", "--json")
    report = json.loads(popcnn_command("export", "net.popcnn", "net.onnx", *flags).out)
    assert report == {"path": "net.onnx", "bytes": Path("net.onnx").stat().st_size, "opset": 13}
    onnx.checker.check_model("net.onnx", full_check=True)

    session = onnxruntime.InferenceSession("net.onnx")
    (source,) = session.get_inputs()
    assert source.shape == ["batch", 3, 9, 11]
    for batch in (1, 5):
        (x,) = Case(model).floats(batch)
        (scores,) = session.run(None, {source.name: x})
        np.testing.assert_array_equal(scores, model.compile("reference")(x), strict=True)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["popcnn.labels"]) == labels
    assert json.loads(metadata["popcnn.preprocessing"]) == {
        "mean": [128],
        "scale": [1 / 64],
        "resize": "crop",
        "interpolation": "antialiased",
        "bgr": False,
        "fill": 127.5,
        "crop_fraction": None,
    }


def test_a_darknet_model_is_exported_at_another_size(popcnn_command, shared):
    cfg, weights = darknet.trained_files(shared, "yoloface-500k-v2")
    result = popcnn_command("export", cfg, "f.onnx", "--weights", weights, "--input-shape=3,64,96")
    assert (result.status, result.out[:14]) == (0, "wrote f.onnx (")
    lengths = onnx.load("f.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [length.dim_value for length in lengths[1:]] == [3, 64, 96]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["net.popcnn", "net.weights"], 2, "must end in one of .onnx, .o"),
        (["net.popcnn", "gone/net.onnx"], 1, "cannot write gone/net.onnx"),
        (["net.popcnn", "net.onnx", "--target=armv7"], 2, "--target is for object files"),
        (["net.popcnn", "net.o", "--exact"], 2, "--exact is for ONNX files"),
        (["net.popcnn", "net.o", "--target=z80"], 1, "no target 'z80'. Use native, x86-64-v3"),
        (["net.popcnn", "猫.o"], 1, "has no ASCII letter or digit"),
        (["gone.popcnn", "net.onnx"], 1, "there is no file gone.popcnn"),
    ],
)
def test_bad_arguments_write_nothing(popcnn_command, model, tmp_path, arguments, status, words):
    result = popcnn_command("export", *arguments)
    assert (result.status, words in result.err) == (status, True)
    assert [path.name for path in tmp_path.iterdir()] == ["net.popcnn"]


def test_an_object_file_comes_with_its_header_and_its_sizes(popcnn_command, model):
    Path("net.h").write_text("mine")
    assert "net.h exists already" in popcnn_command("export", "net.popcnn", "net.o").err
    arguments = "export", "net.popcnn", "net.o", "--target=AArch64", "--overwrite"
    report = json.loads(popcnn_command(*arguments, "--json").out)
    assert (report["header"], report["target"]) == ("net.h", "aarch64")
    assert f"NET_WORKSPACE_BYTES {report['workspace_bytes']}\n" in Path("net.h").read_text()
    printed = popcnn_command(*arguments).out
    assert f"flash: {report['flash_bytes']:,} bytes" in printed
    assert f"RAM: {report['ram_bytes']:,} bytes" in printed


def test_a_model_too_large_for_onnx_leaves_the_earlier_file(popcnn_command, model, monkeypatch):
    monkeypatch.setattr("popcnn.formats.onnx.export.writer.MAX_CONSTANT_BYTES", 20_000)
    Path("net.onnx").write_text("earlier")
    result = popcnn_command("export", "net.popcnn", "net.onnx", "--overwrite")
    assert result.status == 1
    assert "cannot write net.onnx: its weights pass the 2 GiB" in result.err
    assert Path("net.onnx").read_text() == "earlier"
