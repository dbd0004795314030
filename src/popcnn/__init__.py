"""popcnn runs low-bit convolutional networks exactly, and fast, on CPUs and NVIDIA GPUs."""

from typing import TYPE_CHECKING, Any

from popcnn.builder import Builder
from popcnn.engine import Engine
from popcnn.errors import DeviceError, InputError, ModelError, PopcnnError
from popcnn.graph.bits import pack_bits, unpack_bits
from popcnn.loading import load
from popcnn.model import Model

if TYPE_CHECKING:
    from popcnn.nn.exporting import from_torch as from_torch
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
    if name == "from_torch":  # not in __all__, since `import *` must work without PyTorch
        from popcnn.nn.exporting import from_torch

        return from_torch
    if name not in ("Quantized", "quantize"):
        raise AttributeError(f"module 'popcnn' has no attribute {name!r}")
    from popcnn import quantization

    return getattr(quantization, name)
