"""One rule for every command: no file goes without --overwrite, and no input ever does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import popcnn
from popcnn.training.checkpoint import Checkpoint
from popcnn.training.report import draw_plot, is_plot
from tests.support.datasets import write_npz
from tests.support.detectors import CLASSES, random_image, toy_detector

RUN = "run toy.popcnn photos --labels=names.txt --device=reference"
CONVERT = "convert toy.popcnn out.popcnn --labels=names.txt"
TRAIN = "train --integer --net=mlp --steps=1 --batch=4 --device=reference --out=m.popcnn"


@pytest.fixture
def command(popcnn_command):
    for name in ("photos/a/1.png", "photos/a/2.png", "photos/b/3.png", "photos/b/4.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random_image(8, 8)).save(name)
    Path("out/a").mkdir(parents=True)
    Path("names.txt").write_text("".join(f"name {n}\n" for n in range(CLASSES)))
    toy_detector().save("toy.popcnn")
    write_npz(Path("a.npz"))
    return lambda line: popcnn_command(*line.split())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(command, line):
    before, result = contents(), command(line)
    assert (result.status, result.out, contents()) == (1, "", before)
    return result.err


@pytest.mark.parametrize(
    ("line", "output"),
    [
        (f"{RUN} --output=out.csv", "out.csv"),
        (f"{RUN} --output=out.csv --coco=out.json", "out.json"),
        (f"{RUN} --output=out.csv --draw=out", "out/a/2.png"),
        (CONVERT, "out.popcnn"),
        ("export toy.popcnn out.onnx", "out.onnx"),
        (f"{TRAIN} --data=a.npz", "m.popcnn"),
        (f"{TRAIN} --data=a.npz --plot=plot.svg", "plot.svg"),
    ],
)
def test_a_file_is_replaced_only_with_overwrite(command, line, output):
    Path(output).write_text("earlier")
    assert f"{output} exists already" in refusal(command, line)
    if line.startswith("run"):
        assert f"{output} exists already" in refusal(command, f"{line} --resume")
    assert command(f"{line} --overwrite").status == 0
    assert Path(output).read_bytes() != b"earlier"


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("line", "output", "source"),
    [
        (f"{RUN} --output=out.csv", "out.csv", "names.txt"),
        (f"{RUN} --output=out.csv", "out.csv.partial", "photos/b/4.png"),
        (f"{RUN} --coco=out.json", "out.json", "toy.popcnn"),
        (f"{RUN} --draw=out", "out/a/1.png", "photos/b/4.png"),
        (CONVERT, "out.popcnn", "toy.popcnn"),
        (f"{CONVERT} --int8 --calibrate=photos", "out.popcnn", "photos/b/4.png"),
        ("export cifar10-vgg out.onnx --weights=names.txt", "out.onnx", "names.txt"),
        (f"{TRAIN} --data=a.npz", "m.checkpoint", "a.npz"),
        (f"{TRAIN} --data=.", "m.popcnn", "a.npz"),
        (f"{TRAIN} --data=a.npz --labels=names.txt", "m.popcnn", "names.txt"),
        (f"{TRAIN} --data=photos --plot=plot.png", "plot.png", "photos/b/4.png"),
    ],
)
def test_an_input_is_not_replaced_through_a_link(command, link, line, output, source):
    link(Path(output), Path(source).resolve())
    assert "inputs are never replaced" in refusal(command, f"{line} --overwrite")


@pytest.mark.parametrize("flag", ["", "--overwrite"])
def test_an_input_is_not_replaced_under_any_spelling(command, flag):
    assert command("export toy.popcnn a.onnx").status == 0
    external = {"save_as_external_data": True, "location": "data.onnx", "size_threshold": 0}
    onnx.save(onnx.load("a.onnx"), "b.onnx", **external)
    for line in (
        "export a.onnx a.onnx",
        "export b.onnx data.onnx",
        "convert toy.popcnn out/../toy.popcnn --int8 --calibrate=photos",
        f"{TRAIN} --data=photos --plot=photos/a/1.png",
        "run toy.popcnn photos/a photos/b --draw=photos",
    ):
        assert "inputs are never replaced" in refusal(command, f"{line} {flag}")


@pytest.mark.parametrize("flag", ["", "--overwrite", "--resume"])
def test_a_folder_of_originals_is_not_taken_for_earlier_drawings(command, flag):
    shutil.copy("photos/a/1.png", "photos/3.png")
    assert "photos/b holds the input" in refusal(command, f"{RUN} --draw=photos/b {flag}")
    os.renames("photos/b", "photos/c/b")
    assert "photos/c holds the input" in refusal(command, f"{RUN} --draw=photos/c {flag}")


def test_the_rest_of_an_idx_set_is_input_too(command):
    Path("train-images-idx3-ubyte").write_text("images")
    Path("train-labels-idx1-ubyte").write_text("labels")
    Path("m.popcnn").hardlink_to("train-labels-idx1-ubyte")
    line = f"{TRAIN} --data=train-images-idx3-ubyte --overwrite"
    assert "inputs are never replaced" in refusal(command, line)


def test_an_unfinished_run_is_started_again_only_with_overwrite(command):
    Checkpoint({}, 3, 9, {}).write(Path("m.checkpoint"))
    assert "Add --resume" in refusal(command, f"{TRAIN} --data=a.npz")
    assert command(f"{TRAIN} --data=a.npz --overwrite").status == 0
    assert Checkpoint.read(Path("m.checkpoint")).steps == 1


def test_the_demo_follows_the_rule(command):
    Path("demo.png").write_text("earlier")
    result = subprocess.run([sys.executable, "-m", "popcnn.demo"], capture_output=True)
    assert (result.returncode, b"demo.png exists already" in result.stderr) == (1, True)
    assert Path("demo.png").read_text() == "earlier"


def test_the_refusal_comes_before_the_model_is_read(command):
    Path("toy.popcnn").write_text("damaged")
    Path("out.popcnn").touch()
    assert "exists already" in refusal(command, CONVERT)
    assert "there is no folder gone" in refusal(command, "convert toy.popcnn gone/a.popcnn")


def test_a_resumed_training_replaces_only_its_own_files(command):
    train = f"{TRAIN} --data=a.npz --plot=plot.png"
    assert command(train).status == 0
    weights = popcnn.load("m.popcnn").compile("reference")(np.ones((1, 8, 8, 1), np.uint8))
    Path("m.popcnn").unlink()
    assert "m.checkpoint exists already" in refusal(command, train)
    assert [command(f"{train} --resume").status for _ in range(2)] == [0, 0]
    engine = popcnn.load("m.popcnn").compile("reference")
    np.testing.assert_array_equal(engine(np.ones((1, 8, 8, 1), np.uint8)), weights)
    shutil.copy("photos/a/1.png", "plot.png")
    assert "plot.png exists already" in refusal(command, f"{train} --resume")


@pytest.mark.parametrize("name", ["a.jpg", "a.pdf", "a.svg"])
def test_each_kind_of_plot_is_recognised(tmp_path, name):
    draw_plot([], 1, "mlp", tmp_path / name)
    assert is_plot(tmp_path / name)
