"""Whether a GPU can be used. This module imports without NVIDIA's packages."""

from __future__ import annotations

from typing import Any

from popcnn.errors import DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a `cuda.bindings` call returned after its status."""
    if result[0]:
        raise DeviceError(f"CUDA failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


def gpu_count() -> int:
    try:
        return _count_gpus()
    except DeviceError:
        return 0


def require_gpu(index: int) -> int:
    count = _count_gpus()
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}: this machine has {count} NVIDIA GPU(s)")
    return index


def _count_gpus() -> int:
    try:
        import cuda.core  # noqa: F401
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError(
            "running on a GPU needs popcnn's cuda extra: pip install 'popcnn[cuda]'. "
            "Or use the device cpu"
        ) from None
    try:
        checked(driver.cuInit(0))
        return int(checked(driver.cuDeviceGetCount()))
    except RuntimeError as error:
        cause = str(error) if isinstance(error, DeviceError) else "no NVIDIA driver is installed"
        raise DeviceError(
            f"no usable NVIDIA GPU was found ({cause}). Install NVIDIA's driver, version 580 or "
            f"later, on a machine with a Turing or newer GPU. Or use the device cpu"
        ) from None
