"""What every command shares: its exit status, its errors and its progress bar."""

import json
import os
import subprocess
import sys

import pytest

from popcnn.demo.samples import MODEL


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["summary", "gone.popcnn"], 1, "no file gone.popcnn"),
        (["summary", "net.toml"], 1, "--weights"),
        (["summary", "net.csv"], 1, "not a popcnn model"),
        (["summary", "mnist-mlp", "--weights=net.csv"], 1, "the architecture needs"),
        (["summary", MODEL, "--device=cuda:99"], 1, "GPU"),
        (["summary", MODEL, "--mean=1,2"], 1, "mean has 2 values"),
        (["check", MODEL, "gone.png"], 1, "no input to check"),
        (["convert", MODEL, "gone/net.popcnn"], 1, "cannot write"),
        (["convert", "net.toml", "net.csv"], 2, "must end in .popcnn"),
        (["summary", MODEL, "--device=tpu"], 2, "unknown device"),
        (["summary", MODEL, "--scale=1/0"], 2, "--scale"),
        (["summary", MODEL, "--threads=0"], 2, "--threads"),
        (["run", MODEL], 2, "Missing argument"),
        (["fly"], 2, "No such command"),
    ],
)
def test_bad_input_exits_with_1_and_bad_usage_with_2(
    popcnn_command, sbnn_network, arguments, status, words
):
    result = popcnn_command(*arguments)
    assert (result.status, result.out) == (status, "")
    assert words in result.err


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_json(sbnn_network, tmp_path):
    ours, theirs = os.openpty()
    command = ["-m", "popcnn", "convert", "net.toml", "net.popcnn", "--weights=net.csv", "--json"]
    environment = {**os.environ, "TERM": "xterm"}
    out = subprocess.check_output(
        [sys.executable, *command], stderr=theirs, cwd=tmp_path, env=environment
    )
    os.close(theirs)
    with os.fdopen(ours, "rb") as terminal:
        assert b"Reading weights" in terminal.read1()
    assert json.loads(out)["path"] == "net.popcnn"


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
