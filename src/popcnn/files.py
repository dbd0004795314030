"""Writing a file so that a reader sees all of it or none."""

from __future__ import annotations

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    # Not `tempfile`, whose files ignore the umask and would leave a model unreadable to others.
    draft = path.parent / f".popcnn-{secrets.token_hex(8)}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
