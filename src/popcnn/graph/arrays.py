"""Where a caller's array lives, and its form for the kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.tensor import Array

_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged


def host_input(x: Any) -> Array:
    """C-contiguous and aligned; floats become float32."""
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input is not an array that NumPy can read: {error}") from None
    if array.dtype.kind == "f":
        array = np.asarray(array, np.float32, order="C")
        return array if array.flags.aligned else array.copy()
    return np.asarray(array, order="C")


def exports_gpu_memory(x: Any) -> bool:
    """For arrays without PyTorch's `is_cuda`, which is far quicker than DLPack's question."""
    if type(x) is np.ndarray or hasattr(x, "is_cuda") or not hasattr(x, "__dlpack_device__"):
        return False
    return x.__dlpack_device__()[0] in _DLPACK_GPU_MEMORY
