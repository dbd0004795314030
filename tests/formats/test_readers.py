import zipfile
from pathlib import Path

import pytest

import popcnn
from benchmarks.networks import NAMES
from popcnn.formats.sbnn import NAMED_NETWORKS


def test_the_six_networks_ship():
    assert set(NAMED_NETWORKS) == set(NAMES)


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        ("cifar10-vg", "w.csv", "no file cifar10-vg.*cifar10-vgg"),
        ("x" * 5000, None, "no file"),
        (".", None, "is a folder"),
        ("CIFAR10-VGG", None, "--weights"),
        ("mnist-mlp", "missing.csv", "cannot read missing.csv"),
        ("mnist-mlp", ".", "cannot read"),
        (__file__, "w.csv", "takes no weight file"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_errors_say_what_to_give(source, weights, message):
    with pytest.raises(popcnn.ModelError, match=message):
        popcnn.load(source, weights=weights)


@pytest.mark.parametrize("name", ["net.pt", "net.onnx"])
def test_a_file_of_another_kind_is_named(tmp_path, name):
    path = tmp_path / name
    heads = {
        b"\x80\x02\x8a\x0al\xfc": "PyTorch.*from_torch",
        (Path(__file__).parents[1] / "nn/samples/version1.checkpoint").read_bytes(): "checkpoint",
        b"\x89HDF\r\n": "Keras.*tf2onnx",
        b"\x1c\0\0\0TFL3": "TensorFlow Lite",
        b"version https://git-lfs.github.com/spec/v1\n": "git lfs pull",
        b"\n\n<!DOCTYPE html>": "web page",
        b"\x08\x07\x12\x07pyt": "is truncated" if name == "net.onnx" else "ends in .onnx",
    }
    for head, message in heads.items():
        path.write_bytes(head)
        with pytest.raises(popcnn.ModelError, match=f"{name}.*{message}"):
            popcnn.load(path)
    for member, message in {"net/data.pkl": "from_torch", "net.onnx": "Unpack"}.items():
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, "")
        with pytest.raises(popcnn.ModelError, match=message):
            popcnn.load(path)


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("net.CFG", {"zero_sign": 1}, "zero sign is for ONNX"),
        ("net.toml", {"pad_value": 0}, "only for a Darknet"),
        ("net.onnx.GZ", {"weights": "w.csv"}, "takes no weight file"),
        ("net", {"zero_sign": -1}, "zero sign is for ONNX"),
    ],
)
def test_an_option_of_another_format_is_refused_before_reading(tmp_path, name, option, message):
    (tmp_path / name).touch()
    with pytest.raises(popcnn.ModelError, match=message):
        popcnn.load(tmp_path / name, **option)
