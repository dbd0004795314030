"""popcnn runs low-bit convolutional networks exactly, and fast, on CPUs and NVIDIA GPUs."""

from popcnn.builder import Builder
from popcnn.engine import Engine
from popcnn.errors import DeviceError, InputError, ModelError, PopcnnError
from popcnn.graph.bits import pack_bits, unpack_bits
from popcnn.loading import load
from popcnn.model import Model

__all__ = [
    "Builder",
    "DeviceError",
    "Engine",
    "InputError",
    "Model",
    "ModelError",
    "PopcnnError",
    "load",
    "pack_bits",
    "unpack_bits",
]
