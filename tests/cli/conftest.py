import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from benchmarks import darknet
from popcnn.cli import main
from tests.support.random_networks import random_seeded_network
from tests.support.sbnn_files import write_toml, write_weights

CFG = """
[net] width=8 height=8 channels=3
[convolutional] filters=2 size=1 activation=mish
[convolutional] filters=32 size=3 pad=1 activation=leaky
[maxpool] stride=2
[convolutional] filters=32 size=3 pad=1 activation=leaky xnor=1
[convolutional] filters=12 activation=linear
[yolo] classes=1 num=2 anchors=2,3,4,5
"""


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


@pytest.fixture
def sbnn_network(tmp_path):
    """In net.toml and net.csv."""
    network = random_seeded_network(1)
    write_toml(tmp_path / "net.toml", network.architecture)
    write_weights(tmp_path / "net.csv", network)
    return network


@pytest.fixture
def darknet_model(tmp_path):
    """Its arguments. It has float and binary layers, and three images lie in photos/."""
    (tmp_path / "net.cfg").write_text("\n".join(CFG.split()))
    (tmp_path / "net.weights").write_bytes(darknet.seeded_weights(tmp_path / "net.cfg"))
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (3, 9, 13, 3), "B")):
        Image.fromarray(pixels).save(tmp_path / f"photos/{number}.png")
    return "net.cfg", "--weights=net.weights"


@pytest.fixture
def convert_to_int8(popcnn_command, darknet_model):
    flags = ("int8.popcnn", "--int8", "--calibrate=photos", "--device=reference")
    return lambda *more: popcnn_command("convert", *darknet_model, *flags, *more)


@pytest.fixture
def one_timed_call(monkeypatch):
    monkeypatch.setattr("popcnn.timing.median_seconds", lambda run: (run(), 1.0)[1])
