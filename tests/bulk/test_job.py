import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import popcnn
from popcnn.bulk.predictor import BatchRunner
from tests.support.detectors import random_image, toy_detector

INPUTS = ("photos", "gate.png", "photos", "--threads=2")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def float_classifier():
    random, b = np.random.default_rng(0), popcnn.Builder()
    x = b.conv(b.input((3, 12, 12)), random.normal(size=(72, 3, 3, 3)))
    x = b.conv(b.relu(x), random.normal(size=(40, 72, 3, 3)))
    model = b.build(b.dense(x, random.normal(size=(7, 40 * 8 * 8))))
    return model.with_preprocessing(mean=120, scale=1 / 77, resize="stretch")


@pytest.mark.parametrize("make", [float_classifier, toy_detector])
def test_results_do_not_depend_on_the_workers(run, make):
    """One process; workers that take whole chunks; and workers that have their parent run it."""
    make().save("a.popcnn")
    one, *others = (run("photos", "--json", f"--threads={n}", model="a.popcnn") for n in (1, 2, 3))
    assert len(one.out.splitlines()) == 39
    assert others == [one, one]


def test_large_images_split_a_chunk_and_overflow_the_shared_memory(run, monkeypatch):
    toy_detector().save("a.popcnn")
    flags = ("photos", "--threads=3", "--threshold=0.8")
    run(*flags, "--output=whole.csv", model="a.popcnn")
    for module in ("inputs", "workers"):  # the second image of a batch passes it
        monkeypatch.setattr(f"popcnn.bulk.{module}.BATCH_BYTES", 3000)
    run(*flags, "--output=split.csv", model="a.popcnn")
    assert Path("split.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize("make", [float_classifier, toy_detector])
@pytest.mark.parametrize("device", ["cpu", "padded", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_results_do_not_depend_on_the_batch(make, device):
    runner = BatchRunner(make(), device.replace("padded", "cpu"), 2, "float32")
    runner._pads |= device == "padded"
    images = np.array([random_image(12, 12, seed=seed) for seed in range(13)])
    together = runner(images).records()
    assert [runner(image[None]).records()[0] for image in images] == together
    assert runner(list(images[3:8])).records() == together[3:8]


def test_workers_end_with_a_killed_parent_and_the_run_resumes(run, start, gate):
    process = start(*INPUTS, "--output=a.csv")
    with gate.reached(process):
        workers = psutil.Process(process.pid).children()
        wait_until(lambda: b'"chunks": 10' in Path(".a.csv.progress").read_bytes())
        assert "another run is writing" in run(*INPUTS, "--output=a.csv", "--resume").err
        process.kill()
        wait_until(lambda: all(map(is_gone, workers)))
    assert (len(workers), Path("a.csv").exists()) == (2, False)
    process.wait()
    errors = run(*INPUTS, "--output=a.csv", "--resume").err.splitlines()
    assert [line.split()[1] for line in errors] == ["1", "gate.png", "photos/05.png"]
    run(*INPUTS, "--output=clean.csv")
    assert Path("a.csv").read_bytes() == Path("clean.csv").read_bytes()


@pytest.mark.parametrize("event", ["ctrl-c", "closed pipe", "killed worker"])
def test_a_stopped_run_ends_cleanly(start, gate, event):
    Path("photos/05.png").unlink()
    process = start(*INPUTS)
    with gate.reached(process) as image:
        workers = psutil.Process(process.pid).children()
        if event == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        elif event == "closed pipe":
            process.stdout.close()
            image.write(Path("photos/00.png").read_bytes())
            image.close()
        else:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):  # the run ends the others itself
                    worker.kill()
        assert process.wait(30) == (130 if event == "ctrl-c" else 1)
    assert all(map(is_gone, workers))
    said = [line.split(" while ")[0] for line in process.stderr.read().splitlines() if line]
    assert said == ["error: a worker was killed"] * (event == "killed worker")


@pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")
def test_a_worker_that_outlives_its_parent_does_not_hold_the_output(run, start, gate):
    process = start(*INPUTS, "--output=a.csv")
    with gate.reached(process):
        wait_until(lambda: b'"chunks": 10' in Path(".a.csv.progress").read_bytes())
        workers = psutil.Process(process.pid).children()
        try:
            for worker in workers:
                worker.suspend()
            process.kill()
            process.wait()
            run(*INPUTS, "--output=a.csv", "--resume")
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
    assert len(Path("a.csv").read_text().splitlines()) == 82


def test_only_filelock_needs_fcntl():
    """Windows has none."""
    sources = Path(popcnn.__file__).parent.rglob("*.py")
    assert not [path for path in sources if b"fcntl" in path.read_bytes()]


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in run("photos", "--output=a.csv").err


def test_a_named_pipe_in_a_folder_is_passed_over_and_a_broken_link_is_reported(run):
    os.mkfifo("photos/pipe.png")
    Path("photos/link.png").symlink_to("nowhere")
    result = run("photos")
    assert len(result.out.splitlines()) == 39
    assert result.err.splitlines()[1].startswith("error: cannot read photos/link.png")
