"""Times several calls against each other."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping

_TURN_SECONDS = 0.05
_LEAST_SECONDS = 12  # in all: a shared machine's slow spells last for seconds


def least_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's least time. They take turns, so that a slow spell of the machine meets all.

    A turn repeats its call for a while, so the least is taken with warm caches.
    """
    least = dict.fromkeys(calls, float("inf"))
    deadline = time.perf_counter() + _LEAST_SECONDS
    while (rounds := rounds - 1) >= 0 or time.perf_counter() < deadline:
        for name, call in calls.items():
            end = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                least[name] = min(least[name], time.perf_counter() - start)
    return least


def table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
