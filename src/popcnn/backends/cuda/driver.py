"""Whether a GPU can be used. This module imports without NVIDIA's packages."""

from __future__ import annotations

import threading
from typing import Any

from popcnn.errors import DeviceError

_OLDEST_DRIVER, _OLDEST_CAPABILITY = 13000, (7, 5)
# NVIDIA's packages can fail to import if two threads start on them at once.
_IMPORTING = threading.Lock()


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


def require_gpu(index: int) -> int:
    """Says what is missing if that GPU cannot be used; else returns how many GPUs there are."""
    try:
        with _IMPORTING:
            from cuda.bindings import driver
            from cuda.core import Device
    except ImportError as error:
        raise DeviceError(
            f"running on a GPU needs popcnn's cuda extra ({error}): in popcnn's folder, run "
            f"pip install '.[cuda]'. Or use the device cpu"
        ) from None
    try:
        checked(driver.cuInit(0))
        if checked(driver.cuDriverGetVersion()) < _OLDEST_DRIVER:
            raise DeviceError("its driver is too old for CUDA 13")
    except RuntimeError as error:
        cause = str(error) if isinstance(error, DeviceError) else "no NVIDIA driver is installed"
        raise DeviceError(
            f"no usable NVIDIA GPU was found ({cause}). Install NVIDIA's driver, version 580 or "
            f"later, on a machine with a Turing or newer GPU. Or use the device cpu"
        ) from None
    count = int(checked(driver.cuDeviceGetCount()))
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}: this machine has {count} NVIDIA GPU(s)")
    if (device := Device(index)).compute_capability < _OLDEST_CAPABILITY:
        raise DeviceError(f"{device.name} is older than Turing, which CUDA 13 needs. Use the cpu")
    return count
