"""Errors under `torchrun`, whose workers often all meet the same one."""

from __future__ import annotations

import os
import zlib
from pathlib import Path


def is_first_to_report(message: str) -> bool:
    """False if another worker on this machine has claimed the same message.

    Not the leader alone, since an error may be one worker's own, such as a missing GPU.
    """
    # torchrun makes a new folder for each attempt, and in it one for each worker.
    if own_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        name = f"popcnn-{zlib.crc32(ascii(message).encode()):08x}"
        try:
            (Path(own_file).parent.parent / name).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True
