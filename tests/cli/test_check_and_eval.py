"""`check` against the reference, and `eval`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from popcnn.graph import operations as ops
from tests.support.datasets import write_folders, write_npz
from tests.support.number_cases import NumberSketch

PIXELS, CLASSES = (array[:300] for array in read_samples())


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


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "float32"),
        pytest.param("cuda", "float32", marks=pytest.mark.gpu),
        pytest.param("cuda", "fp16", marks=pytest.mark.gpu),
    ],
)
def test_check_passes_float_and_int8_models_and_gives_the_margin(
    popcnn_command, darknet_model, convert_to_int8, device, precision
):
    flags = ("photos", f"--device={device}", f"--precision={precision}")
    report = json.loads(popcnn_command("check", *darknet_model, *flags, "--json").out)
    assert report["difference"] is None
    assert 0 < report["float_error"] < report["tolerance"]
    convert_to_int8()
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


@pytest.fixture(scope="module")
def answers():
    return popcnn.load(MODEL).compile("cpu")(PIXELS).argmax(axis=1)


def test_the_matrix_counts_each_answer_without_pytorch(tmp_path, answers):
    data = write_npz(tmp_path / "a.npz", x_test=PIXELS, y_test=CLASSES)
    code = "import sys; sys.modules['torch'] = None; from popcnn.cli import main; main()"
    command = [sys.executable, "-c", code, "eval", MODEL, "--data", data, "--json"]
    result = json.loads(subprocess.check_output(command))
    expected = np.histogram2d(CLASSES, answers, bins=np.arange(11))[0]
    assert result["confusion"] == expected.tolist()
    assert (result["accuracy"], result["total"]) == (np.mean(answers == CLASSES), 300)
    assert result["labels"][9] == "Ankle boot"


def test_top5_counts_the_images_whose_class_is_among_the_five_best(popcnn_command, tmp_path):
    truths = np.arange(len(PIXELS)) % 10  # unrelated to the images, so that about half are
    scores = popcnn.load(MODEL).compile("cpu")(PIXELS)
    hits = int(((scores > scores[np.arange(len(truths)), truths, None]).sum(1) < 5).sum())
    arguments = (
        "eval",
        MODEL,
        "--data",
        write_npz(tmp_path / "a.npz", x_test=PIXELS, y_test=truths),
    )
    result = json.loads(popcnn_command(*arguments, "--json").out)
    assert (result["top5_correct"], result["top5_accuracy"]) == (hits, hits / 300)
    line = popcnn_command(*arguments).out.splitlines()[1]
    assert line == f"top-5 accuracy {hits / 300:.2%} ({hits} of 300 images)"


@pytest.mark.parametrize("by_name", [True, False])
def test_folders_match_the_models_names_or_numbers(popcnn_command, tmp_path, answers, by_name):
    names = popcnn.load(MODEL).labels if by_name else "0123456789"
    some = CLASSES > 6
    write_folders(tmp_path / "images", PIXELS[some, ..., 0], CLASSES[some], names)
    (tmp_path / "images" / names[8] / "broken.png").write_text("text")
    result = popcnn_command("eval", MODEL, "--data", "images")
    assert f"({np.sum(answers[some] == CLASSES[some])} of {some.sum()} images)" in result.out
    assert "9  Ankle boot" in result.out
    assert (result.status, "broken.png" in result.err) == (1, True)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_an_unreadable_image_shifts_no_class_in_any_worker(
    popcnn_command, tmp_path, monkeypatch, answers, threads
):
    monkeypatch.setattr("popcnn.bulk.inputs._LARGEST_BATCH", 7)
    monkeypatch.setattr("popcnn.bulk.inputs.BATCH_BYTES", 2000)
    write_folders(tmp_path / "set", PIXELS[:70, ..., 0], CLASSES[:70], "0123456789")
    for number in range(0, 70, 4):
        (tmp_path / f"set/{CLASSES[number]}/{number:04}.png").write_text("text")
    result = popcnn_command("eval", MODEL, "--data=set", "--json", f"--threads={threads}")
    kept = np.flatnonzero(np.arange(70) % 4)
    expected = np.histogram2d(CLASSES[kept], answers[kept], bins=np.arange(11))[0]
    assert json.loads(result.out)["confusion"] == expected.tolist()
    assert result.err.count("error: ") == 18


def test_images_of_another_size_are_one_error(popcnn_command, tmp_path):
    popcnn.load(MODEL).with_preprocessing().save("m.popcnn")
    write_folders(tmp_path / "set", PIXELS[:9, :20, :, 0], CLASSES[:9], "0123456789")
    result = popcnn_command("eval", "m.popcnn", "--data=set")
    assert (result.status, result.err.count("--resize stretch")) == (1, 1)


def test_classes_that_the_model_lacks_are_refused(popcnn_command, tmp_path):
    write_folders(tmp_path / "images", PIXELS[:2, ..., 0], [0, 1], ["Bag", "Hat"])
    write_npz(tmp_path / "a.npz", y_test=np.arange(12))
    for data, message in [("images", "['Hat']"), ("a.npz", "the model has 10 classes")]:
        result = popcnn_command("eval", MODEL, "--data", data)
        assert (result.status, message in result.err) == (1, True)


def test_many_classes_get_a_list_of_mistakes(popcnn_command, tmp_path):
    builder = popcnn.Builder()
    sums = builder.binary_dense(builder.input((1, 8, 8)), np.ones((40, 64)))
    model = builder.build(builder.affine(sums, 0, np.arange(40)))
    model.with_preprocessing().with_labels(f"[b]\x1b{n}" for n in range(40)).save("m.popcnn")
    result = popcnn_command("eval", "m.popcnn", "--data", write_npz(tmp_path / "a.npz"))
    assert result.out.splitlines()[-1].split() == [r"[b]\x1b2", r"[b]\x1b39", "4"]
