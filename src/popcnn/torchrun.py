"""This process's place among those that `torchrun` started. It needs no PyTorch."""

from __future__ import annotations

import os
from dataclasses import dataclass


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
