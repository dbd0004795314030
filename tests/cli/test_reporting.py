import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("flags", "status"), [("--out a.popcnn", 1), ("--out a.txt", 2), ("", 2)])
def test_workers_report_an_error_once_but_each_its_own(
    popcnn_command, tmp_path, monkeypatch, flags, status
):
    def worker(rank, flags):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / f"{rank}/error.json"))
        return popcnn_command("train", "--integer", "--data", "absent", *flags.split())

    first, second = worker(1, flags), worker(0, flags)
    assert (first.status, second.status) == (status, status)
    assert "rror: " in first.err
    assert not second.err
    assert "cuda:x" in worker(2, "--out a.popcnn --device cuda:x").err


@pytest.mark.parametrize(("command", "unbuffered"), [("popcnn devices", ""), ("popcnn.demo", "1")])
def test_a_closed_pipe_ends_a_command_quietly(command, unbuffered, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        result = subprocess.run(
            [sys.executable, "-m", *command.split()],
            stdout=pipe,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert (bool(result.returncode), result.stderr) == (True, b"")
