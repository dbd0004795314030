"""GPU time and host time of a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

_CALLS = 40
_HEAD_START_CYCLES = 10_000_000


def gpu_milliseconds(call: Callable[[], object], rounds: int = 3) -> float:
    """The median time between two CUDA events round one call.

    The calls queue up behind a kernel that sleeps, so the GPU never waits for the host.
    """
    for _ in range(3):
        call()
    times = []
    for _ in range(rounds):
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS)]
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for start, end in events:
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        times += [start.elapsed_time(end) for start, end in events]
    return statistics.median(times)


def host_microseconds(call: Callable[[], object], rounds: int = 15) -> float:
    """The median time that queueing one call takes."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        times.append((time.perf_counter() - start) / _CALLS * 1e6)
    torch.cuda.synchronize()
    return statistics.median(times)
