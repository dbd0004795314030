"""Images to outputs or to boxes: resize, network and boxes are queued on one stream."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda import boxes, resizing
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.gpu import Gpu, beside_capture
from popcnn.backends.cuda.gpu_arrays import GpuImages, LocatedImages, locate_unchecked
from popcnn.backends.cuda.program import CudaProgram
from popcnn.backends.cuda.standalone import load_kernels
from popcnn.backends.cuda.target import Target
from popcnn.backends.interface import Variant
from popcnn.backends.rounding import round_up
from popcnn.graph.boxes import Head, Selection
from popcnn.graph.images import Fitting, Images, check_float_range
from popcnn.graph.tensor import Array

_ALIGNMENT = 256


class _Memory:
    """For `capacity` items of each size: the power of two that holds `count`."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int], count: int) -> None:
        self.capacity = 2 ** (count - 1).bit_length()
        self.addresses = [gpu.allocate(self, size * self.capacity) for size in sizes]


class _Lane:
    """All that one call needs for itself. Its memory grows with its calls."""

    def __init__(self, gpu: Gpu, resizer: resizing.Resizer) -> None:
        self.resizer = resizer
        self.stream = int(gpu.new_stream(self))
        self.uploads: _Memory | None = None
        self.tensors: _Memory | None = None  # the network's input, then its outputs
        self.finder: boxes.BoxFinder | None = None
        # If its last call read one `uint8` GPU array: its form, `bgr`, and its count of images.
        self.repeatable: tuple[Hashable, bool] | None = None
        self.count = 0


_Started = tuple[_Lane, int, object]  # with the stream, and what must live until that is done


class CudaImages:
    def __init__(
        self, target: Target, variant: Variant, fitting: Fitting, heads: Sequence[Head]
    ) -> None:
        self._signature, self._fitting, self._heads = variant.signature, fitting, heads
        self._executor = cast(CudaProgram, variant.program).executor
        self._gpu = gpu = self._executor.gpu
        self._locate = GpuImages(gpu.index).locate
        self._resize = load_kernels(gpu, target, resizing.HEADER, resizing.resize_settings(fitting))
        if heads:
            self._boxes = load_kernels(gpu, target, boxes.HEADER, boxes.box_settings(heads))
        self._idle: list[_Lane] = []

    def run(self, images: Images) -> Sequence[Any]:
        with self._gpu:
            lane = self._borrow_lane()
            run = self._run_on_gpu if images.on_gpu else self._run_from_host
            outputs = run(lane, images)
        self._idle.append(lane)
        return outputs

    def start_early(self, array: Any, bgr: bool) -> _Started | None:
        if not self._gpu.is_current():
            return None
        _, stream, (addresses, forms) = locate_unchecked((array,))
        lane = self._borrow_lane()
        if lane.repeatable != (forms, bgr) or lane.tensors is None:
            self._idle.append(lane)
            return None
        lane.resizer.repeat(addresses[0], stream)
        self._executor.enqueue(lane.tensors.addresses, lane.count, stream)
        return lane, stream, array

    def find_boxes(
        self, images: Images, selection: Selection, started: _Started | None
    ) -> tuple[Array, list[int]]:
        with self._gpu:
            lane, stream, _in_use = started or self._start(images)
            if lane.finder is None:
                tensors = self._tensors(lane, images.count)
                raws = tensors.addresses[1:]
                lane.finder = boxes.BoxFinder(self._boxes, self._heads, raws, tensors.capacity)
            found = lane.finder.find(images.count, selection, stream)
        self._idle.append(lane)
        return found

    def _start(self, images: Images) -> _Started:
        lane = self._borrow_lane()
        tensors = self._tensors(lane, images.count).addresses
        if not images.on_gpu:
            self._enqueue(lane, images, self._upload(lane, images), tensors, lane.stream)
            return lane, lane.stream, images
        located = self._checked(images)
        sources = (located.addresses, located.are_floats)
        self._enqueue(lane, images, sources, tensors, located.stream)
        if located.are_floats == [False]:  # floats are checked before each call
            lane.repeatable, lane.count = (located.forms, images.bgr), images.count
        return lane, located.stream, located.arrays

    def _run_from_host(self, lane: _Lane, images: Images) -> Sequence[Array]:
        tensors = self._tensors(lane, images.count).addresses
        self._enqueue(lane, images, self._upload(lane, images), tensors, lane.stream)
        outputs = self._signature.new_outputs(images.count)
        for output, address in zip(outputs, tensors[1:], strict=True):
            checked(cuda.cuMemcpyDtoHAsync(output.ctypes.data, address, output.nbytes, lane.stream))
        checked(cuda.cuStreamSynchronize(lane.stream))
        return outputs

    def _run_on_gpu(self, lane: _Lane, images: Images) -> Sequence[Any]:
        """The call does not wait, so its tensors come from the images' library."""
        located, like = self._checked(images), images.arrays[0]
        library, stream = located.library, located.stream
        forms = [(self._fitting.shape, np.dtype(np.float32)), *self._signature.outputs]
        tensors = [library.empty(like, (images.count, *shape), dtype) for shape, dtype in forms]
        if images.count:
            sources = (located.addresses, located.are_floats)
            self._enqueue(lane, images, sources, library.locate(tensors, stream)[0], stream)
        if library.current_stream(like) is None:  # such a library cannot wait for the results
            checked(cuda.cuStreamSynchronize(stream))
        return tensors[1:]

    def _checked(self, images: Images) -> LocatedImages:
        """Floats wait for their stream, unless it is being captured: then they have no values."""
        located = self._locate(images.arrays)
        if any(located.are_floats) and not _is_captured(located.stream):
            with beside_capture():
                for array in itertools.compress(located.arrays, located.are_floats):
                    check_float_range(array, images.is_stack)
        return located

    def _enqueue(
        self,
        lane: _Lane,
        images: Images,
        sources: tuple[Sequence[int], Sequence[bool]],
        tensors: Sequence[int],
        stream: int,
    ) -> None:
        lane.repeatable = None
        lane.resizer.enqueue(images, *sources, tensors[0], stream)
        self._executor.enqueue(tensors, images.count, stream)

    def _borrow_lane(self) -> _Lane:
        """A call that fails does not give its lane back, whose work may be unfinished."""
        try:
            return self._idle.pop()
        except IndexError:
            pass
        with beside_capture():
            return _Lane(self._gpu, resizing.Resizer(self._resize, self._fitting))

    def _tensors(self, lane: _Lane, count: int) -> _Memory:
        if lane.tensors is None or lane.tensors.capacity < count:
            lane.tensors = lane.finder = None  # so that they are freed before more is taken
            lane.tensors = _Memory(
                self._gpu, self._executor.blueprint.placement.caller_bytes, count
            )
        return lane.tensors

    def _upload(self, lane: _Lane, images: Images) -> tuple[list[int], list[bool]]:
        arrays = images.arrays
        sizes = (round_up(array.nbytes, _ALIGNMENT) for array in arrays)
        *offsets, total = itertools.accumulate(sizes, initial=0)
        if lane.uploads is None or lane.uploads.capacity < total:
            lane.uploads = None
            lane.uploads = _Memory(self._gpu, [1], total)
        addresses = [lane.uploads.addresses[0] + offset for offset in offsets]
        for address, array in zip(addresses, arrays, strict=True):
            checked(cuda.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, lane.stream))
        return addresses, [array.dtype.kind == "f" for array in arrays]


def _is_captured(stream: int) -> bool:
    status = checked(cuda.cuStreamIsCapturing(stream))
    return bool(status != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)
