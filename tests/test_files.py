import os
import signal
import subprocess
import sys

import pytest

from popcnn.files import write_atomically

KILLED_WRITER = """
import os, pathlib, signal, sys
from popcnn.files import write_atomically
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
write_atomically(pathlib.Path(sys.argv[1]), b"new")
"""


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_file_is_replaced_and_follows_the_umask(has_unnamed_files, tmp_path, monkeypatch):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (path := tmp_path / "file").write_bytes(b"old")
    mode = path.stat().st_mode
    write_atomically(path, b"new")
    assert ([*tmp_path.iterdir()], path.read_bytes(), path.stat().st_mode) == ([path], b"new", mode)


def test_a_killed_writer_leaves_only_the_old_file(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("this file system has no unnamed files")
    (path := tmp_path / "file").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == -signal.SIGKILL
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], b"old")


def test_only_abandoned_drafts_are_cleared_away(tmp_path):
    abandoned, in_use, unrelated = (f".popcnn-{x}.tmp" for x in ("a" * 16, "b" * 16, "notes"))
    for name in (abandoned, in_use, unrelated):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, None if name == in_use else (0, 0))
    write_atomically(tmp_path / "file", b"")
    assert {path.name for path in tmp_path.iterdir()} == {in_use, unrelated, "file"}
