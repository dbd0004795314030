"""Calls with the caller's GPU arrays, through DLPack, on the caller's stream."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.array_libraries import Library, Located, library_of
from popcnn.backends.cuda.runtime.program import CudaProgram, Executor
from popcnn.backends.interface import Variant
from popcnn.errors import InputError
from popcnn.graph.images import check_image_type
from popcnn.graph.signature import Signature, overlapping_outputs

_MAX_REMEMBERED = 1024
_FOREIGN_ARRAY = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)

Select = Callable[[bool, tuple[str, ...]], Variant]


@dataclass(frozen=True)
class _CheckedCall:
    signature: Signature
    executor: Executor
    batch: int
    needs_copies: bool
    pairs: list[tuple[int, int, int, int]]  # each `out` array with each one before it; their bytes


class GpuCalls:
    """Checks each combination of shapes and types once: checking takes longer than a launch."""

    def __init__(self, gpu_index: int) -> None:
        self._gpu_index = gpu_index
        self._checked: dict[Hashable, _CheckedCall] = {}

    def call(
        self,
        select: Select,
        names: tuple[str, ...],
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        stream: Any,
    ) -> Sequence[Any]:
        like = inputs[0]
        library = library_of(like.__class__)
        current = library.current_stream(like) if stream is None else None
        handle = (current or 0) if stream is None else _stream_handle(stream)
        try:
            pointers, forms = library.locate((*inputs, *out) if out else inputs, handle)
        except _FOREIGN_ARRAY as error:
            raise _foreign_array(error) from None
        key = (names, len(inputs), forms)
        if (call := self._checked.get(key)) is None:
            if len(self._checked) >= _MAX_REMEMBERED:
                self._checked.clear()
            call = self._checked[key] = self._check(select, names, library, inputs, out)

        signature, executor = call.signature, call.executor
        # Kernels read pixels a word at a time.
        needs_copies = call.needs_copies or pointers[0] % 4
        for output, other, output_bytes, other_bytes in call.pairs:
            if -other_bytes < pointers[other] - pointers[output] < output_bytes:
                if other >= len(inputs):
                    raise overlapping_outputs()
                needs_copies = True
        if out and not needs_copies:
            if call.batch:
                executor.enqueue(pointers, call.batch, handle)
        elif stream is not None and library.current_stream(like) not in (None, handle):
            with library.on_stream(like, handle):
                return self.call(select, names, inputs, out, None)
        elif needs_copies:
            copies = [library.dense_copy(x, signature.input_dtype) for x in inputs]
            out = self.call(select, names, copies, out, stream)
            if library.current_stream(like) is None:  # the copies must outlive the work on them
                _wait(executor, handle)
        else:
            out = [library.empty(like, (call.batch, *shape), t) for shape, t in signature.outputs]
            if call.batch:
                executor.enqueue(pointers + library.locate(out, handle)[0], call.batch, handle)
        if stream is None and current is None:  # such a library cannot wait for the results itself
            _wait(executor, handle)
        return out

    def _check(
        self,
        select: Select,
        names: tuple[str, ...],
        library: Library,
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
    ) -> _CheckedCall:
        views = [_view(library, x, self._gpu_index) for x in inputs]
        variant = select(len(views) == 1 and views[0].dtype == np.uint8, names)
        signature, executor = variant.signature, cast(CudaProgram, variant.program).executor
        for view in views:
            signature.check_input_type(view.dtype)
        batch = signature.batch_of(views)
        results = [_view(library, y, self._gpu_index) for y in out or ()]
        if results:
            signature.check_outputs(results, batch)
            if not all(_is_dense(view) and not view.readonly for view in results):
                raise InputError("out must be writable and contiguous")
        as_wanted = all(view.dtype == signature.input_dtype and _is_dense(view) for view in views)
        sizes = [view.size * view.dtype.itemsize for view in views + results]
        outputs = range(len(views), len(sizes))
        pairs = [(i, j, sizes[i], sizes[j]) for i in outputs for j in range(i)]
        return _CheckedCall(signature, executor, batch, not as_wanted, pairs)


class LocatedImages(NamedTuple):
    arrays: Sequence[Any]  # which may be copies, and must live as long as the work on them
    addresses: list[int]
    are_floats: list[bool]
    library: Library
    stream: int
    forms: Hashable


class GpuImages:
    """Finds images as dense `uint8` or float32. It too checks each combination once."""

    def __init__(self, gpu_index: int) -> None:
        self._gpu_index = gpu_index
        self._are_floats: dict[Hashable, list[bool]] = {}

    def locate(self, arrays: Sequence[Any]) -> LocatedImages:
        library, stream, (addresses, forms) = locate_unchecked(arrays)
        if (are_floats := self._are_floats.get(forms)) is None:
            usable = [self._usable(library, array) for array in arrays]
            if any(copy is not array for copy, array in zip(usable, arrays, strict=True)):
                return self.locate(usable)
            if len(self._are_floats) >= _MAX_REMEMBERED:
                self._are_floats.clear()
            are_floats = [library.view(array).dtype == np.float32 for array in arrays]
            self._are_floats[forms] = are_floats
        return LocatedImages(arrays, addresses, are_floats, library, stream, forms)

    def _usable(self, library: Library, array: Any) -> Any:
        view = _view(library, array, self._gpu_index)
        check_image_type(view.dtype)
        wanted = np.dtype(np.uint8 if view.dtype == np.uint8 else np.float32)
        is_ready = view.dtype == wanted and _is_dense(view)
        return array if is_ready else library.dense_copy(array, wanted)


def locate_unchecked(arrays: Sequence[Any]) -> tuple[Library, int, Located]:
    """The arrays' library, its current stream, and their addresses and forms."""
    library = library_of(arrays[0].__class__)
    stream = library.current_stream(arrays[0]) or 0
    try:
        return library, stream, library.locate(arrays, stream)
    except _FOREIGN_ARRAY as error:
        raise _foreign_array(error) from None


def _view(library: Library, array: Any, gpu_index: int) -> Any:
    try:
        view = library.view(array)
        view.dtype  # noqa: B018 (it fails for a type that NumPy lacks)
    except _FOREIGN_ARRAY as error:
        raise _foreign_array(error) from None
    if view.device_id != gpu_index:
        where = "the host" if view.device_id < 0 else f"cuda:{view.device_id}"
        raise InputError(f"an array is on {where}, but the engine is on cuda:{gpu_index}")
    return view


def _foreign_array(error: Exception) -> InputError:
    return InputError(
        f"with a GPU input, all inputs and out must be dense GPU arrays of one library, "
        f"in types that NumPy has ({error})"
    )


def _wait(executor: Executor, stream: int) -> None:
    with executor.gpu:
        checked(cuda.cuStreamSynchronize(stream))


def _stream_handle(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", stream)
    if isinstance(handle, int):
        return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"stream must be a PyTorch, CuPy or cuda.core stream, or a handle: {stream!r}")


def _is_dense(view: Any) -> bool:
    if (strides := view.strides) is None:
        return True
    expected = 1
    for length, stride in zip(view.shape[::-1], strides[::-1], strict=True):
        if stride != expected and length > 1:
            return not view.size
        expected *= length
    return True
