"""Whether a GPU can be used. This module imports without NVIDIA's packages."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
from typing import Any

from popcnn.backends.forking import compiling
from popcnn.errors import DeviceError, how_to_install

_CUDA_VERSION, _OLDEST_CAPABILITY = 13, 75
_INSTALL_DRIVER = "Install NVIDIA's driver, version 580 or later"
_started_in: set[int] = set()  # this process or an ancestor, once it has found a usable GPU


class NoGpuError(DeviceError):
    """There is no NVIDIA GPU, as opposed to one that lacks its software."""


class ForkError(DeviceError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "CUDA cannot run in a process that was forked after CUDA had started. Start workers "
            "with the method 'spawn', or leave the GPU alone until after the fork. Or use the "
            "device cpu"
        )


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a `cuda.bindings` call returned after its status."""
    if result[0]:
        remedy = ". Free some GPU memory" if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else ""
        raise DeviceError(f"CUDA failed with {result[0].name}{remedy}")
    return result[1] if len(result) > 1 else None


def gpu_count() -> int:
    """0 unless the first GPU can be used."""
    try:
        return require_gpu(0)
    except DeviceError:
        return 0


@compiling()  # NVIDIA's packages can fail to import if two threads start on them at once
def require_gpu(index: int) -> int:
    """Says what is missing if that GPU cannot be used; else returns how many GPUs there are."""
    if _started_in - {os.getpid()}:
        raise ForkError
    if not has_visible_driver():
        raise NoGpuError(
            f"no NVIDIA GPU was found. {_INSTALL_DRIVER}, on a machine with a Turing or newer GPU, "
            f"and check CUDA_VISIBLE_DEVICES. Or use the device cpu"
        )
    _require_packages()
    from cuda.bindings import driver

    (status,) = driver.cuInit(0)
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":  # another library started it in the parent
        raise ForkError
    if status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
        raise NoGpuError(f"no NVIDIA GPU was found ({status.name}). Use the device cpu")
    if status:
        raise DeviceError(f"CUDA did not start ({status.name}). {_INSTALL_DRIVER}")
    if (version := checked(driver.cuDriverGetVersion()) // 1000) < _CUDA_VERSION:
        raise DeviceError(
            f"the GPU's driver is for CUDA {version}, not {_CUDA_VERSION}. {_INSTALL_DRIVER}"
        )
    count = int(checked(driver.cuDeviceGetCount()))
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}: this machine has {count} NVIDIA GPU(s)")
    if capability_of(device := checked(driver.cuDeviceGet(index))) < _OLDEST_CAPABILITY:
        name = name_of(device)
        raise DeviceError(f"{name} is older than Turing, which CUDA 13 needs. Use the cpu")
    _started_in.add(os.getpid())
    return count


def name_of(device: Any) -> str:
    from cuda.bindings import driver

    return str(checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode())


def attribute_of(device: Any, name: str) -> int:
    from cuda.bindings import driver

    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(which, device)))


def capability_of(device: Any) -> int:
    """90 for compute capability 9.0."""
    major, minor = (attribute_of(device, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
    return 10 * major + minor


def has_visible_driver() -> bool:
    """It needs none of NVIDIA's packages, and does not start CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _require_packages() -> None:
    """Another package, such as PyTorch for CUDA 12, may have installed some or other versions."""
    try:
        from cuda import bindings

        if not bindings.__version__.startswith(f"{_CUDA_VERSION}."):
            raise ImportError(f"cuda-bindings is version {bindings.__version__}")
        if not importlib.util.find_spec("cuda.core"):  # which is imported for the first GPU array
            raise ImportError("cuda-core is missing")
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # which loads its library
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"a GPU needs NVIDIA's packages for CUDA {_CUDA_VERSION} "
            f"({str(error).splitlines()[0]}). {how_to_install('cuda')}"
        ) from None
