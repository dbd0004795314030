"""What DLPack leaves to each array library: its current stream, new arrays and copies."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.core.utils import StridedMemoryView

_NO_ORDERING = -1
_LEGACY_STREAM = 1  # DLPack's name for the default stream

Located = tuple[list[int], Hashable]


class Library:
    """One that has the array API and no current stream, such as JAX."""

    def current_stream(self, like: Any) -> int | None:
        return None

    def on_stream(self, like: Any, stream: int) -> contextlib.AbstractContextManager[Any]:
        """Makes `stream` current. A library reuses freed memory on the stream that allocated it."""
        return contextlib.nullcontext()

    def view(self, array: Any, stream: int = 0) -> Any:
        """The library makes `stream` wait for the work that gives this array."""
        return StridedMemoryView.from_dlpack(array, stream or _LEGACY_STREAM)

    def locate(self, arrays: Sequence[Any], stream: int) -> Located:
        """The arrays' addresses, and all else about them that a call must check."""
        views = [self.view(array, stream) for array in arrays]
        forms = tuple((v.shape, v.dtype, v.strides, v.device_id, v.readonly) for v in views)
        return [view.ptr for view in views], forms

    def empty(self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        space = like.__array_namespace__()
        return space.empty(shape, dtype=getattr(space, dtype.name), device=like.device)

    def dense_copy(self, array: Any, dtype: np.dtype[Any]) -> Any:
        space = array.__array_namespace__()
        flat = space.astype(space.reshape(array, (-1,)), getattr(space, dtype.name))
        return space.reshape(flat, array.shape)


class _Torch(Library):
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._dtypes = {np.dtype(t): getattr(torch, t) for t in ("uint8", "int32", "float32")}

    def current_stream(self, like: Any) -> int | None:
        # A private call, as in Triton and PyTorch's own compiler, because the public
        # `current_stream()` takes longer than a launch. A test compares the two.
        return int(self._torch._C._cuda_getCurrentRawStream(like.get_device()))

    def on_stream(self, like: Any, stream: int) -> contextlib.AbstractContextManager[Any]:
        cuda = self._torch.cuda
        if stream in (0, _LEGACY_STREAM):
            return cuda.stream(cuda.default_stream(like.device))  # type: ignore[no-any-return]
        return cuda.stream(cuda.ExternalStream(stream, like.device))  # type: ignore[no-any-return]

    def view(self, array: Any, stream: int = 0) -> Any:
        return StridedMemoryView.from_dlpack(array.detach(), _NO_ORDERING)

    def locate(self, arrays: Sequence[Any], stream: int) -> Located:
        # Quicker than views, which matters beside a small network's time.
        pointers = []
        forms: tuple[Hashable, ...] = ()
        for array in arrays:
            pointers.append(array.data_ptr())
            forms += (array.shape, array.dtype, array.is_contiguous(), array.get_device())
        return pointers, forms

    def empty(self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return like.new_empty(shape, dtype=self._dtypes[dtype])

    def dense_copy(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return self.empty(array, array.shape, dtype).copy_(array.detach())


class _CuPy(Library):
    def current_stream(self, like: Any) -> int | None:
        return int(sys.modules["cupy"].cuda.get_current_stream(like.device.id).ptr)

    @contextlib.contextmanager
    def on_stream(self, like: Any, stream: int) -> Iterator[None]:
        with like.device, sys.modules["cupy"].cuda.ExternalStream(stream):
            yield

    def view(self, array: Any, stream: int = 0) -> Any:
        return StridedMemoryView.from_dlpack(array, _NO_ORDERING)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)

    def dense_copy(self, array: Any, dtype: np.dtype[Any]) -> Any:
        with array.device:
            return array.astype(dtype, order="C")


@functools.cache
def library_of(array_type: type) -> Library:
    packages = {base.__module__.partition(".")[0] for base in array_type.__mro__}
    return _Torch() if "torch" in packages else _CuPy() if "cupy" in packages else Library()
