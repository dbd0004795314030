"""This process's device, and its place among the processes that `torchrun` started."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from popcnn.errors import DeviceError, InputError
from popcnn.torchrun import this_place


@dataclass(frozen=True)
class Worker:
    device: torch.device
    rank: int = 0
    count: int = 1


def this_worker(device: str) -> Worker:
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", device.strip().lower())):
        raise InputError(f"cannot train on {device!r}. Use auto, cpu, cuda or cuda:N")
    place = this_place()
    gpus = 0 if match[0] == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if not gpus and not match[0].startswith("cuda"):
        return Worker(torch.device("cpu"), place.rank, place.count)
    index = int(match[1] or 0) + place.local_rank
    if index >= gpus:
        raise DeviceError(
            f"there is no cuda:{index}: PyTorch {torch.__version__} finds {gpus} GPU(s). Each "
            f"worker needs its own, and a build of PyTorch for CUDA. Or use --device cpu"
        )
    return Worker(torch.device("cuda", index), place.rank, place.count)


@contextmanager
def working(worker: Worker) -> Iterator[None]:
    """Joins the other workers, if there are any: by NCCL on GPUs, and by Gloo on CPUs."""
    on_gpu = worker.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(worker.device)
    if worker.count > 1:
        if not on_gpu and sys.platform == "linux" and this_place().local_count == worker.count:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # no other machine takes part
        distributed.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield
    except RuntimeError as error:
        # On the CPU, only the text tells.
        if not isinstance(error, torch.OutOfMemoryError) and "CPUAllocator" not in str(error):
            raise
        raise DeviceError(f"{worker.device} is out of memory. Use a smaller --batch") from None
    finally:
        if worker.count > 1:
            distributed.destroy_process_group()
