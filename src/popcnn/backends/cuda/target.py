"""The GPU that code is generated for, and the instructions that it uses."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from enum import Enum

from popcnn.errors import DeviceError

# Of one multiprocessor: its registers, and its share of an H100's memory bandwidth.
REGISTERS = 65536
MEMORY_BYTES_PER_CYCLE = 11
# The other GPUs of capability 7.5 have none (GTX 16, MX450, MX550, T400 to T2000), and no device
# attribute says so.
_TURING_WITH_TENSOR_CORES = re.compile(r"RTX|\b(T4G?|T10|T40|[45]0HX)\b")


class Path(Enum):
    """How bits are multiplied. The order is that of `Path` in values.cuh."""

    WGMMA = "wgmma"  # Hopper
    MMA = "mma"  # Ampere and Ada: AND + popcount
    XOR = "xor"  # Turing: XOR + popcount
    INT8 = "int8"  # Blackwell, which only emulates one-bit products
    POPC = "popc"  # no tensor cores


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    path: Path
    cache_bytes: int = 0  # L2
    halves: bool = False  # whether floats are stored and multiplied in half precision

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' if self.path is Path.WGMMA else ''}"

    @property
    def overlaps_kernels(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90


def choose_path(capability: int, name: str) -> Path:
    """The best path for a GPU, or the one that POPCNN_CUDA_PATH names."""
    possible = [Path.XOR, Path.INT8, Path.POPC]
    if capability >= 80:
        possible.insert(0, Path.MMA)
    if capability == 90:
        possible.insert(0, Path.WGMMA)
    if forced := os.environ.get("POPCNN_CUDA_PATH", "").strip().lower():
        names = [path.value for path in possible]
        if forced not in names:
            raise DeviceError(f"POPCNN_CUDA_PATH is {forced!r}, but {name} has {', '.join(names)}")
        return Path(forced)
    if capability >= 100:
        return Path.INT8
    if capability == 75 and not _TURING_WITH_TENSOR_CORES.search(name):
        return Path.POPC
    return possible[0]
