"""From a device's name to its back end. Each back end is imported only when it is asked for."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass

from popcnn.backends.cuda import driver
from popcnn.backends.forking import compiling
from popcnn.backends.interface import Backend
from popcnn.backends.reference import ReferenceBackend
from popcnn.errors import DeviceError, InputError


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    available: bool
    description: str  # what it is, or why it cannot be used


@dataclass(frozen=True)
class Device:
    kind: str  # reference, cpu or cuda
    index: int = 0


def choose_device(device: str, threads: int | None = None) -> Device:
    """One that is there, from its name."""
    name = str(device).strip().lower()
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise InputError(f"threads is a whole number from 1 to 1024, not {threads!r}")
    if name == "auto":
        name = _best_device()
    if name in ("cpu", "reference"):
        return Device(name)
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", name):
        driver.require_gpu(index := int(match[1] or 0))
        return Device("cuda", index)
    raise InputError(f"unknown device {device!r}. Use auto, cpu, cuda, cuda:N or reference")


def _best_device() -> str:
    try:
        driver.require_gpu(0)
    except driver.NoGpuError:
        return "cpu"
    except driver.ForkError:
        raise
    except DeviceError as error:
        warnings.warn(f"running on the CPU, since {error}", stacklevel=1)
        return "cpu"
    return "cuda"


@compiling()
def open_backend(device: str, threads: int | None = None, precision: str = "float32") -> Backend:
    wanted = str(precision).strip().lower()
    if wanted not in ("float32", "fp32", "float16", "fp16"):
        raise InputError(f"precision is 'float32' or 'fp16', not {precision!r}")
    backend = _open(choose_device(device, threads), threads, wanted.endswith("16"))
    backend.request = (str(device), threads, wanted)
    return backend


def _open(chosen: Device, threads: int | None, halves: bool) -> Backend:
    if chosen.kind == "cuda":
        from popcnn.backends.cuda.backend import CudaBackend

        return CudaBackend(chosen.index, halves)
    if halves:
        message = f"fp16 is for GPUs. On the device {chosen.kind}, floats stay float32"
        warnings.warn(message, stacklevel=5)
    if chosen.kind == "reference":
        return ReferenceBackend()
    from popcnn.backends.cpu.backend import CpuBackend

    return CpuBackend(threads)


def list_devices() -> list[DeviceStatus]:
    gpus = [f"cuda:{index}" for index in range(driver.gpu_count())] or ["cuda"]
    statuses = []
    for name in ("cpu", *gpus, "reference"):
        try:
            statuses.append(DeviceStatus(name, True, open_backend(name).description))
        except DeviceError as error:
            statuses.append(DeviceStatus(name, False, str(error)))
    return statuses
