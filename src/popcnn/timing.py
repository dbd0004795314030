"""Timing a call as its caller sees it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

_LEAST_CALLS = 3


def median_seconds(call: Callable[[], object], duration: float = 0.5) -> float:
    """Repeats `call` for about `duration` seconds, after one call that warms it up."""
    call()
    times: list[float] = []
    end = time.perf_counter() + duration
    while (start := time.perf_counter()) < end or len(times) < _LEAST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
