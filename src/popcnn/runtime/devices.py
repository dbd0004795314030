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


@compiling()
def open_backend(device: str, threads: int | None = None, precision: str = "float32") -> Backend:
    """The arguments are those of `Model.compile`."""
    wanted = str(precision).strip().lower()
    if wanted not in ("float32", "fp32", "float16", "fp16"):
        raise InputError(f"precision is 'float32' or 'fp16', not {precision!r}")
    chosen, fp16 = choose_device(device, threads), wanted.endswith("16")
    if fp16 and chosen.kind != "cuda":
        message = f"fp16 is for GPUs. On the device {chosen.kind}, floats stay float32"
        warnings.warn(message, stacklevel=4)  # the caller of `Model.compile`

    backend: Backend
    if chosen.kind == "cuda":
        from popcnn.backends.cuda.backend import CudaBackend

        backend = CudaBackend(chosen.index, fp16)
    elif chosen.kind == "cpu":
        from popcnn.backends.cpu.backend import CpuBackend

        backend = CpuBackend(threads)
    else:
        backend = ReferenceBackend()
    backend.request = (str(device), threads, wanted)
    return backend


@dataclass(frozen=True)
class Device:
    kind: str  # reference, cpu or cuda
    index: int = 0


def choose_device(device: str, threads: int | None = None) -> Device:
    """The device with that name. A GPU that is missing or unusable is an error."""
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


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    available: bool
    description: str  # what it is, or why it cannot be used


def list_devices() -> list[DeviceStatus]:
    gpus = [f"cuda:{index}" for index in range(driver.gpu_count())] or ["cuda"]
    statuses = []
    for name in ("cpu", *gpus, "reference"):
        try:
            statuses.append(DeviceStatus(name, True, open_backend(name).description))
        except DeviceError as error:
            statuses.append(DeviceStatus(name, False, str(error)))
    return statuses
