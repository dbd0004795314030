import sys

import pytest

import popcnn
from popcnn.backends.cuda.driver import gpu_count
from popcnn.backends.devices import open_backend


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.raises(popcnn.DeviceError, match=r"pip install '\.\[cuda\]'"):
        open_backend("cuda")
    assert open_backend("auto").description.startswith("cpu")


def test_a_gpu_that_is_not_there_is_named():
    message = "there is no cuda:99" if gpu_count() else "Install NVIDIA's driver"
    with pytest.raises(popcnn.DeviceError, match=message):
        open_backend("cuda:99")
