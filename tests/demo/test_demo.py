import re
import subprocess
import sys

import pytest
from PIL import Image

import popcnn
from popcnn.demo.__main__ import show
from popcnn.demo.samples import MODEL, read_samples
from popcnn.demo.train import train
from tests.support import assert_matches_reference


def test_the_demo_runs_without_pytorch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from popcnn.demo.__main__ import main; main()"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "Accuracy  91.5% on 1,000" in out
    assert re.search(r"[\d,]+ images a second", out)
    with Image.open(tmp_path / "demo.png") as drawing:
        assert drawing.width > 900


def test_a_drawing_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("popcnn.demo.__main__.median_seconds", lambda call: 1)
    with pytest.raises(popcnn.InputError, match=r"cannot write .*absent/demo\.png: No such"):
        show("cpu", tmp_path / "absent/demo.png")


def test_the_shipped_model_is_small_exact_and_fused():
    model = popcnn.load(MODEL)
    engine = model.compile("cpu")
    assert MODEL.stat().st_size < 500_000
    assert [s.precision for s in engine.summary().stages] == ["uint8 x bits"] + ["bits x bits"] * 3
    assert_matches_reference(engine, model, read_samples()[0][:50])


def test_the_recipe_learns():
    pixels, classes = read_samples()
    model = train(pixels[:800, ..., 0], classes[:800], epochs=5)
    assert (model.compile("cpu")(pixels[800:]).argmax(axis=1) == classes[800:]).mean() > 0.6
