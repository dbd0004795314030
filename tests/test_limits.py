"""Small files that ask for much. Those in ONNX are in `formats/onnx/test_limits.py`."""

import gzip
import io
import re
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import popcnn
from popcnn import limits
from popcnn.data import read_dataset
from popcnn.graph.file import network_bytes
from popcnn.graph.operations import Resample
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.runtime.model import network_of
from popcnn.training.checkpoint import Checkpoint
from tests.fuzz.sealed import seal, unseal

ROOT = Path(__file__).parents[1]
LIMITS = {name: x for name, x in vars(limits).items() if isinstance(x, limits.Limit)}
OUTPUT = '\n[[layer]]\ntype = "output"\nchannels = 2\n'


def test_the_manual_lists_every_limit_with_its_value():
    def number(text):
        power, less = re.fullmatch(r"(?:2\^(\d+)(?: - (\d+))?)?.*", text).groups()
        return 2 ** int(power) - int(less or 0) if power else int(text.replace(",", ""))

    row = r"\| ([^|]+?)(?:, plus ([\d,]+) a byte)? \| `(\w+)` \|"
    rows = re.findall(row, (ROOT / "docs/limits.md").read_text())
    listed = {name: (number(most), number(per_byte or "0")) for most, per_byte, name in rows}
    assert listed == {name: (limit.most, limit.per_byte) for name, limit in LIMITS.items()}


def test_every_limit_is_enforced_somewhere():
    files = [path for path in (ROOT / "src").rglob("*.py") if path.name != "limits.py"]
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in files)))
    assert set(LIMITS) - words == set()


def assert_refused_cheaply(read, message, error=popcnn.ModelError, most_bytes=2**25):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            read()
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def cfg(side, layers, channels=1):
    return f"[net] channels={channels} height={side} width={side} {layers}".replace(" ", "\n")


TEXTS = {
    "dotted.toml": ("a." * 50_000 + "a = 1", "5,000 dots"),
    "quoted.toml": ("[" + "'a' . \"b\"." * 9_000 + "a]", "5,000 dots"),
    "lists.toml": ("input = " + "[" * 50_000, "not valid TOML"),
    "tables.toml": ("input = " + "{a=" * 50_000, "not valid TOML"),
    "digits.toml": ("input = [0x" + "f" * 9_000 + "]" + OUTPUT, "more than 64 bits"),
    "sums.toml": ("input = [1, 9000, 9000]" + OUTPUT, r"layer 1 \(output\).*16,777,216 terms"),
    "channels.cfg": (cfg(1, "[activation] activation=leaky", 2**28), "line 5.*channels in all"),
    "layers.cfg": (cfg(1, "[empty] " * 2001), "line 2005.*2,000 layers"),
    "windows.cfg": (cfg(9000, "[maxpool] size=5000 stride=1"), "'layer0'.*steps for one image"),
    "held.cfg": (
        cfg(2**14, "[maxpool] " * 9 + "[shortcut] from=0,1,2,3,4,5,6,7"),
        "'layer6'.*held at once",
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_architectures(name, tmp_path):
    (text, message), path = TEXTS[name], tmp_path / name
    path.write_text(text)
    weights = path if path.suffix == ".toml" else None
    assert_refused_cheaply(lambda: popcnn.load(path, weights=weights), f"{name}.*{message}")


def test_tensors_that_are_done_with_do_not_count(tmp_path):
    (path := tmp_path / "long.cfg").write_text(cfg(2**14, "[maxpool] " * 30))
    assert popcnn.load(path).output_shapes == ((1, 2**14, 2**14),)


def padded(b, layers, reach):
    x = b.sign(b.input((1, 2 * reach, 2 * reach)))
    for _ in range(layers):
        x = b.sign(b.binary_conv(x, np.ones((1, 1, 3, 3)), padding=reach, dilation=reach))
    return [x]


def copies(b, layers, each):
    results = (b.relu(b.input((1, 2, 2))) for _ in range(layers))
    return [b.concatenate(*[x] * each) for x in results]


def with_wide_padding(b):
    return [b.conv(b.input((999, 1, 1)), np.ones((1, 999, 1, 1)), padding=1000, stride=9999)]


GRAPHS = {
    "'conv1' is past the limit of 8,388,608 border": lambda b: padded(b, 1, 1000),
    "'conv14', the model is past the limit of 67,108,864": lambda b: padded(b, 20, 200),
    "'conv1', the model .* held at once": with_wide_padding,
    "'relu1', the model .* held at once": lambda b: [b.relu(b.input((2**27,)))] * 20,
    "20,000 inputs and outputs": lambda b: [b.relu(b.input((1,)))] * 20_000,
    "'concatenate1' .* 1,024 tensors": lambda b: copies(b, 1, 1025),
    "'relu1' .* 256 places": lambda b: copies(b, 1, 257),
}


@pytest.mark.parametrize("message", GRAPHS)
def test_graphs(message):
    b = popcnn.Builder()
    assert_refused_cheaply(lambda: b.build(*GRAPHS[message](b)).compile("cpu"), message)


def test_the_stores_of_all_stages_count_together(monkeypatch):
    monkeypatch.setattr(limits, "PLAN_STORES", replace(limits.PLAN_STORES, most=10))
    b = popcnn.Builder()
    with pytest.raises(popcnn.ModelError, match=r"'concatenate3', the model .* 10 places"):
        b.build(*copies(b, 3, 4)).compile("cpu")


def test_huge_tensors_compile_without_huge_tables():
    b = popcnn.Builder()
    line = b.binary_conv(b.sign(b.input((1, 1, 2**26))), np.ones((1, 1, 1, 3)), padding=(0, 1))
    model = b.build(b.sign(line), b.space_to_depth(b.input((1, 8192, 8192))))
    tracemalloc.start()
    model.compile("cpu", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_a_fill_past_float32():
    resample = Resample(0, np.int32([[-1]]), fill=1e39)
    with pytest.raises(popcnn.ModelError, match="fill must be finite in float32"):
        resample.infer([TensorType(FLOAT32, (1,))])


def small_model():
    b = popcnn.Builder()
    return b.build(b.binary_dense(b.affine(b.input((3,))), np.ones((2, 3))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda nodes: nodes[0]["fields"].update(bias="0"), "malformed"),  # an array, twice
        (lambda nodes: nodes[1]["fields"]["weights"].update(shape=[9] * 99), "'dense1'.*64 axes"),
        (lambda nodes: nodes.extend([0] * 20_000), "20,000 operations"),
    ],
)
def test_model_files(change, message, tmp_path):
    key, document, arrays = unseal(network_bytes(network_of(small_model())))
    change(document["network"]["nodes"])
    (path := tmp_path / "net.popcnn").write_bytes(seal(key, document, arrays))
    assert_refused_cheaply(lambda: popcnn.load(path), f"net.popcnn.*{message}")


@pytest.mark.parametrize(
    ("key", "read"), [("popcnn", popcnn.load), ("popcnn.checkpoint", Checkpoint.read)]
)
def test_headers(key, read, tmp_path):
    (path := tmp_path / "file").write_bytes(safetensors.numpy.save({}, {key: "[" * 100_000}))
    assert_refused_cheaply(lambda: read(path), "file is damaged.*recursion")
    with path.open("wb") as file:
        file.write((2**25 + 1).to_bytes(8, "little"))
        file.truncate(2**26)
    assert_refused_cheaply(lambda: read(path), "file.*header is past the limit")


def test_a_model_that_could_not_be_read_is_not_written(tmp_path):
    with pytest.raises(popcnn.ModelError, match=r"cannot write .*header is past the limit"):
        small_model().with_labels(["a" * 2**25, "b"]).save(tmp_path / "net.popcnn")
    assert not list(tmp_path.iterdir())


def test_gzip_that_unpacks_to_gigabytes(tmp_path):
    content = gzip.compress(bytes(2**22)) * 256
    for name in ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz", "net.onnx.gz"):
        (tmp_path / name).write_bytes(content)
    message, most = r"\.gz is past the limit of [\d,]+ bytes unpacked", 2**28
    assert_refused_cheaply(lambda: read_dataset(tmp_path), message, popcnn.InputError, most)
    assert_refused_cheaply(lambda: popcnn.load(tmp_path / "net.onnx.gz"), message, most_bytes=most)


def test_npz_that_unpacks_to_much(tmp_path):
    np.savez_compressed(path := tmp_path / "data.npz", x_train=np.zeros(10**8, np.uint8), y_train=0)
    assert_refused_cheaply(lambda: read_dataset(path), "npz is past the limit", popcnn.InputError)


def test_npz_that_promises_more_than_it_holds(tmp_path):
    header, form = io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (2**50,)}
    np.lib.format.write_array_header_1_0(header, form)
    with zipfile.ZipFile(path := tmp_path / "data.npz", "w") as archive:
        for name in ("x_train.npy", "y_train.npy"):
            archive.writestr(name, header.getvalue())
    with pytest.raises(popcnn.InputError, match=r"cannot read x_train in .*data.npz"):
        read_dataset(path)


def test_lack_of_memory_is_a_clear_error(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    small_model().save(path := tmp_path / "net.popcnn")
    monkeypatch.setattr("popcnn.graph.file.read_safetensors", fail)
    with pytest.raises(
        popcnn.DeviceError, match=r"not enough memory to load .*net.popcnn"
    ) as error:
        popcnn.load(path)
    assert isinstance(error.value, MemoryError)
    np.savez(path := tmp_path / "data.npz", x_train=np.zeros((4, 1, 1)), y_train=[0, 0, 1, 1])
    monkeypatch.setattr(np, "flatnonzero", fail)
    with pytest.raises(popcnn.DeviceError, match="not enough memory to hold the data set"):
        read_dataset(path)
