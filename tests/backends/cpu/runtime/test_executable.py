"""Whole programs in the cache."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest

import popcnn
from popcnn.backends import cache
from popcnn.backends.cpu.runtime import host, program
from popcnn.vision import Classifier

PIXELS = np.random.default_rng(0).integers(0, 256, (35, 6, 7, 3), np.uint8)


def network(seed=0, slope=0.1):
    """It has buffers of both owners, and constants of several types and odd sizes."""
    b, random = popcnn.Builder(), np.random.default_rng(seed)
    x = b.sign(b.binary_conv(b.input((3, 6, 7)), random.normal(size=(9, 3, 3, 3)), padding=1))
    x = b.leaky_relu(b.conv(x, random.normal(size=(5, 9, 3, 3)), padding=1), slope)
    model = b.build(b.dense(x, random.normal(size=(7, 5 * 42))))
    return model.with_preprocessing(mean=128, scale=1 / 64)


@pytest.fixture
def saved(tmp_path):
    def saved(model):
        model.save(tmp_path / "model.popcnn")
        return popcnn.load(tmp_path / "model.popcnn")

    return saved


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def plans(folder, monkeypatch):
    """A graph for each program that was generated, from a cache that has only kernels."""
    graphs, plan_for = [], program.plan_for
    monkeypatch.setenv("POPCNN_CACHE", str(folder))
    monkeypatch.setattr(cache, "source_digest", lambda: "unchanged")
    monkeypatch.setattr(program, "plan_for", lambda *a: graphs.append(a[0]) or plan_for(*a))
    for entry in entries():
        entry.unlink()
    return graphs


def entries():
    return list(cache.cache_folder().glob("*.data"))


def check(model, threads=1):
    engine, expected = model.compile("cpu", threads), model.compile("reference")(PIXELS)
    np.testing.assert_allclose(engine(PIXELS), expected, atol=1e-3)
    return engine


@pytest.mark.parametrize("threads", [1, 3])
def test_a_second_start_generates_nothing(saved, plans, guards, threads):
    first, second = (check(saved(network()), threads) for _ in range(2))
    assert len(plans) == 1
    np.testing.assert_array_equal(second(PIXELS), first(PIXELS))


def test_constants_stay_aligned(saved, monkeypatch):
    check(saved(network()))
    constants, workspace = [], program.Workspace
    monkeypatch.setattr(
        program, "Workspace", lambda x, *rest: constants.extend(x.constants) or workspace(x, *rest)
    )
    check(saved(network()))
    assert {constant.ctypes.data % 64 for constant in constants} == {0}


def test_a_cached_program_has_its_summary_profile_and_trace(saved, plans):
    first, second = (check(saved(network())) for _ in range(2))
    assert second.summary() == first.summary()
    kernels = [(stage.name, stage.kernel) for stage in first.summary().stages]
    assert [(stage.name, stage.kernel) for stage in second.profile(PIXELS)] == kernels
    assert len(plans) == 2
    np.testing.assert_equal(second.trace(PIXELS), first.trace(PIXELS))
    assert len(entries()) == 1


def test_the_dump_is_written_with_a_filled_cache(saved, tmp_path, monkeypatch):
    check(saved(network()))
    monkeypatch.setenv("POPCNN_DUMP", str(tmp_path / "dump"))
    check(saved(network()))
    assert any("define void @run" in path.read_text() for path in (tmp_path / "dump").iterdir())


def test_all_that_shapes_a_program_is_in_its_key(saved, plans, monkeypatch):
    model, target = saved(network()), host.host_target()
    check(model)
    check(saved(network(seed=1)))
    check(saved(network(slope=0.2)))
    check(model.with_preprocessing(mean=64, scale=1 / 64))
    check(model, threads=2)
    monkeypatch.setattr(cache, "source_digest", lambda: "upgraded")
    check(model)
    other = replace(target, isa=replace(target.isa, registers=target.isa.registers - 1))
    monkeypatch.setattr(host, "host_target", lambda: other)
    check(model)
    assert len(plans) == len(entries()) == 7


def test_labels_a_classifier_and_a_pickle_share_the_entry(saved, plans):
    model = saved(network())
    engine = check(model)
    check(model.with_labels(list("abcdefg")))
    Classifier(model, device="cpu", threads=1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(engine))(PIXELS), engine(PIXELS))
    assert len(plans) == 1


def test_models_that_no_file_holds_leave_no_weights(saved):
    check(network())
    popcnn.quantize(saved(network()), PIXELS, device="cpu").model.compile("cpu", 1)
    assert not entries()


def test_unknown_source_neither_reads_nor_writes(saved, plans, monkeypatch):
    check(saved(network()))
    monkeypatch.setattr(cache, "source_digest", lambda: None)
    check(saved(network()))
    assert (len(plans), len(entries())) == (2, 1)


def flipped(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index:][1:]


def test_a_damaged_entry_costs_a_recompile(saved, plans):
    check(model := saved(network()))
    (entry,) = entries()
    good = entry.read_bytes()
    cut = [good[:length] for length in (0, 3, 4, 100, -64, -1)]
    changed = [flipped(good, index) for index in (0, 7, 20, len(good) // 4, -100, -1)]
    for count, content in enumerate([*cut, *changed, bytes(len(good)), good + b"\0"], 2):
        entry.write_bytes(content)
        check(model)
        assert len(plans) == count
        assert entry.read_bytes() == good


def test_an_engine_outlives_its_entry(saved):
    check(saved(network()))
    engine = check(saved(network()))
    expected = engine(PIXELS)
    entries()[0].write_bytes(b"")
    np.testing.assert_array_equal(engine(PIXELS), expected)


def test_a_read_only_cache_is_still_read(saved, plans, monkeypatch):
    def refuse(*args, **options):  # permissions would not stop root
        raise PermissionError

    check(saved(network()))
    monkeypatch.setattr(cache, "write_atomically", refuse)
    monkeypatch.setattr(cache.os, "utime", refuse)
    check(saved(network()))
    assert len(plans) == 1
    check(saved(network(seed=1)))
    assert (len(plans), len(entries())) == (2, 1)


def test_a_folder_in_place_of_an_entry_costs_a_recompile(saved, plans):
    check(model := saved(network()))
    (entry,) = entries()
    entry.unlink()
    entry.mkdir()
    check(model)
    shutil.rmtree(entry)
    assert len(plans) == 2
