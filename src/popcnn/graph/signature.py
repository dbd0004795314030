"""The arrays that a network takes and gives, and the errors for those that do not suit."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import Array

Shape = tuple[int, ...]
Form = tuple[Shape, np.dtype[Any]]  # of an array

_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged


class Signature:
    def __init__(self, graph: Graph) -> None:
        sources = list(graph.inputs.values())
        self._names = list(graph.inputs)
        self._pixels = graph.is_pixels(self._names[0])
        self._shapes = [(*x.extent, x.channels) if self._pixels else x.shape for x in sources]
        self.input_dtype = sources[0].format.dtype
        self.outputs: list[Form] = [
            (graph.types[name].shape, graph.types[name].format.dtype) for name in graph.outputs
        ]

    def takes(self, x: Array) -> bool:
        """Whether it is a batch of the only input, with no conversion."""
        return len(self._shapes) == 1 and x.dtype == self.input_dtype and self._fits(0, x.shape)

    def check_input_type(self, dtype: np.dtype[Any]) -> None:
        """Floats of any width can be converted; nothing else is."""
        if dtype != self.input_dtype and (self._pixels or "float" not in dtype.name):
            raise InputError(
                f"an input is {dtype}, but a model takes floats, or uint8 pixels as its one input. "
                f"Convert it with astype"
            )

    def batch_of(self, inputs: Sequence[Any]) -> int:
        """Checks the shapes of the inputs, and returns their batch size."""
        if len(inputs) != len(self._shapes):
            raise InputError(f"the model takes {len(self._shapes)} input(s), not {len(inputs)}")
        for index, array in enumerate(inputs):
            shape = array.shape
            if not self._fits(index, shape):
                raise self._wrong_shape(index, shape)
            if shape[0] != inputs[0].shape[0]:
                raise InputError(
                    f"the inputs have different batch sizes: {inputs[0].shape[0]} and {shape[0]}"
                )
        batch: int = inputs[0].shape[0]
        return batch

    def output_forms(self, batch: int) -> list[Form]:
        return [((batch, *shape), dtype) for shape, dtype in self.outputs]

    def new_outputs(self, batch: int) -> list[Array]:
        return [np.empty(shape, dtype) for shape, dtype in self.output_forms(batch)]

    def check_outputs(self, outputs: Sequence[Any], batch: int) -> None:
        _require_forms(outputs, self.output_forms(batch))

    def _fits(self, index: int, shape: Shape) -> bool:
        """Grey images may leave out their one channel."""
        wanted = self._shapes[index]
        return shape[1:] == wanted or (self._pixels and (*shape[1:], 1) == wanted)

    def _wrong_shape(self, index: int, shape: Shape) -> InputError:
        wanted = self._shapes[index]
        what = "uint8 pixels" if self._pixels else f"input {self._names[index]!r}"
        remedy = ""
        if self._fits(index, (1, *shape)):
            remedy = ". For one image, add a batch axis: x[None]"
        elif sorted(shape[1:]) == sorted(wanted):
            remedy = ". Transpose it: float inputs are NCHW, and uint8 pixels are NHWC"
        expected = ", ".join(map(str, wanted))
        return InputError(f"{what} must have the shape (batch, {expected}), not {shape}{remedy}")


def require_writable(out: Sequence[Any]) -> None:
    if not all(isinstance(y, np.ndarray) and y.flags.carray for y in out):
        raise InputError("for NumPy input, out must be a writable, contiguous NumPy array")
    if any(np.may_share_memory(*pair) for pair in itertools.combinations(out, 2)):
        raise overlapping_outputs()


def overlapping_outputs() -> InputError:
    return InputError("two arrays of out share memory. Give each output an array of its own")


def copy_into(out: Sequence[Any], results: Sequence[Array]) -> None:
    require_writable(out)
    _require_forms(out, [(y.shape, y.dtype) for y in results])
    for array, result in zip(out, results, strict=True):
        array[...] = result


def _require_forms(out: Sequence[Any], forms: Sequence[Form]) -> None:
    if len(out) != len(forms):
        raise InputError(f"out needs {len(forms)} array(s), not {len(out)}")
    for array, (shape, dtype) in zip(out, forms, strict=True):
        if array.shape != shape or array.dtype != dtype:
            raise InputError(
                f"out must be {dtype} of shape {shape}, not {array.dtype} of shape {array.shape}"
            )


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


def is_on_gpu(x: Any) -> bool:
    """PyTorch's `is_cuda` comes first, since it is far quicker than DLPack's question."""
    if (is_cuda := getattr(x, "is_cuda", None)) is not None:
        return bool(is_cuda)
    if type(x) is np.ndarray or not hasattr(x, "__dlpack_device__"):
        return False
    return x.__dlpack_device__()[0] in _DLPACK_GPU_MEMORY
