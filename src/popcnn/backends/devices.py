"""From a device's name to its back end. Each back end is imported only when it is asked for."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass

from popcnn.backends.interface import Backend
from popcnn.backends.reference import ReferenceBackend
from popcnn.errors import DeviceError, InputError


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    available: bool
    description: str  # what it is, or why it cannot be used


def open_backend(device: str, threads: int | None = None, precision: str = "float32") -> Backend:
    name, wanted = str(device).strip().lower(), str(precision).strip().lower()
    if wanted not in ("float32", "fp32", "float16", "fp16"):
        raise InputError(f"precision is 'float32' or 'fp16', not {precision!r}")
    halves = wanted.endswith("16")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise InputError(f"threads is a whole number from 1 to 1024, not {threads!r}")
    if name == "auto":
        from popcnn.backends.cuda.driver import gpu_count

        name = "cuda" if gpu_count() else "cpu"
    if halves and name in ("cpu", "reference"):
        warnings.warn(f"fp16 is for GPUs. On the device {name}, floats stay float32", stacklevel=3)
    if name == "reference":
        return ReferenceBackend()
    if name == "cpu":
        from popcnn.backends.cpu import CpuBackend

        return CpuBackend(threads)
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", name):
        from popcnn.backends.cuda.driver import require_gpu

        index = int(match[1] or 0)
        require_gpu(index)
        from popcnn.backends.cuda.backend import CudaBackend

        return CudaBackend(index, halves)
    raise InputError(f"unknown device {device!r}. Use auto, cpu, cuda, cuda:N or reference")


def list_devices() -> list[DeviceStatus]:
    from popcnn.backends.cuda.driver import gpu_count

    gpus = [f"cuda:{index}" for index in range(gpu_count())] or ["cuda"]
    statuses = []
    for name in ("cpu", *gpus, "reference"):
        try:
            statuses.append(DeviceStatus(name, True, open_backend(name).description))
        except DeviceError as error:
            statuses.append(DeviceStatus(name, False, str(error)))
    return statuses
