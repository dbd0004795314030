"""Times several calls against each other, and prints the results as Markdown tables."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

_TURN_SECONDS = 0.05
SECONDS = 12  # in all: a shared machine's slow spells last for seconds

Key = TypeVar("Key")


def least_seconds(
    calls: Mapping[Key, Callable[[], object]], rounds: int, seconds: float = SECONDS
) -> dict[Key, float]:
    """Each call's least time. They take turns, so that a slow spell of the machine meets all.

    A turn repeats its call for a while, so the least is taken with warm caches.
    """
    least = dict.fromkeys(calls, float("inf"))
    deadline = time.perf_counter() + seconds
    while (rounds := rounds - 1) >= 0 or time.perf_counter() < deadline:
        for name, call in calls.items():
            end = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                least[name] = min(least[name], time.perf_counter() - start)
    return least


def table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def print_table(rows: Mapping[str, Mapping[str, float]], form: str) -> None:
    """Each network's figures by their headings. `form` formats one, such as "{:.3g}"."""
    headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
    print(table_row(["Network", *headings]), table_row(["---", *["--:"] * len(headings)]), sep="\n")
    for name, row in rows.items():
        print(table_row([name, *(form.format(row[x]) if x in row else "-" for x in headings)]))
