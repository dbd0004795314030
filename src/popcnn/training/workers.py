"""The processes that `torchrun` starts to share a run: their ranks, devices and exchanges.

A single worker needs no PyTorch, so the functions that do need it import it themselves.
"""

from __future__ import annotations

import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from popcnn.errors import DeviceError, InputError

if TYPE_CHECKING:
    import torch

Reduction = Literal["sum", "max"]


@dataclass(frozen=True)
class Worker:
    rank: int = 0
    count: int = 1
    local_rank: int = 0  # these two count only the workers on this machine
    local_count: int = 1

    @property
    def leads(self) -> bool:
        """The leader tests, reports and writes the files."""
        return self.rank == 0


def this_worker() -> Worker:
    """From the variables that `torchrun` sets."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if not all(name in os.environ for name in names):
        return Worker()
    return Worker(*(int(os.environ.get(name, 1)) for name in (*names, "LOCAL_WORLD_SIZE")))


def is_first_to_report(message: str) -> bool:
    """False if another worker on this machine has claimed the same message.

    Not the leader alone, since an error may be one worker's own, such as a missing GPU.
    """
    # torchrun makes a new folder for each attempt, and in it one for each worker.
    if own_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        name = f"popcnn-{zlib.crc32(ascii(message).encode()):08x}"
        try:
            (Path(own_file).parent.parent / name).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True


def worker_of_process_group() -> Worker:
    """For a program that has joined `torch.distributed`'s default group itself."""
    from torch import distributed

    if not distributed.is_initialized():
        raise InputError("call torch.distributed.init_process_group before sharing a batch")
    return Worker(distributed.get_rank(), distributed.get_world_size())


def device_of(worker: Worker, name: str) -> torch.device:
    """The workers on a machine take one GPU each, from the one that is named onwards."""
    import torch

    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", name.strip().lower())):
        raise InputError(f"cannot train on {name!r}. Use auto, cpu, cuda or cuda:N")
    gpus = 0 if match[0] == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if not gpus and not match[0].startswith("cuda"):
        return torch.device("cpu")
    index = int(match[1] or 0) + worker.local_rank
    if index >= gpus:
        raise DeviceError(
            f"there is no cuda:{index}: PyTorch {torch.__version__} finds {gpus} GPU(s). Each "
            f"worker needs its own, and a build of PyTorch for CUDA. Or use --device cpu"
        )
    return torch.device("cuda", index)


@contextmanager
def working(worker: Worker, device: torch.device) -> Iterator[None]:
    """Joins the other workers, if there are any: by NCCL on GPUs, and by Gloo on CPUs."""
    import torch

    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    if worker.count > 1:
        if not on_gpu and sys.platform == "linux" and worker.local_count == worker.count:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # no other machine takes part
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield
    except RuntimeError as error:
        # On the CPU, a failed allocation has no exception class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "CPUAllocator" not in str(error):
            raise
        raise DeviceError(f"{device} is out of memory. Use a smaller --batch") from None
    finally:
        if worker.count > 1:
            torch.distributed.destroy_process_group()


def require_gpu_exchanges() -> None:
    import torch

    if not torch.cuda.is_available():
        raise DeviceError("workers on GPUs need a build of PyTorch for CUDA. Or use the cpu")


def prepare_all_reduce(array: Any, op: Reduction, cuda_stream: int | None) -> Callable[[], None]:
    """A function that combines all workers' `array` in place, in order with the stream's work."""
    import torch
    from torch import distributed

    tensor = torch.as_tensor(array)
    reduction = distributed.ReduceOp.SUM if op == "sum" else distributed.ReduceOp.MAX
    stream = cuda_stream and torch.cuda.get_stream_from_external(cuda_stream, tensor.device)

    def all_reduce() -> None:
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                distributed.all_reduce(tensor, reduction)
        except RuntimeError as error:
            raise DeviceError(f"another worker stopped, or is out of reach: {error}") from None

    return all_reduce
