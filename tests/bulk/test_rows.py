import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from tests.support import HAND_MADE
from tests.support.detectors import toy_detector


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read(name):
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file)) if name.endswith(".csv") else lines(file.read())


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_every_image_has_a_row_with_the_engines_scores(run, name):
    result = run("photos", f"--output={name}")
    assert (result.status, result.out, result.err.count("error: photos/05.png")) == (1, "", 1)
    rows, model = read(name), popcnn.load(MODEL)
    assert [row["path"] for row in rows] == [f"photos/{n:02}.png" for n in range(40)]
    assert "not an image" in rows.pop(5)["error"]
    scores = np.delete(model.compile("cpu")(read_samples()[0][:40]), 5, axis=0)
    for row, expected in zip(rows, scores, strict=True):
        outputs = json.loads(row["outputs"]) if name.endswith(".csv") else row["outputs"]
        assert outputs == [expected.tolist()]
        assert (int(row["class_id"]), float(row["score"])) == (expected.argmax(), expected.max())
        assert (row["label"], row.get("error") or None) == (model.labels[expected.argmax()], None)
    assert {path.name for path in Path().iterdir()} == {"photos", name, f".{name}.progress"}


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_no_outputs_leaves_out_only_them(run, name):
    run("photos", f"--output=all.{name}")
    run("photos", f"--output={name}", "--no-outputs")
    rows = [{key: row[key] for key in row if key != "outputs"} for row in read(f"all.{name}")]
    assert read(name) == rows
    assert "--no-outputs changed" in run("photos", f"--output={name}", "--resume").err


def test_no_outputs_is_refused_where_nothing_would_be_left(run):
    HAND_MADE["no_product"]().model.save("maps.popcnn")
    result = run("photos", "--no-outputs", model="maps.popcnn")
    assert (result.status, "it is for classifiers" in result.err) == (2, True)


def test_a_detectors_files_hold_what_it_prints(run):
    toy_detector().save("toy.popcnn")
    flags = ("photos", "--threshold=0.9")
    printed = lines(run(*flags, "--json", model="toy.popcnn").out)
    assert {bool(record["detections"]) for record in printed} == {True, False}
    for name in ("out.jsonl", "out.parquet", "out.csv"):
        run(*flags, f"--output={name}", model="toy.popcnn")
    for name in ("out.jsonl", "out.parquet"):
        assert [row for row in read(name) if not row.pop("error", None)] == printed
    rows = [row for row in read("out.csv") if row["score"]]
    assert [(row["path"], [float(row[at]) for at in ("x0", "y0", "x1", "y1")]) for row in rows] == [
        (record["path"], found["box"]) for record in printed for found in record["detections"]
    ]
    assert len({row["path"] for row in read("out.csv")}) == 40


def test_odd_names_stay_text(run):
    names = ["=1+1.png", "@a.png", "'b.png", 'c,"d".png', "e\r\nf.png", "猫.png", "g\udcff.png"]
    for name in names:
        shutil.copy("photos/00.png", name)
    Path("labels.txt").write_text("-cmd\n" * 10)
    for name in ("out.jsonl", "out.parquet", "out.csv"):
        assert run(*names, "--labels=labels.txt", f"--output={name}").status == 0
    spelt = [*names[:-1], r"g\xff.png"]
    for name in ("out.jsonl", "out.parquet"):
        assert [(row["path"], row["label"]) for row in read(name)] == [(x, "-cmd") for x in spelt]
    escaped = [f"'{name}" for name in spelt[:3]] + spelt[3:]
    assert [(row["path"], row["label"]) for row in read("out.csv")] == [
        (name, "'-cmd") for name in escaped
    ]
    assert os.fsencode(lines(run(names[-1], "--json").out)[0]["path"]) == b"g\xff.png"


def test_parquet_flattens_maps_and_a_bad_array_is_one_message(run):
    HAND_MADE["no_product"]().model.save("maps.popcnn")
    np.save("x.npy", np.full((6, 5, 7, 9), np.nan))
    np.save("bad.npy", np.zeros((9, 2)))
    result = run("x.npy", "bad.npy", "--output=out.parquet", model="maps.popcnn")
    assert (result.status, result.err.count("error")) == (1, 1)
    rows = [row for row in read("out.parquet") if not row["error"]]
    assert [row["index"] for row in rows] == list(range(6))
    assert [output[0] for output in rows[5]["outputs"]] == [None, -1, 0]
    assert len(rows[5]["outputs"][1]) == 5 * 4 * 5
