from pathlib import Path

import pytest

from popcnn import ModelError
from popcnn.training import checkpoint
from popcnn.training.checkpoint import Checkpoint

SAMPLE = Path(__file__).parents[1] / "nn/samples/version1.checkpoint"


def test_a_damaged_checkpoint_is_refused(tmp_path):
    path, good = tmp_path / "run.checkpoint", SAMPLE.read_bytes()
    for content in (b"", good[:-5], good[:-1] + bytes([good[-1] ^ 1])):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"run\.checkpoint is damaged"):
            Checkpoint.read(path)


def test_a_newer_checkpoint_is_refused(tmp_path, monkeypatch):
    good = Checkpoint.read(SAMPLE)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 99)
        good.write(tmp_path / "newer")
    with pytest.raises(ModelError, match=r"version 99.*Upgrade"):
        Checkpoint.read(tmp_path / "newer")
