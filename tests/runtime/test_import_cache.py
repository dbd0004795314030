"""A second load of an ONNX file imports nothing, and gives what an import would."""

import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import popcnn
from popcnn import loading
from popcnn.backends import cache
from popcnn.runtime import import_cache
from tests.formats.onnx.graphs import Sketch

X = np.float32([[1, 2, 3]])


@pytest.fixture(autouse=True)
def imports(tmp_path, monkeypatch):
    """The files that were imported, starting from an empty cache."""
    names, read_model = [], loading.read_model
    monkeypatch.setenv("POPCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "source_digest", lambda: "unchanged")
    monkeypatch.setattr(import_cache, "_CLOCK_LAG_NANOSECONDS", 0)
    monkeypatch.setattr(loading, "read_model", lambda *a: names.append(a[0]) or read_model(*a))
    return names


def save(path, factor, apart=False):
    s = Sketch()
    proto = s.model(s.MatMul(s.input("N", 3), np.eye(3, dtype=np.float32) * factor))
    path.parent.mkdir(exist_ok=True)
    path.with_name("net.data").unlink(missing_ok=True)
    onnx.save(proto, path, save_as_external_data=apart, location="net.data", size_threshold=0)
    return path


def assert_multiplies(path, factor):
    np.testing.assert_array_equal(popcnn.load(path).compile("reference")(X), X * factor)


@pytest.mark.parametrize("apart", [False, True])
def test_each_content_is_imported_once(tmp_path, imports, apart):
    for factor in (2, 3):
        path = save(tmp_path / "net.onnx", factor, apart)
        assert_multiplies(path, factor)
        assert_multiplies(path, factor)
    assert len(imports) == 2


def test_a_second_start_needs_neither_onnx_nor_the_planner(tmp_path):
    script = "import sys, popcnn; from popcnn.plan import fusion\n{}\n"
    script += "assert popcnn.load(sys.argv[1]).compile('cpu', 1)([[1., 2, 3]])[0, 2] == 6\n"
    path = save(tmp_path / "net.onnx", 2)
    for code in (
        script.format(""),
        script.format("fusion.make_plan = None") + "assert 'onnx' not in sys.modules",
    ):
        subprocess.run([sys.executable, "-c", code, path], check=True)


def test_one_graph_beside_other_data(tmp_path):
    first, second = (save(tmp_path / str(n) / "net.onnx", n, apart=True) for n in (2, 3))
    assert first.read_bytes() == second.read_bytes()
    assert_multiplies(first, 2)
    assert_multiplies(second, 3)


def test_data_that_is_missing_or_outside_the_folder_is_still_refused(tmp_path):
    assert_multiplies(path := save(tmp_path / "models/net.onnx", 2, apart=True), 2)
    data = path.with_name("net.data")
    moved = data.rename(tmp_path / "net.data")
    with pytest.raises(popcnn.ModelError, match="is missing"):
        popcnn.load(path)
    data.symlink_to(moved)
    with pytest.raises(popcnn.ModelError, match="outside the model's folder"):
        popcnn.load(path)


def test_options_are_in_the_key(tmp_path, imports):
    s, path = Sketch(), tmp_path / "net.onnx"
    onnx.save(s.model(s.Sign(s.input("N", 2))), path)
    for _ in range(2):
        for sign in (1, -1):
            assert popcnn.load(path, zero_sign=sign).compile("reference")([[0.0, 0]])[0, 0] == sign
        assert popcnn.load(path, zero_sign=1, input_shape=[5]).input_shapes == ((5,),)
    assert len(imports) == 3
    with pytest.raises(popcnn.ModelError, match="has its own padding"):
        popcnn.load(path, zero_sign=1, pad_value=0)


def test_every_load_warns(tmp_path):
    s, path = Sketch(), tmp_path / "net.onnx"
    onnx.save(s.model(s.Softmax(s.input("N", 3), axis=0)), path)
    for _ in range(2):
        with pytest.warns(UserWarning, match="that axis is no batch"):
            popcnn.load(path)


def test_a_file_that_is_replaced_during_its_import_is_not_cached(tmp_path, monkeypatch):
    def replace_and_read(*arguments):
        time.sleep(0.02)
        save(path, 3)
        return read_model(*arguments)

    path, read_model = save(tmp_path / "net.onnx", 2), loading.read_model
    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_model", replace_and_read)
        assert_multiplies(path, 3)
    assert_multiplies(save(path, 2), 2)


def test_a_damaged_entry_costs_an_import(tmp_path, imports):
    assert_multiplies(path := save(tmp_path / "net.onnx", 2), 2)
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert_multiplies(path, 2)
    assert_multiplies(path, 2)
    assert len(imports) == 2
