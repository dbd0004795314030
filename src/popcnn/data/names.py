"""The order of class names, and which of them mean the same class."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence


def are_numbers(names: Collection[str]) -> bool:
    return bool(names) and all(name.isdecimal() and len(name) < 19 for name in names)


def in_class_order(names: Collection[str]) -> tuple[str, ...]:
    """By value if all are numbers, and otherwise as text."""
    as_text = sorted(names)
    return tuple(sorted(as_text, key=int) if are_numbers(names) else as_text)


def match_names(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """The number of each name that is a class: exactly, or else but for case or leading zeros."""
    exact = {name: number for number, name in reversed(list(enumerate(classes)))}
    counts = Counter(map(_plain, classes))
    alike = {_plain(name): number for name, number in exact.items() if counts[_plain(name)] == 1}
    numbers = {name: exact.get(name, alike.get(_plain(name))) for name in names}
    # Beside `A`, a folder `a` is another class.
    uses = Counter(numbers.values())
    return {
        name: number
        for name, number in numbers.items()
        if number is not None and (name in exact or uses[number] == 1)
    }


def _plain(name: str) -> str:
    return str(int(name)) if are_numbers([name]) else unicodedata.normalize("NFC", name.casefold())
