"""Timing a call as its caller sees it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

_SECONDS, _LEAST_CALLS = 0.5, 3


def median_seconds(call: Callable[[], object]) -> float:
    """Repeats `call` for about half a second, after one call that warms it up."""
    call()
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < end or len(times) < _LEAST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
