"""NumPy arrays through a real or an emulated GPU, in chunks of three images."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import popcnn
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import open_gpu
from tests.backends.cuda.emulated_gpu import emulate_gpu

VALUES = 1001
X = np.random.default_rng(0).normal(size=(300, VALUES)).astype(np.float32)
on_both = pytest.mark.parametrize(
    "device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture
def engine(device, monkeypatch):
    if device == "emulated":
        emulate_gpu(monkeypatch)
    monkeypatch.setattr("popcnn.backends.cuda.runtime.host_arrays.CHUNK_BYTES", 3 * 3 * 4 * VALUES)
    monkeypatch.setattr("popcnn.backends.cuda.runtime.host_arrays._LARGE_BYTES", 20_000)
    monkeypatch.setattr("popcnn.backends.cpu.runtime.copier._SLICE_BYTES", 2500)
    b = popcnn.Builder()
    x = b.input((VALUES,))
    return b.build(b.relu(x), b.affine(x, 2)).compile(device)


def is_right(outputs, x):
    return np.array_equal(outputs[0], np.maximum(x, 0)) and np.array_equal(outputs[1], 2 * x)


@on_both
def test_any_batch_from_several_threads(engine):
    batches = [X[n : 2 * n] for n in (1, 100, 3, 4, 7, 25, 97, 2)]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(is_right, pool.map(engine, batches), batches))


@on_both
def test_ctrl_c_leaves_the_engine_whole(engine, monkeypatch):
    def interrupt(*arguments):
        if next(turns) == 9:
            raise KeyboardInterrupt
        return download(*arguments)

    turns, download = itertools.count(), cuda.cuMemcpyDtoHAsync
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cuda, "cuMemcpyDtoHAsync", interrupt)
        engine(X)
    assert is_right(engine(X[::-1]), X[::-1])


@on_both
def test_a_thread_that_outlives_the_main_one_copies_by_itself(engine, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert is_right(engine(X), X)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_only_arrays_that_are_wholly_pinned_are_not_copied(engine, monkeypatch):
    def moves_directly(x, out):
        ends.clear()
        assert is_right(engine(x, out=out), x)
        return [array.ctypes.data in ends for array in (x, *out)]

    def copy(real, *arguments):
        ends.extend(arguments[:2])
        return real(*arguments)

    ends, gpu = [], open_gpu(0)
    for name in ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"):
        monkeypatch.setattr(cuda, name, functools.partial(copy, getattr(cuda, name)))
    with gpu:
        x, y = gpu.allocate_pinned(engine, 2 * X.nbytes).view(np.float32).reshape(2, *X.shape)
        x[...], registered = X, X.copy()
        assert moves_directly(x, (np.empty_like(X), y)) == [True, False, True]
        assert moves_directly(x[7:], (y[7:], np.empty_like(X[7:]))) == [True, True, False]
        checked(cuda.cuMemHostRegister(registered.ctypes.data, X.nbytes // 2, 0))
        try:
            assert moves_directly(registered[:140], (y[:140], x[:140]))[0]
            assert not moves_directly(registered, (y, x))[0]
        finally:
            cuda.cuMemHostUnregister(registered.ctypes.data)
