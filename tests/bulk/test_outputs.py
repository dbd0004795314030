import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import popcnn.files
from popcnn.bulk import outputs
from tests.support.detectors import toy_detector

WRITE_NOTHING = {"text_of", "_entries", "_image_id", "<genexpr>", "<listcomp>", "_execute", "get"}


def states_during(action):
    """Copies of the folder `out` after each line of the writer: what a kill would leave there."""
    seen = {}

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in (outputs.__file__, popcnn.files.__file__):
            return None
        if frame.f_code.co_name in WRITE_NOTHING:
            return None
        files = [x for x in Path("out").rglob("*.*") if x.suffix not in (".tmp", ".lock")]
        if (state := frozenset((path, path.read_bytes()) for path in files)) not in seen:
            seen[state] = shutil.copytree("out", f"state-{len(seen)}")
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return list(seen.values())


@pytest.fixture
def unfinished(run, monkeypatch):
    """Leaves the rows of `out.csv` with no file, as Ctrl-C does."""

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def leave(*flags, **model):
        with monkeypatch.context() as patch:
            patch.setattr(outputs, "_SECONDS_BETWEEN_SAVES", 0)
            patch.setattr(outputs.ResultFile, "finish", interrupt)
            assert run("photos", "--output=out.csv", *flags, **model).status == 130
        return Path("out.csv.partial").read_bytes()

    return leave


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_kill_at_any_moment_resumes_to_the_same_bytes(run, monkeypatch, name):
    monkeypatch.setattr(outputs, "_SECONDS_BETWEEN_SAVES", 0)
    Path("out").mkdir()
    flags = (*sorted(Path("photos").iterdir())[:10], "--threads=1", "--resume")
    states = states_during(lambda: run(*flags, f"--output=out/{name}"))
    clean = Path("out", name).read_bytes()
    assert len(states) >= 10
    for state in states:
        output, partial = Path(state, name), Path(state, f"{name}.partial")
        assert not output.exists() or output.read_bytes() == clean
        if partial.exists() and partial.stat().st_size:
            partial.write_bytes(partial.read_bytes() + b'{"half a ro')
        assert run(*flags, f"--output={output}").status == 1  # for the damaged image
        assert (output.read_bytes(), partial.exists()) == (clean, False)


def results_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


@pytest.mark.parametrize("start", ["--resume", "--overwrite"])
def test_coco_results_and_drawings_resume_to_the_same_bytes(run, monkeypatch, start):
    def detect(folder, flag):
        flags = (f"--coco={folder}/a.json", f"--draw={folder}/boxes", "--threshold=0.7", flag)
        return run(*inputs, *flags, "--device=reference", "--threads=1", model="toy.popcnn")

    monkeypatch.setattr(outputs, "_SECONDS_BETWEEN_SAVES", 0)
    toy_detector().save("toy.popcnn")
    inputs = sorted(Path("photos").iterdir())[:7]
    Path("out/boxes").mkdir(parents=True)
    if start == "--overwrite":
        Path("out/boxes/06.png").write_text("earlier")
    states = states_during(lambda: detect("out", start))
    clean = results_in("out")
    assert len(clean) == 7 and len(json.loads(clean[Path("a.json")])) > 6
    if start == "--overwrite":  # which holds from the first progress file on
        states = [state for state in states if Path(state, "boxes/.popcnn.progress").exists()]
    assert len(states) >= 15
    for state in states:
        assert detect(state, "--resume").status == 1  # for the damaged image
        assert results_in(state) == clean
    assert detect("out", "--resume").out == ""
    Path("out/boxes/01.png").unlink()
    detect("out", "--resume")
    assert results_in("out") == clean


def test_an_earlier_output_goes_only_when_its_replacement_is_whole(run, unfinished):
    Path("out.csv").write_text("earlier")
    for flags in ([], ["--resume"]):
        assert "out.csv exists already" in run("photos", "--output=out.csv", *flags).err
    assert "there is no file" in run("gone", "--output=out.csv", "--overwrite").err
    rows = unfinished("--overwrite")
    assert Path("out.csv").read_text() == "earlier"
    assert "Give --resume, or" in run("photos", "--output=out.csv").err
    run("photos", "--output=out.csv", "--resume")
    assert Path("out.csv").read_bytes() == rows
    assert "complete already" in run("photos", "--output=out.csv", "--resume").err
    assert "the model" in run("photos", "--output=out.csv", "--resume", "--scale=2").err


def test_resuming_names_what_changed_and_keeps_the_rows(run, unfinished):
    toy_detector().save("toy.popcnn")
    rows = unfinished("--iou=0", model="toy.popcnn")

    def refusal(*flags):
        result = run("photos", "--output=out.csv", "--resume", *flags, model="toy.popcnn")
        assert (result.status, Path("out.csv.partial").read_bytes()) == (1, rows)
        return result.err

    assert "begun, --threshold, --iou or --distance-iou changed" in refusal("--iou=0.5")
    assert "--distance-iou changed" in refusal("--iou=0", "--no-distance-iou")
    assert "begun, the model, its labels or its" in refusal("--iou=0", "--bgr")
    assert "begun, --device changed" in refusal("--iou=0", "--device=reference")
    Path("out.csv").write_text("another program's")
    assert "exists already" in refusal("--iou=0")
    Path("out.csv").unlink()
    Path("out.csv.partial").write_bytes(rows := rows[:100])
    assert "has lost rows" in refusal("--iou=0")
    os.utime("photos/39.png", (0, 0))
    assert "begun, the files' names, sizes or times changed" in refusal("--iou=0")
    Path(".out.csv.progress").write_text("[]")
    assert "progress is lost" in refusal("--iou=0")


def test_bad_outputs_are_refused_up_front(run, monkeypatch):
    for flags in (
        ["--resume"],
        ["--overwrite"],
        ["--output=photos/00.png"],
        ["--output=a.csv", "--resume", "--overwrite"],
    ):
        assert run("photos", *flags).status == 2
    Path("folder.csv").mkdir()
    assert "not a plain file" in run("photos", "--output=folder.csv", "--overwrite").err
    assert "cannot write gone/a.csv" in run("photos", "--output=gone/a.csv").err
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "parquet extra" in run("photos", "--output=a.parquet").err
    assert "ray extra" in run("photos", "--ray=local").err
    assert {path.name for path in Path().iterdir()} == {"photos", "folder.csv"}


def test_only_answered_files_must_stay_as_they_were(run, monkeypatch):
    def add_once(file, *arguments):
        add(file, *arguments)
        raise KeyboardInterrupt

    add, flags = outputs.ResultFile.add, ("photos", "--output=out.csv", "--threads=1")
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(outputs.ResultFile, "add", add_once)
        assert run(*flags).status == 130
    shutil.copy("photos/01.png", "photos/99.png")
    run(*flags, "--resume")
    run("photos", "--output=clean.csv")
    assert Path("out.csv").read_bytes() == Path("clean.csv").read_bytes()
    shutil.copy("photos/01.png", "photos/zz.png")
    assert "the files' names, sizes or times changed" in run(*flags, "--resume").err
