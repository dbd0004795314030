import sys
from dataclasses import dataclass

import pytest

from popcnn.cli import main


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def popcnn_command(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`. A traceback would fail the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["popcnn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run
