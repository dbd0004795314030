import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from popcnn.demo.samples import MODEL, read_samples
from tests.cli.conftest import popcnn_command  # noqa: F401


@pytest.fixture
def run(popcnn_command, monkeypatch):  # noqa: F811
    """`popcnn run` beside a folder of 40 images, one of them damaged, in chunks of 4."""
    monkeypatch.setattr("popcnn.bulk.inputs._LARGEST_BATCH", 4)
    monkeypatch.setattr("popcnn.bulk.inputs._LARGEST_UNFITTED_BATCH", 4)
    Path("photos").mkdir()
    for number, pixels in enumerate(read_samples()[0][:40]):
        Image.fromarray(pixels[..., 0]).save(f"photos/{number:02}.png")
    Path("photos/05.png").write_text("not an image")
    return lambda *arguments, model=MODEL: popcnn_command("run", model, "--device=cpu", *arguments)


@pytest.fixture
def start(run):
    """The same in a process of its own, which saves its progress after every chunk."""
    script = (
        # A shell's background job inherits Ctrl-C as ignored.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from popcnn.bulk import inputs, outputs; from popcnn.cli import main;"
        "inputs._LARGEST_BATCH = inputs._LARGEST_UNFITTED_BATCH = 4;"
        "outputs._SECONDS_BETWEEN_SAVES = 0; main()"
    )
    processes = []

    def start(*arguments, model=MODEL):
        command = [sys.executable, "-c", script, "run", model, "--device=cpu", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


class Gate:
    """An image that is a named pipe, so that a run waits there."""

    path = Path("gate.png")

    def close(self):
        self.path.unlink(missing_ok=True)
        os.mkfifo(self.path)
        os.utime(self.path, (0, 0))

    def reached(self, process):
        """Gives the pipe's other end once it is being read; then the name is an empty file's."""
        while process.poll() is None:
            try:
                end = os.open(self.path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError:
                time.sleep(0.01)
            else:
                (empty := Path("empty")).touch()
                os.utime(empty.replace(self.path), (0, 0))
                return os.fdopen(end, "wb")
        pytest.fail(process.stderr.read())


@pytest.fixture
def gate(run):
    (gate := Gate()).close()
    return gate
