import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn.demo.samples import MODEL as CLASSIFIER
from popcnn.vision import Classifier, Detector, draw_boxes, read_video
from tests.support.detectors import random_image, toy_detector
from tests.support.videos import moving_frames, set_matrix, write_video

TIMES = [n * 40 + n % 3 * 10 for n in range(20)]  # more than one batch, at a variable rate


@pytest.fixture
def run(popcnn_command):
    toy_detector().save("toy.popcnn")
    write_video("clip.mp4", moving_frames(len(TIMES)), TIMES, options={"movflags": "faststart"})
    set_matrix("clip.mp4", 0, 1, -1, 0)

    def run(*arguments, model="toy.popcnn"):
        flags = ["--threshold=0.85"] if model == "toy.popcnn" else []
        return popcnn_command("run", model, "--device=reference", *flags, *arguments)

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_detector_gives_each_frames_boxes_and_draws_them(run):
    result = run("clip.mp4", "--json", "--draw=out.mp4")
    assert (result.status, result.err) == (0, "")
    detector = Detector(toy_detector(), threshold=0.85, device="reference")
    assert any(record["detections"] for record in records(result.out))
    rows = zip(records(result.out), read_video("clip.mp4"), read_video("out.mp4"), strict=True)
    for number, (record, frame, drawn) in enumerate(rows):
        found = detector(frame.pixels)
        assert (record["index"], record["width"], record["height"]) == (number, 32, 48)
        assert record["time"] == drawn.time == TIMES[number] / 1000
        boxes = np.reshape([x["box"] for x in record["detections"]], (-1, 4))
        np.testing.assert_allclose(boxes, found.boxes, atol=0.006)
        wanted = np.asarray(draw_boxes(frame.pixels, found).convert("L"), int)
        assert np.abs(np.asarray(Image.fromarray(drawn.pixels).convert("L")) - wanted).mean() < 12
    assert "out.mp4 exists already" in run("clip.mp4", "--draw=out.mp4").err
    assert "is an input" in run("clip.mp4", "--draw=clip.mp4", "--overwrite").err


def test_a_classifier_gives_each_frames_class_and_draws_it(run):
    result = run("clip.mp4", "--draw=drawn", model=CLASSIFIER)
    classifier = Classifier(popcnn.load(CLASSIFIER), device="reference")
    best = classifier([x.pixels for x in read_video("clip.mp4")])
    assert result.out.splitlines() == [
        f"clip.mp4[{n}] at {TIMES[n] / 1000:.3f} s: {x.label} (score {x.score:.4g})"
        for n, (x, *_) in enumerate(best)
    ]
    assert [x.time for x in read_video("drawn/clip.mp4")] == [x / 1000 for x in TIMES]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_videos_and_images_share_an_output(run, suffix):
    for name in "ab":
        Image.fromarray(random_image()).save(f"{name}.png")
    path = Path(f"rows.{suffix}")
    assert (
        run("clip.mp4", "a.png", "clip.mp4", "b.png", f"--output={path}", model=CLASSIFIER).status
        == 0
    )
    if suffix == "parquet":
        rows = pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist()
    else:
        text = path.read_text()
        rows = records(text) if suffix == "jsonl" else list(csv.DictReader(text.splitlines()))
    found = [(x["path"], None if x.get("time") in (None, "") else float(x["time"])) for x in rows]
    frames = [("clip.mp4", x / 1000) for x in TIMES]
    assert found == [*frames, ("a.png", None), *frames, ("b.png", None)]


def test_a_truncated_video_gives_its_frames_an_error_and_status_1(run):
    Path("cut.mp4").write_bytes(Path("clip.mp4").read_bytes()[:-200])
    result = run("cut.mp4", "clip.mp4", "--output=rows.jsonl", "--draw=drawn")
    rows = records(Path("rows.jsonl").read_text())
    *cut, failure = rows[: -len(TIMES)]
    assert (result.status, result.err) == (1, f"error: {failure['error']}\n")
    assert f"cut.mp4 is truncated: it ends after {len(cut)} frame(s)" in result.err
    assert 10 < len(cut) == len(list(read_video("drawn/cut.mp4"))) < len(TIMES)
    assert cut == [x | {"path": "cut.mp4"} for x in rows[-len(TIMES) :][: len(cut)]]


def test_resuming_starts_the_unfinished_video_again(run, monkeypatch):
    Path("next.mp4").write_bytes(Path("clip.mp4").read_bytes())
    run("clip.mp4", "next.mp4", "--output=whole.csv")

    def interrupted(path, progress):
        for frame in read_video(path):
            if (path, frame.index) == ("next.mp4", 18):
                raise KeyboardInterrupt
            yield frame

    arguments = ("clip.mp4", "next.mp4", "--output=rows.csv", "--draw=drawn", "--resume")
    with monkeypatch.context() as patch:
        patch.setattr("popcnn.bulk.frames.read_video", interrupted)
        patch.setattr("popcnn.bulk.outputs._SECONDS_BETWEEN_SAVES", 0)
        assert run(*arguments).status
    assert {x.name for x in Path("drawn").iterdir()} == {"clip.mp4", ".popcnn.progress"}
    assert run(*arguments).status == 0
    assert Path("rows.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert len(list(read_video("drawn/next.mp4"))) == len(TIMES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--draw=out.avi"], "must end in .mp4"),
        (["clip.mp4", "--draw=out.mp4"], "name a folder"),
        (["--ray=local"], "not videos"),
    ],
)
def test_bad_usage(run, arguments, message):
    result = run("clip.mp4", *arguments)
    assert result.status == 2 and message in result.err
