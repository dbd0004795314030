"""This process's place among those that `torchrun` started. It needs no PyTorch."""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Place:
    rank: int = 0
    count: int = 1
    local_rank: int = 0  # these two count only the workers on this machine
    local_count: int = 1

    @property
    def leads(self) -> bool:
        """The leader tests, reports and writes the files."""
        return self.rank == 0


def this_place() -> Place:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if not all(name in os.environ for name in names):
        return Place()
    return Place(*(int(os.environ.get(name, 1)) for name in (*names, "LOCAL_WORLD_SIZE")))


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
