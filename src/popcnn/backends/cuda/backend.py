"""The CUDA back end, as the engine sees it. It checks calls with the caller's GPU arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import plan_for_gpu
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime import gpu_arrays
from popcnn.backends.cuda.runtime.gpu import open_gpu
from popcnn.backends.cuda.runtime.gpu_arrays import Library, is_dense, library_of, stream_handle
from popcnn.backends.cuda.runtime.images import CudaImages
from popcnn.backends.cuda.runtime.program import CudaProgram
from popcnn.backends.forking import compiling
from popcnn.backends.interface import Request, Variant
from popcnn.errors import InputError
from popcnn.graph.graph import Graph
from popcnn.graph.signature import Signature, overlapping_outputs

Select = Callable[[bool, tuple[str, ...]], Variant]


@dataclass(frozen=True)
class _CheckedCall:
    signature: Signature
    program: CudaProgram
    batch: int
    needs_copies: bool
    pairs: list[tuple[int, int, int, int]]  # each `out` array with each one before it; their bytes


class CudaBackend:
    request: Request

    def __init__(self, index: int, fp16: bool = False) -> None:
        self.gpu = open_gpu(index)
        self._target = replace(self.gpu.target(), fp16=fp16)
        self._checked: dict[Hashable, _CheckedCall] = {}
        self.for_images = CudaImages
        path = self._target.path.value + (", fp16" if fp16 else "")
        self.description = f"cuda:{index} ({self.gpu.name}, {path})"

    @compiling()
    def compile(self, graph: Graph) -> CudaProgram:
        return CudaProgram(self.gpu, self._target, plan_for_gpu(graph, self._target))

    def call_on_gpu(
        self,
        select: Select,
        names: tuple[str, ...],
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        stream: Any,
    ) -> Sequence[Any]:
        """Checks each combination of shapes and types once: that takes longer than a launch."""
        like = inputs[0]
        library = library_of(like.__class__)
        current = library.current_stream(like) if stream is None else None
        handle = (current or 0) if stream is None else stream_handle(stream)
        try:
            pointers, forms = library.locate((*inputs, *out) if out else inputs, handle)
        except gpu_arrays.FOREIGN_ARRAY as error:
            raise gpu_arrays.foreign_array(error) from None
        key = (names, len(inputs), forms)
        if (call := self._checked.get(key)) is None:
            if len(self._checked) >= gpu_arrays.MAX_REMEMBERED:
                self._checked.clear()
            call = self._checked[key] = self._check(select, names, library, inputs, out)

        signature, program = call.signature, call.program
        # Kernels read pixels a word at a time.
        needs_copies = call.needs_copies or pointers[0] % 4
        for output, other, output_bytes, other_bytes in call.pairs:
            if -other_bytes < pointers[other] - pointers[output] < output_bytes:
                if other >= len(inputs):
                    raise overlapping_outputs()
                needs_copies = True
        if out and not needs_copies:
            if call.batch:
                program.enqueue(pointers, call.batch, handle)
        elif stream is not None and library.current_stream(like) not in (None, handle):
            with library.on_stream(like, handle):
                return self.call_on_gpu(select, names, inputs, out, None)
        elif needs_copies:
            copies = [library.dense_copy(x, signature.input_dtype) for x in inputs]
            out = self.call_on_gpu(select, names, copies, out, stream)
            if library.current_stream(like) is None:  # the copies must outlive the work on them
                self._wait(handle)
        else:
            out = [library.empty(like, (call.batch, *shape), t) for shape, t in signature.outputs]
            if call.batch:
                program.enqueue(pointers + library.locate(out, handle)[0], call.batch, handle)
        if stream is None and current is None:  # such a library cannot wait for the results itself
            self._wait(handle)
        return out

    def _check(
        self,
        select: Select,
        names: tuple[str, ...],
        library: Library,
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
    ) -> _CheckedCall:
        views = [gpu_arrays.view_on_gpu(library, x, self.gpu.index) for x in inputs]
        variant = select(len(views) == 1 and views[0].dtype == np.uint8, names)
        signature, program = variant.signature, cast(CudaProgram, variant.program)
        for view in views:
            signature.check_input_type(view.dtype)
        batch = signature.batch_of(views)
        results = [gpu_arrays.view_on_gpu(library, y, self.gpu.index) for y in out or ()]
        if results:
            signature.check_outputs(results, batch)
            if not all(is_dense(view) and not view.readonly for view in results):
                raise InputError("out must be writable and contiguous")
        as_wanted = all(view.dtype == signature.input_dtype and is_dense(view) for view in views)
        sizes = [view.size * view.dtype.itemsize for view in views + results]
        outputs = range(len(views), len(sizes))
        pairs = [(i, j, sizes[i], sizes[j]) for i in outputs for j in range(i)]
        return _CheckedCall(signature, program, batch, not as_wanted, pairs)

    def _wait(self, stream: int) -> None:
        with self.gpu:
            checked(cuda.cuStreamSynchronize(stream))
