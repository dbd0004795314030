import os
import sys
from unittest.mock import MagicMock

import pytest

import popcnn
from popcnn.backends.cuda.driver import gpu_count
from popcnn.backends.devices import open_backend
from tests.support.processes import in_fresh_process, start_child, status_of


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.raises(popcnn.DeviceError, match="cuda extra with: pip install"):
        open_backend("cuda")
    assert open_backend("auto").description.startswith("cpu")


def test_a_gpu_that_is_not_there_is_named():
    message = "there is no cuda:99" if gpu_count() else "Install NVIDIA's driver"
    with pytest.raises(popcnn.DeviceError, match=message):
        open_backend("cuda:99")


def test_cuda_that_another_library_started_before_a_fork_is_named(monkeypatch):
    from cuda.bindings import driver

    monkeypatch.setattr(driver, "cuInit", lambda _: (driver.CUresult.CUDA_ERROR_NOT_INITIALIZED,))
    for device in ("cuda", "auto"):
        with pytest.raises(popcnn.DeviceError, match=r"forked.*'spawn'"):
            open_backend(device)


def fork_with_a_mock_gpu():
    from popcnn.backends.cuda import driver, gpu

    def check():
        mock.reset_mock()
        assert not device.is_current()
        for call in (device.__enter__, lambda: open_backend("auto")):
            with pytest.raises(popcnn.DeviceError, match=r"forked.*'spawn'"):
                call()
        device._release(1, mock.cuMemFree)
        assert not mock.mock_calls

    gpu.cuda = mock = MagicMock()
    gpu.checked = lambda result: MagicMock()
    device = gpu.Gpu(0)
    driver._started_in.add(os.getpid())
    return status_of(start_child(check))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_the_driver_alone():
    assert in_fresh_process(fork_with_a_mock_gpu) == 0
