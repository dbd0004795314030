import signal
import subprocess
import sys

from popcnn.files import write_atomically

KILLED_WRITER = """
import os, pathlib, signal, sys
from popcnn.files import write_atomically
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
write_atomically(pathlib.Path(sys.argv[1]), b"new")
"""


def test_a_file_is_replaced_and_follows_the_umask(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    mode = path.stat().st_mode
    write_atomically(path, b"new")
    assert ([*tmp_path.iterdir()], path.read_bytes(), path.stat().st_mode) == ([path], b"new", mode)


def test_a_killed_writer_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"
