"""The GPU that code is generated for, and the instructions that it uses."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from popcnn.graph.tensor import FLOAT32

# Of one multiprocessor: its registers, and its share of an H100's memory bandwidth.
REGISTERS = 65536
MEMORY_BYTES_PER_CYCLE = 11
LOAD_LATENCY = 500  # cycles
# The other GPUs of capability 7.5 have none (GTX 16, MX450, MX550, T400 to T2000), and no device
# attribute says so.
_TURING_WITH_TENSOR_CORES = re.compile(r"RTX|\b(T4G?|T10|T40|[45]0HX)\b")


class Path(Enum):
    """How bits are multiplied. The order is that of `Path` in tiles.cuh."""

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
    fp16: bool = False  # whether floats are stored and multiplied in half precision

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' if self.path is Path.WGMMA else ''}"

    @property
    def overlaps_kernels(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    def stored(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The type that such values have between stages."""
        return np.dtype(np.float16) if self.fp16 and dtype == FLOAT32.dtype else dtype


def possible_paths(capability: int) -> list[Path]:
    lacking = {Path.WGMMA: capability != 90, Path.MMA: capability < 80}
    return [path for path in Path if not lacking.get(path)]


def best_path(capability: int, gpu_name: str) -> Path:
    if capability >= 100:
        return Path.INT8
    if capability == 75 and not _TURING_WITH_TENSOR_CORES.search(gpu_name):
        return Path.POPC
    return possible_paths(capability)[0]
