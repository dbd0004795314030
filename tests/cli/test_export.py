import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import HAND_MADE, Case, darknet


@pytest.fixture
def model(tmp_path):
    model = HAND_MADE["mixed_scales_before_sign"]().model
    model.save(tmp_path / "net.popcnn")
    return model


def test_the_file_runs_at_any_batch_and_describes_its_images(popcnn_command, model):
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
    }


def test_a_darknet_model_at_another_size(popcnn_command, shared):
    cfg, weights = darknet.trained_files(shared, "yoloface-500k-v2")
    result = popcnn_command("export", cfg, "f.onnx", "--weights", weights, "--input-shape=3,64,96")
    assert (result.status, result.out[:14]) == (0, "wrote f.onnx (")
    lengths = onnx.load("f.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [length.dim_value for length in lengths[1:]] == [3, 64, 96]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["net.popcnn", "net.weights"], 2, "must end in .onnx"),
        (["net.popcnn", "gone/net.onnx"], 1, "cannot write gone/net.onnx"),
        (["gone.popcnn", "net.onnx"], 1, "there is no file gone.popcnn"),
    ],
)
def test_bad_arguments_write_nothing(popcnn_command, model, tmp_path, arguments, status, words):
    result = popcnn_command("export", *arguments)
    assert (result.status, words in result.err) == (status, True)
    assert [path.name for path in tmp_path.iterdir()] == ["net.popcnn"]


def test_a_model_too_large_for_onnx_leaves_the_earlier_file(popcnn_command, model, monkeypatch):
    monkeypatch.setattr("popcnn.formats.onnx.export.writer.MAX_CONSTANT_BYTES", 20_000)
    Path("net.onnx").write_text("earlier")
    result = popcnn_command("export", "net.popcnn", "net.onnx", "--overwrite")
    assert result.status == 1
    assert "cannot write net.onnx: its weights pass the 2 GiB" in result.err
    assert Path("net.onnx").read_text() == "earlier"


def test_the_command_line_starts_without_onnx():
    code = "import sys, popcnn.cli; sys.exit(any('onnx' in name[:5] for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
