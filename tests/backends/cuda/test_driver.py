import os
import sys
from unittest.mock import MagicMock

import pytest

import popcnn
from popcnn.backends.cuda import driver
from popcnn.runtime.devices import open_backend
from tests.support.processes import in_fresh_process, start_child, status_of


@pytest.fixture
def mock_driver(monkeypatch):
    """A machine whose driver starts, and is for CUDA 12.8."""
    from cuda.bindings import driver as cuda

    monkeypatch.setattr(driver, "has_visible_driver", lambda: True)
    monkeypatch.setattr(cuda, "cuInit", lambda _: (cuda.CUresult.CUDA_SUCCESS,))
    monkeypatch.setattr(cuda, "cuDriverGetVersion", lambda: (cuda.CUresult.CUDA_SUCCESS, 12080))
    return cuda


def assert_says(message):
    with pytest.raises(popcnn.DeviceError, match=message):
        open_backend("cuda")
    with pytest.warns(UserWarning, match=f"running on the CPU.*{message}"):
        assert open_backend("auto").description.startswith("cpu")


def test_an_old_driver_is_named(mock_driver):
    assert_says("CUDA 12, not 13. Install NVIDIA's driver, version 580")


def test_without_the_extra_the_error_says_what_to_install(mock_driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    assert_says("cuda extra with: pip install")


def test_bindings_for_cuda_12_are_named(mock_driver, monkeypatch):
    monkeypatch.setattr("cuda.bindings.__version__", "12.9.4")
    assert_says("cuda-bindings is version 12.9.4.*pip install")


def test_a_missing_compiler_library_is_named(mock_driver, monkeypatch):
    missing = MagicMock(side_effect=RuntimeError("libnvrtc.so.13 was not found"))
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", missing)
    assert_says("libnvrtc.*pip install")


@pytest.mark.filterwarnings("error")
def test_without_a_gpu_auto_takes_the_cpu_quietly(mock_driver, monkeypatch):
    monkeypatch.setattr(mock_driver, "cuInit", lambda _: (mock_driver.CUresult(100),))  # no device
    assert open_backend("auto").description.startswith("cpu")
    monkeypatch.undo()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert open_backend("auto").description.startswith("cpu")


def test_a_gpu_that_is_not_there_is_named():
    message = "there is no cuda:99" if driver.gpu_count() else "Install NVIDIA's driver"
    with pytest.raises(popcnn.DeviceError, match=message):
        open_backend("cuda:99")


def test_cuda_that_another_library_started_before_a_fork_is_named(mock_driver, monkeypatch):
    failure = mock_driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    monkeypatch.setattr(mock_driver, "cuInit", lambda _: (failure,))
    for device in ("cuda", "auto"):
        with pytest.raises(popcnn.DeviceError, match=r"forked.*'spawn'"):
            open_backend(device)


def fork_with_a_mock_gpu():
    from popcnn.backends.cuda.runtime import gpu

    def check():
        mock.reset_mock()
        assert not device.is_current()
        for call in (device.__enter__, lambda: open_backend("auto")):
            with pytest.raises(popcnn.DeviceError, match=r"forked.*'spawn'"):
                call()
        device.own(set(), 1, mock.cuMemFree)
        device.finish_releases()
        assert not mock.mock_calls

    gpu.cuda = mock = MagicMock()
    gpu.checked = gpu.name_of = lambda _: MagicMock()
    device = gpu.Gpu(0)
    device.finish_releases()
    driver._started_in.add(os.getpid())
    return status_of(start_child(check))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_the_driver_alone():
    assert in_fresh_process(fork_with_a_mock_gpu) == 0
