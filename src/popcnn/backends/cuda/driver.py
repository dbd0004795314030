"""Whether a GPU can be used. This module imports without NVIDIA's packages."""

from __future__ import annotations

import os
from typing import Any

from popcnn.backends.forking import compiling
from popcnn.errors import DeviceError
from popcnn.extras import how_to_install

_OLDEST_DRIVER, _OLDEST_CAPABILITY = 13000, (7, 5)
AFTER_FORK = (
    "CUDA cannot run in a process that was forked after CUDA had started. Start workers with the "
    "method 'spawn', or leave the GPU alone until after the fork. Or use the device cpu"
)
_started_in: set[int] = set()  # this process or an ancestor, once it has found a usable GPU


class _ForkError(DeviceError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a `cuda.bindings` call returned after its status."""
    if result[0]:
        remedy = ". Free some GPU memory" if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else ""
        raise DeviceError(f"CUDA failed with {result[0].name}{remedy}")
    return result[1] if len(result) > 1 else None


def gpu_count() -> int:
    """0 unless the first GPU can be used, or could before a fork."""
    try:
        return require_gpu(0)
    except _ForkError:
        return 1  # so that "auto" tells of the fork, and is not quietly slow
    except DeviceError:
        return 0


@compiling()  # NVIDIA's packages can fail to import if two threads start on them at once
def require_gpu(index: int) -> int:
    """Says what is missing if that GPU cannot be used; else returns how many GPUs there are."""
    if _started_in - {os.getpid()}:
        raise _ForkError(AFTER_FORK)
    try:
        from cuda.bindings import driver
        from cuda.core import Device
    except ImportError as error:
        raise DeviceError(
            f"running on a GPU needs NVIDIA's packages ({error}). {how_to_install('cuda')}"
        ) from None
    try:
        checked(driver.cuInit(0))
        if checked(driver.cuDriverGetVersion()) < _OLDEST_DRIVER:
            raise DeviceError("its driver is too old for CUDA 13")
    except RuntimeError as error:
        cause = str(error) if isinstance(error, DeviceError) else "no NVIDIA driver is installed"
        if "NOT_INITIALIZED" in cause:  # another library, such as PyTorch, started it in the parent
            raise _ForkError(f"{cause}. {AFTER_FORK}") from None
        raise DeviceError(
            f"no usable NVIDIA GPU was found ({cause}). Install NVIDIA's driver, version 580 or "
            f"later, on a machine with a Turing or newer GPU. Or use the device cpu"
        ) from None
    count = int(checked(driver.cuDeviceGetCount()))
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}: this machine has {count} NVIDIA GPU(s)")
    if (device := Device(index)).compute_capability < _OLDEST_CAPABILITY:
        raise DeviceError(f"{device.name} is older than Turing, which CUDA 13 needs. Use the cpu")
    _started_in.add(os.getpid())
    return count
