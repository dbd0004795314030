"""The exchange of totals between the processes of `torch.distributed`. It imports PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch import distributed

from popcnn.errors import DeviceError, InputError
from popcnn.integer.lowering.context import Share
from popcnn.integer.program.arena import SharedTotals
from popcnn.integer.program.kernel import Op
from popcnn.integer.program.machine import Machine, Memory


class Workers:
    def __init__(self, machine: Machine) -> None:
        if not distributed.is_initialized():
            raise InputError("call torch.distributed.init_process_group before sharing a batch")
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        self._stream = machine.stream
        if self._stream is not None and not torch.cuda.is_available():
            raise DeviceError("workers on GPUs need a build of PyTorch for CUDA. Or use the cpu")

    def share(self, batch: int) -> Share:
        if batch < self.count:
            raise InputError(f"{self.count} workers cannot share a batch of {batch}. Enlarge it")
        first, stop = (batch * rank // self.count for rank in (self.rank, self.rank + 1))
        return Share(first, stop - first)

    def exchange(self, memory: Memory, totals: SharedTotals) -> Callable[[], None]:
        """A function that combines them in place, in order with the machine's work."""
        tensor = torch.as_tensor(memory.totals(totals.offset, totals.count))
        op = distributed.ReduceOp.SUM if totals.op is Op.ADD_INTO else distributed.ReduceOp.MAX
        stream = self._stream and torch.cuda.get_stream_from_external(self._stream, tensor.device)

        def combine() -> None:
            try:
                with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                    distributed.all_reduce(tensor, op)
            except RuntimeError as error:
                raise DeviceError(f"another worker stopped, or is out of reach: {error}") from None

        return combine
