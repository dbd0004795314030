"""The kernel cache, the dump, and llvmlite's lock."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import popcnn
from popcnn.backends import cache
from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.runtime import loader
from tests.support import Case


@pytest.fixture
def case():
    b = popcnn.Builder()
    return Case(b.build(b.relu(b.input((3, 2, 2)))).with_preprocessing(mean=128))


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The sources that were compiled, starting from an empty cache."""
    sources, object_code = [], compiler.object_code
    monkeypatch.setenv("POPCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "UNIT_LENGTH", 10**9)  # one unit, on any CPU
    monkeypatch.setattr(compiler, "object_code", lambda *a: sources.append(a[0]) or object_code(*a))
    return sources


def check(case):
    pixels = case.pixels(2)
    expected = case.model.compile("reference")(pixels)
    np.testing.assert_array_equal(case.model.compile("cpu", 1)(pixels), expected)


def test_a_second_start_compiles_nothing(case, compiles):
    check(case)
    check(case)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:99] + b[99:][::-1]]
)
def test_a_damaged_cache_costs_a_recompile(case, compiles, damage):
    check(case)
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check(case)
    check(case)
    assert len(compiles) == 2


def test_a_read_only_cache_costs_a_recompile(case, compiles, monkeypatch):
    def refuse(path, *pieces, sync):  # permissions would not stop root
        raise PermissionError(path)

    monkeypatch.setattr(cache, "write_atomically", refuse)
    check(case)
    check(case)
    assert len(compiles) == 2


def test_a_cache_that_is_no_folder_costs_a_recompile(case, compiles):
    cache.cache_folder().write_text("in the way")
    check(case)
    assert len(compiles) == 1


def test_the_dump_holds_no_layer_names(tmp_path, monkeypatch):
    monkeypatch.setenv("POPCNN_DUMP", str(tmp_path))
    builder = popcnn.Builder()
    x = builder.sign(builder.input((9,), name='secret "x"\n'), name="secret }")
    builder.build(builder.binary_dense(x, np.ones((2, 9)), name="secret")).compile("cpu", 1)
    (source,) = map(Path.read_text, tmp_path.glob("*.ll"))
    assert "define void @run" in source
    assert "secret" not in source


def test_llvmlite_takes_the_lock_that_forks_hold():
    """It is private to llvmlite, so an upgrade may replace it."""
    with ThreadPoolExecutor(1) as other:
        with loader.LLVM_LOCK:
            call = other.submit(llvm.get_process_triple)
            assert not wait([call], timeout=0.1).done
        assert call.result(60)
