"""The pieces of generated C++: headers, types, literals, and the constants that they point into."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from popcnn.backends.rounding import round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Window

_ALIGNMENT = 256
_PACKING_THREADS = 4  # each holds several copies of a layer's filters
_C_TYPES = {
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "float16": "Fp16",
    "float32": "float",
}


def with_headers(headers: Sequence[str], settings: Mapping[str, float]) -> str:
    """The start of a translation unit: ptx.cuh, the settings as constants, then the headers.

    They are pasted in, so that the source alone keys the cache, and a dump compiles.
    """
    constants = (f"constexpr {type(x).__name__} {name} = {x!r};" for name, x in settings.items())
    return "\n".join([read_header("ptx"), *constants, *map(read_header, headers)])


def read_header(name: str) -> str:
    return (resources.files("popcnn.backends.cuda") / "kernels" / f"{name}.cuh").read_text()


def instantiate(template: str, *arguments: object) -> str:
    return f"{template}<{', '.join(map(str, arguments))}>"


def c_type(dtype: np.dtype[Any]) -> str:
    return _C_TYPES[dtype.name]


def constant(value: float) -> str:
    """The C++ type that holds this float32 at every index."""
    return f"Constant<{np.float32(value).view(np.uint32):#x}>"


def slides(window: Window) -> list[str]:
    """A window's two axes, as `Slide` types."""
    axes = zip(window.size, window.stride, window.pad_before, window.dilation, strict=True)
    return [instantiate("Slide", *axis) for axis in axes]


class Formula(NamedTuple):
    """An expression in an epilogue, with a `{}` for each argument. An array becomes a table."""

    template: str
    arguments: Sequence[str | Array] = ()


def literal_or_table(floats: Array) -> str | Array:
    """Floats that are all the same need no table."""
    are_same = np.ptp(floats.view(np.uint32)) == 0
    return f"{constant(floats.flat[0])}()" if are_same else floats


def narrowed(integers: Array) -> Array:
    """As int16 where they fit, since tables compete with the operands for the cache's bandwidth."""
    fits = -(2**15) < integers.min() <= integers.max() < 2**15
    return integers.astype(np.int16) if fits else integers


class Constants:
    """The one block of GPU memory that holds a program's filters and tables."""

    def __init__(self) -> None:
        self._size = _ALIGNMENT  # never empty: CUDA cannot allocate nothing
        self._makers: dict[int, Callable[[], Array]] = {}  # by their offsets

    def add(self, array: Array) -> int:
        """Appends an array, and returns its offset in bytes."""
        return self.add_later(array.nbytes, lambda: array)

    def add_later(self, size: int, make: Callable[[], Array]) -> int:
        """The same, for an array of `size` bytes that takes long to make."""
        offset = self._size
        self._makers[offset] = make
        self._size += round_up(size, _ALIGNMENT)
        return offset

    def assemble(self) -> bytearray:
        content = bytearray(self._size)

        def fill(offset: int) -> None:
            array = self._makers.pop(offset)()
            np.ndarray(array.shape, array.dtype, content, offset)[...] = array

        with ThreadPoolExecutor(_PACKING_THREADS) as pool:
            list(pool.map(fill, [*self._makers]))
        return content
