"""popcnn runs low-bit convolutional networks exactly, and fast, on CPUs and NVIDIA GPUs."""

import importlib
from typing import TYPE_CHECKING

from popcnn import source_digest  # noqa: F401 (it notes the time)
from popcnn.errors import DeviceError, InputError, ModelError, PopcnnError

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

# Each is imported at its first use, since NumPy alone would double the time of `popcnn --help`.
_HOMES = {
    "Builder": "runtime.model",
    "Engine": "runtime.engine",
    "Model": "runtime.model",
    "Quantized": "quantization",
    "from_torch": "nn.exporting",  # not in __all__, since `import *` must work without PyTorch
    "load": "loading",
    "pack_bits": "graph.bits",
    "quantize": "quantization",
    "unpack_bits": "graph.bits",
}

if TYPE_CHECKING:
    from popcnn.graph.bits import pack_bits, unpack_bits
    from popcnn.loading import load
    from popcnn.nn.exporting import from_torch as from_torch
    from popcnn.quantization import Quantized, quantize
    from popcnn.runtime.engine import Engine
    from popcnn.runtime.model import Builder, Model
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'popcnn' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"popcnn.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
