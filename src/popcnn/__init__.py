"""popcnn runs low-bit convolutional networks exactly, and fast, on CPUs and NVIDIA GPUs."""

from typing import TYPE_CHECKING, Any

from popcnn.builder import Builder
from popcnn.engine import Engine
from popcnn.errors import DeviceError, InputError, ModelError, PopcnnError
from popcnn.graph.bits import pack_bits, unpack_bits
from popcnn.loading import load
from popcnn.model import Model

if TYPE_CHECKING:
    from popcnn.quantization import Quantized, quantize

__all__ = [
    "Builder",
    "DeviceError",
    "Engine",
    "InputError",
    "Model",
    "ModelError",
    "PopcnnError",
    "Quantized",
    "load",
    "pack_bits",
    "quantize",
    "unpack_bits",
]


def __getattr__(name: str) -> Any:
    if name not in ("Quantized", "quantize"):
        raise AttributeError(f"module 'popcnn' has no attribute {name!r}")
    from popcnn import quantization

    return getattr(quantization, name)
