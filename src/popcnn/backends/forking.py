"""A fork waits for compiles to end, so that its child inherits no lock that will never open.

A compile takes many that are not popcnn's: LLVM's, those of the modules that it imports, and before
Python 3.12, one for each cached property.
"""

from __future__ import annotations

# Hooks run in reverse order before a fork. These two have hooks that take locks which a compile may
# need, so theirs must be registered before ours.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

_compiling = threading.RLock()
_other_locks: list[Any] = []


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """One thread at a time, and no fork meanwhile. It is a decorator too."""
    with _compiling:
        yield


def hold_across_forks(lock: Any) -> None:
    """For a lock that is also taken outside compiles, and under which no other is taken."""
    with _compiling:
        _other_locks.append(lock)


def in_forked_child(hook: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)


def _lock_all() -> None:
    _compiling.acquire()
    for lock in _other_locks:
        lock.__enter__()


def _unlock_all() -> None:
    for lock in _other_locks:
        lock.__exit__(None, None, None)
    _compiling.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)
