"""Writing a file so that a reader sees all of it or none, and a kill leaves nothing behind."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import time
from pathlib import Path
from typing import BinaryIO

_DRAFT = ".popcnn-{}.tmp"
_ABANDONED_SECONDS = 3600


def write_atomically(path: Path, content: bytes) -> None:
    _remove_abandoned_drafts(path.parent)
    # Not `tempfile`, whose files ignore the umask and would leave a model unreadable to others.
    draft = path.parent / _DRAFT.format(secrets.token_hex(8))
    try:
        try:
            _write_then_name(draft, content)
        except (AttributeError, OSError):  # it takes Linux, and one of its usual file systems
            with draft.open("xb") as file:
                _write(file, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_then_name(path: Path, content: bytes) -> None:
    """A file that has no name vanishes with its writer."""
    descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with os.fdopen(descriptor, "wb") as file:
        _write(file, content)
        # The path is absolute, so `src_dir_fd` only makes Python follow the link, with `linkat`.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def _write(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


@functools.lru_cache(maxsize=1024)
def _remove_abandoned_drafts(folder: Path) -> None:
    """Once for each folder, which may be large."""
    with contextlib.suppress(OSError):
        for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 16)):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()
