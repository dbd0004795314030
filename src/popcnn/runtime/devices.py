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

_OTHER_SPELLINGS = {"fp32": "float32", "float16": "fp16", "bfloat16": "bf16"}


@compiling()
def open_backend(device: str, threads: int | None = None, precision: str = "float32") -> Backend:
    """The arguments are those of `Model.compile`."""
    wanted, chosen = precision_named(precision), choose_device(device, threads)
    backend: Backend
    granted = "float32"
    if chosen.kind == "cuda":
        from popcnn.backends.cuda.backend import CudaBackend

        granted = "fp16" if wanted == "fp16" else granted
        backend = CudaBackend(chosen.index, granted == "fp16")
    elif chosen.kind == "cpu":
        from popcnn.backends.cpu.backend import CpuBackend

        backend = cpu = CpuBackend(threads, wanted == "bf16")
        granted = "bf16" if cpu.target.uses_bf16 else granted
    else:
        backend = ReferenceBackend()
    if granted != wanted:
        needs = "GPUs" if wanted == "fp16" else "CPUs with AVX-512 BF16"
        message = f"{wanted} is for {needs}. On the device {chosen.kind}, floats stay float32"
        warnings.warn(message, stacklevel=4)  # the caller of `Model.compile`
    backend.request = (str(device), threads, wanted)
    return backend


def precision_named(name: str) -> str:
    """float32, fp16 or bf16, however it is spelled."""
    spelled = str(name).strip().lower()
    precision = _OTHER_SPELLINGS.get(spelled, spelled)
    if precision not in _OTHER_SPELLINGS.values():
        raise InputError(f"precision is 'float32', 'fp16' or 'bf16', not {name!r}")
    return precision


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
