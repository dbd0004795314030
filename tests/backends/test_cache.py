"""Keys, and the bound on the cache's size."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from popcnn.backends import cache


@dataclass
class Pair:
    first: object
    second: object = None


@dataclass
class OtherPair(Pair):
    pass


def test_values_that_differ_have_different_keys():
    six = np.arange(6, dtype=np.int8)
    values = [
        *(six, six[::-1], six.view(np.uint8), six.reshape(2, 3), six.reshape(3, 2).T, six.tolist()),
        *(0, 0.0, -0.0, False, None, "0", np.float32(0), 0.1, np.float32(0.1), np.nan, np.inf),
        *(Pair(1), Pair(None, 1), OtherPair(1), Pair(six), Pair(six + 1)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, frozenset("a"), frozenset("ab")),
    ]
    assert len(set(map(cache.key_of, values))) == len(values)
    with pytest.raises(TypeError):
        cache.key_of(Pair(object()))


def test_every_process_has_the_same_key():
    script = "from popcnn.backends.cache import *; print(key_of(frozenset('abcdefgh')))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    key = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert key.strip() == cache.key_of(frozenset("abcdefgh"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has room for three entries of `write`."""
    monkeypatch.setenv("POPCNN_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "source_digest", lambda: "unchanged")
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    monkeypatch.setattr(cache, "_BYTES_BETWEEN_TRIMS", 1000)
    return tmp_path


def write(number, size=1000):
    cache.write_data(key := cache.key_of(number), None, [bytes([number]) * size])
    for path in cache.cache_folder().glob(f"{key}*"):
        os.utime(path, (number, number))


def read(number):
    entry = cache.read_data(cache.key_of(number))
    return entry and b"".join(entry[1])


def test_an_entry_gives_back_its_header_and_its_pieces(folder):
    pieces = [b"abc", b"", bytes(range(64)), b"z"]
    cache.write_data(key := cache.key_of(0), {"steps": [1, 2]}, pieces)
    assert cache.read_data(key) == ({"steps": [1, 2]}, pieces)


def test_the_entries_used_longest_ago_make_room(folder):
    for number in (1, 2, 3):
        write(number)
    assert read(1) == b"\1" * 1000
    write(4)
    assert [number for number in range(5) if read(number)] == [1, 3, 4]


def test_an_entry_that_is_too_large_is_not_written_and_displaces_none(folder):
    write(1)
    write(2, 4000)
    assert read(1)
    assert len(list(folder.iterdir())) == 1


def test_small_entries_are_bounded_too(folder):
    for number in range(300):
        cache.compile_cached(str(number), ".ll", [], lambda: bytes(68))
    assert 30 < len(list(folder.iterdir())) < 70


def test_the_cache_leaves_most_of_a_nearly_full_disk(folder, monkeypatch):
    def disk_usage(path):
        return SimpleNamespace(free=15_000 - sum(x.stat().st_size for x in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    for number in (1, 2, 3):
        write(number)
    assert [number for number in range(4) if read(number)] == [3]


def test_only_its_own_files_are_deleted(folder):
    names = ["notes.txt", "weights.bin", "coco.data", f"{'0' * 64}.bin.bak"]
    for name in (*names, f"{'0' * 64}.bin", f".popcnn-{'0' * 16}.tmp"):
        (folder / name).write_bytes(bytes(5000))
    write(1)
    assert {path.name for path in folder.iterdir()} == {*names, f"{cache.key_of(1)}.data"}


def test_an_entry_under_another_name_is_refused(folder):
    write(1)
    (folder / f"{cache.key_of(1)}.data").rename(folder / f"{cache.key_of(2)}.data")
    assert read(2) is None
