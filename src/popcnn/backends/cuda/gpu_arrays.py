"""The caller's GPU arrays, through DLPack, on the caller's stream."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda
from cuda.core.utils import StridedMemoryView

from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.executor import Executor
from popcnn.errors import InputError
from popcnn.graph.signature import Signature

_UINT8 = np.dtype(np.uint8)
_NO_ORDERING = -1
_LEGACY_STREAM = 1  # DLPack's name for the default stream


class _ArrayApi:
    """What DLPack leaves out, for a library with the array API and no current stream: JAX, say."""

    def current_stream(self, like: Any) -> int | None:
        return None

    def view(self, array: Any, stream: int) -> Any:
        return StridedMemoryView.from_dlpack(array, stream or _LEGACY_STREAM)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        space = like.__array_namespace__()
        return space.empty(shape, dtype=getattr(space, dtype.name), device=like.device)

    def dense_copy(self, array: Any, dtype: np.dtype[Any]) -> Any:
        space = array.__array_namespace__()
        return space.astype(space.reshape(array, (-1,)), getattr(space, dtype.name)).reshape(
            array.shape
        )


class _Torch(_ArrayApi):
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._dtypes = {
            np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "float32")
        }

    def current_stream(self, like: Any) -> int | None:
        return int(self._torch.cuda.current_stream(like.get_device()).cuda_stream)

    def view(self, array: Any, stream: int) -> Any:
        return StridedMemoryView.from_dlpack(
            array.detach() if array.requires_grad else array, stream
        )

    def empty(self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return like.new_empty(shape, dtype=self._dtypes[dtype])

    def dense_copy(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.detach().to(self._dtypes[dtype]).contiguous()


class _CuPy(_ArrayApi):
    def current_stream(self, like: Any) -> int | None:
        return int(sys.modules["cupy"].cuda.get_current_stream(like.device.id).ptr)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)

    def dense_copy(self, array: Any, dtype: np.dtype[Any]) -> Any:
        with array.device:
            return array.astype(dtype, order="C")


_LIBRARIES: dict[type, _ArrayApi] = {}


def call_on_gpu(
    gpu_index: int,
    select: Callable[[bool], tuple[Signature, Executor]],
    inputs: Sequence[Any],
    out: Sequence[Any] | None,
    stream: Any,
) -> Sequence[Any]:
    """Queues one call. `select(pixels)` gives the network compiled for that form of input."""
    like = inputs[0]
    library = _LIBRARIES.get(type(like)) or _library_of(like)
    current = library.current_stream(like) if stream is None else None
    handle = (current or 0) if stream is None else _stream_handle(stream)
    # Work that the library has queued for these arrays must come before ours.
    ordering = handle if current is None else _NO_ORDERING
    must_wait = stream is None and current is None

    views = [_view(library, x, ordering, gpu_index) for x in inputs]
    signature, executor = select(views[0].dtype == _UINT8)
    batch = signature.batch_of(views)
    for index, view in enumerate(views):
        if view.dtype != signature.input_dtype or not _is_dense(view):
            signature.check_input_type(view.dtype)
            copy = library.dense_copy(inputs[index], signature.input_dtype)
            views[index] = _view(library, copy, ordering, gpu_index)
            must_wait |= current is None  # or its memory could be reused while we read it

    outputs = out or [library.empty(like, (batch, *shape), t) for shape, t in signature.outputs]
    results = [_view(library, y, ordering, gpu_index) for y in outputs]
    if out:
        signature.check_outputs(results, batch)
        if not all(_is_dense(view) and not view.readonly for view in results):
            raise InputError("out must be writable and contiguous")
    if batch:
        executor.enqueue([view.ptr for view in views + results], batch, handle)
    if must_wait:
        with executor.gpu:
            checked(cuda.cuStreamSynchronize(handle))
    return outputs


def _library_of(array: Any) -> _ArrayApi:
    packages = {kind.__module__.partition(".")[0] for kind in type(array).__mro__}
    library = _Torch() if "torch" in packages else _CuPy() if "cupy" in packages else _ArrayApi()
    return _LIBRARIES.setdefault(type(array), library)


def _stream_handle(stream: Any) -> int:
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"stream must be a PyTorch, CuPy or cuda.core stream, or a handle: {stream!r}")


def _view(library: _ArrayApi, array: Any, stream: int, gpu_index: int) -> Any:
    try:
        view = library.view(array, stream)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise InputError(
            f"with a GPU input, all inputs and out must be GPU arrays of one library ({error})"
        ) from None
    if view.device_id != gpu_index:
        where = "the host" if view.device_id < 0 else f"cuda:{view.device_id}"
        raise InputError(f"an array is on {where}, but the engine is on cuda:{gpu_index}")
    return view


def _is_dense(view: Any) -> bool:
    if (strides := view.strides) is None:
        return True
    expected = 1
    for length, stride in zip(view.shape[::-1], strides[::-1], strict=True):
        if stride != expected and length > 1:
            return not view.size
        expected *= length
    return True
