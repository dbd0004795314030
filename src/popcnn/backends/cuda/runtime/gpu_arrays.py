"""The caller's GPU arrays: DLPack, and what it leaves to each library, such as its streams."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from popcnn.backends.forking import compiling
from popcnn.errors import InputError
from popcnn.graph.images import check_image_type

MAX_REMEMBERED = 1024  # combinations of shapes and types that have been checked
FOREIGN_ARRAY = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)
_NO_ORDERING = -1
_LEGACY_STREAM = 1  # DLPack's name for the default stream

Located = tuple[list[int], Hashable]


class Library:
    """One that has the array API and no current stream, such as JAX."""

    @compiling()
    def __init__(self) -> None:
        from cuda.core.utils import StridedMemoryView  # slow to import, and NumPy needs none

        self._from_dlpack = StridedMemoryView.from_dlpack

    def current_stream(self, like: Any) -> int | None:
        return None

    def on_stream(self, like: Any, stream: int) -> contextlib.AbstractContextManager[Any]:
        """Makes `stream` current. A library reuses freed memory on the stream that allocated it."""
        return contextlib.nullcontext()

    def view(self, array: Any, stream: int = 0) -> Any:
        """The library makes `stream` wait for the work that gives this array."""
        return self._from_dlpack(array, stream or _LEGACY_STREAM)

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
        super().__init__()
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
        return self._from_dlpack(array.detach(), _NO_ORDERING)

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
        return self._from_dlpack(array, _NO_ORDERING)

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


class LocatedImages(NamedTuple):
    arrays: Sequence[Any]  # which may be copies, and must live as long as the work on them
    addresses: list[int]
    are_floats: list[bool]
    library: Library
    stream: int
    forms: Hashable


class GpuImages:
    """Finds images as dense `uint8` or float32, and checks each combination of forms once."""

    def __init__(self, gpu_index: int) -> None:
        self._gpu_index = gpu_index
        self._are_floats: dict[Hashable, list[bool]] = {}

    def locate(self, arrays: Sequence[Any]) -> LocatedImages:
        library, stream, (addresses, forms) = locate_unchecked(arrays)
        if (are_floats := self._are_floats.get(forms)) is None:
            usable = [self._usable(library, array) for array in arrays]
            if any(copy is not array for copy, array in zip(usable, arrays, strict=True)):
                return self.locate(usable)
            if len(self._are_floats) >= MAX_REMEMBERED:
                self._are_floats.clear()
            are_floats = [library.view(array).dtype == np.float32 for array in arrays]
            self._are_floats[forms] = are_floats
        return LocatedImages(arrays, addresses, are_floats, library, stream, forms)

    def _usable(self, library: Library, array: Any) -> Any:
        view = view_on_gpu(library, array, self._gpu_index)
        check_image_type(view.dtype)
        wanted = np.dtype(np.uint8 if view.dtype == np.uint8 else np.float32)
        is_ready = view.dtype == wanted and is_dense(view)
        return array if is_ready else library.dense_copy(array, wanted)


def locate_unchecked(arrays: Sequence[Any]) -> tuple[Library, int, Located]:
    """The arrays' library, its current stream, and their addresses and forms."""
    library = library_of(arrays[0].__class__)
    stream = library.current_stream(arrays[0]) or 0
    try:
        return library, stream, library.locate(arrays, stream)
    except FOREIGN_ARRAY as error:
        raise foreign_array(error) from None


def view_on_gpu(library: Library, array: Any, gpu_index: int) -> Any:
    try:
        view = library.view(array)
        view.dtype  # noqa: B018 (it fails for a type that NumPy lacks)
    except FOREIGN_ARRAY as error:
        raise foreign_array(error) from None
    if view.device_id != gpu_index:
        where = "the host" if view.device_id < 0 else f"cuda:{view.device_id}"
        raise InputError(f"an array is on {where}, but the engine is on cuda:{gpu_index}")
    return view


def foreign_array(error: Exception) -> InputError:
    return InputError(
        f"with a GPU input, all inputs and out must be dense GPU arrays of one library, "
        f"in types that NumPy has ({error})"
    )


def stream_handle(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", stream)
    if isinstance(handle, int):
        return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"stream must be a PyTorch, CuPy or cuda.core stream, or a handle: {stream!r}")


def is_dense(view: Any) -> bool:
    if (strides := view.strides) is None:
        return True
    expected = 1
    for length, stride in zip(view.shape[::-1], strides[::-1], strict=True):
        if stride != expected and length > 1:
            return not view.size
        expected *= length
    return True
