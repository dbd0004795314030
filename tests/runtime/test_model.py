import subprocess
import sys

import numpy as np
import pytest

import popcnn
from popcnn import ModelError
from tests.support import HAND_MADE


@pytest.fixture(scope="module")
def model():
    return HAND_MADE["dense_on_pixels"]().model


def test_with_methods_leave_the_original_as_it_was(model):
    changed = model.with_labels(range(10)).with_preprocessing(mean=np.arange(3), resize="Crop")
    assert (changed.labels[9], changed.preprocessing.mean) == ("9", (0, 1, 2))
    assert (changed.preprocessing.scale, changed.preprocessing.resize) == ((1 / 255,), "crop")
    assert (model.labels, model.preprocessing.mean) == (None, (128,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.with_labels(["cat"]), "1 labels for 10 classes"),
        (lambda m: m.with_labels("labels.txt"), "a list of names"),
        (lambda m: m.with_preprocessing(mean=[1, 2]), "mean has 2 values.*3 channels"),
        (lambda m: m.with_preprocessing(mean="grey"), "mean is one number"),
        (lambda m: m.with_preprocessing(scale=np.nan), "scale must be finite"),
        (lambda m: m.with_preprocessing(scale=1e39), "scale must be finite"),
        (lambda m: m.with_preprocessing(resize="zoom"), "'stretch' or 'crop'"),
        (lambda m: HAND_MADE["vector_input"]().model.with_preprocessing(), r"\(C, H, W\)"),
        (lambda m: m.save("/no/such/folder/net.popcnn"), "cannot write"),
    ],
)
def test_bad_settings(model, change, message):
    with pytest.raises(ModelError, match=message):
        change(model)


@pytest.mark.parametrize("name", ["net.onnx", "net.ONNX.gz", "net.tflite", "net.o", "net.wasm"])
def test_save_refuses_the_name_of_another_format(model, name, tmp_path):
    with pytest.raises(ModelError, match=r"end the name in \.popcnn"):
        model.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
    model.save(tmp_path / "net.bin")
    assert popcnn.load(tmp_path / "net.bin").output_shapes == model.output_shapes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "tpu"}, popcnn.InputError, "unknown device"),
        ({"threads": 0}, popcnn.InputError, "threads"),
        ({"device": "cuda:99"}, popcnn.DeviceError, "GPU|cuda"),
    ],
)
def test_bad_devices(model, options, error, message):
    with pytest.raises(error, match=message):
        model.compile(**options)


@pytest.mark.parametrize(
    ("module", "allowed"), [("popcnn", []), ("popcnn.cli", ["typer"]), ("popcnn.vision", ["PIL"])]
)
def test_imports_are_light(module, allowed):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"PIL", "cuda", "llvmlite", "rich", "torch", "typer"}
    assert sorted(heavy.intersection(loaded)) == allowed
