"""Every way to run `popcnn train --integer` writes the file that the reference writes.

Each run is 200 steps of resnet8, on tiny images. Workers are slow where they share cores, so only
three are tried, on the last steps. With POPCNN_TRAINING_DATA naming a data set, every run is whole,
on that data, and two workers and the paths that this CPU lacks are tried too.
"""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.cpu.target import INSTRUCTION_SETS
from popcnn.cli import app
from popcnn.integer.cpu import tasks
from popcnn.training import loop
from popcnn.training.checkpoint import Checkpoint
from tests.support.datasets import shaded, write_npz

REAL_DATA = os.environ.get("POPCNN_TRAINING_DATA")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# Saves between any two groups of steps, and is killed as it tries the third time.
KILLED = """
import itertools, os, signal
from popcnn.training import checkpoint
from popcnn.cli import main
from popcnn.training import loop

def write(path, content, write=checkpoint.write_atomically):
    if next(saves) == 3:
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
    write(path, content)

loop.SECONDS_BETWEEN_SAVES, saves = 0, itertools.count(1)
checkpoint.write_atomically = write
main()
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    pixels, classes = shaded(97, (5, 6))
    small = write_npz(
        tmp_path_factory.mktemp("data") / "a.npz",
        x_train=pixels,
        y_train=classes,
        x_test=pixels[:9],
        y_test=classes[:9],
    )
    data = [str(Path(REAL_DATA).resolve())] if REAL_DATA else [str(small), "--shift=1", "--flip"]
    size = ["--net=resnet8", "--steps=200", f"--batch={16 if REAL_DATA else 4}"]
    return ["train", "--integer", *size, "--data", *data]


@pytest.fixture(scope="module")
def saved():
    """The reference's checkpoints, by step."""
    return {}


@pytest.fixture(scope="module")
def expected(command, saved, tmp_path_factory):
    write = Checkpoint.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(Checkpoint, "write", lambda x, path: write(saved.setdefault(x.step, x), path))
        return train(command, tmp_path_factory.mktemp("reference"), "--device=reference")


def train(command, folder, *flags):
    assert not app([*command, f"--out={folder / 'm.popcnn'}", *flags], standalone_mode=False)
    return digests(folder)


def digests(folder):
    """The checkpoint holds the momenta and each epoch's loss and accuracy too."""
    return {x.name: hashlib.sha256(x.read_bytes()).hexdigest() for x in folder.glob("m.*")}


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_each_cpu_path(command, expected, tmp_path, monkeypatch, isa):
    monkeypatch.setenv("POPCNN_ISA", isa)
    if not REAL_DATA and not host_target().is_native:
        pytest.skip("this CPU lacks it")
    assert train(command, tmp_path, "--device=cpu", "--threads=1") == expected


def test_two_threads(command, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "SHARED_CYCLES", 1)  # they share even the shortest phases
    assert train(command, tmp_path, "--device=cpu", "--threads=2") == expected


@pytest.mark.gpu
def test_a_gpu(command, expected, tmp_path):
    assert train(command, tmp_path, "--device=cuda") == expected


@pytest.mark.parametrize("workers", [2, 3] if REAL_DATA else [3])
def test_workers(command, expected, saved, tmp_path, workers):
    script = tmp_path / "worker.py"
    script.write_text("from popcnn.cli import app; app(standalone_mode=False)")
    forked = ["--start-method=fork", "--run-path", str(script)]  # so PyTorch is imported only once
    start = [*TORCHRUN, f"--nproc-per-node={workers}", *forked, *command]
    flags = ["--device=cpu", f"--out={tmp_path / 'm.popcnn'}"]
    if not REAL_DATA:
        saved[184].write(tmp_path / "m.checkpoint")  # within the last whole epoch
        flags.append("--resume")
    out = subprocess.check_output(start + flags, text=True)
    assert (digests(tmp_path), out.count("wrote")) == (expected, 1)


def test_a_killed_run(command, expected, tmp_path):
    flags = ["--device=cpu", f"--out={tmp_path / 'm.popcnn'}"]
    killed = subprocess.run([sys.executable, "-c", KILLED, *command, *flags])
    assert killed.returncode == -signal.SIGKILL
    assert 0 < Checkpoint.read(tmp_path / "m.checkpoint").step < 200
    assert train(command, tmp_path, "--device=cpu", "--resume") == expected
