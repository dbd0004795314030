"""Images to outputs or to boxes: nvJPEG, the resize, the network and boxes share one stream."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import Launch
from popcnn.backends.cuda.codegen.source import with_headers
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.boxes import SHORT_LIST, BoxFinder, boxes_source
from popcnn.backends.cuda.runtime.gpu import Buffers, Gpu, beside_capture, next_power_of_two
from popcnn.backends.cuda.runtime.gpu_arrays import GpuImages, LocatedImages, locate_unchecked
from popcnn.backends.cuda.runtime.launching import Arguments, Kernels, configure
from popcnn.backends.cuda.runtime.nvjpeg import JpegDecoder
from popcnn.backends.cuda.runtime.program import CudaProgram
from popcnn.backends.interface import Variant
from popcnn.backends.rounding import divide_up, pad_last, round_up
from popcnn.graph.boxes import Head, Selection
from popcnn.graph.images import (
    MAX_CHANNELS,
    Fitting,
    Images,
    Jpeg,
    RefusedJpegsError,
    check_float_range,
)
from popcnn.graph.tensor import Array

_ALIGNMENT = 256

_RESIZE_THREADS = 256
_IMAGES = 8  # of different sizes, in one launch
# The parts of the `Call` in resize.cuh.
_CONSTANTS, _BATCH, _IMAGE = map(struct.Struct, ("<8f", "<Qq4i", "<Q3i3f3i3f2i"))
_FIRST_IMAGE = _CONSTANTS.size + _BATCH.size

_Started = tuple["_Lane", int, object]  # with the stream, and what must live until that is done


class CudaImages:
    def __init__(self, variant: Variant, fitting: Fitting, heads: Sequence[Head]) -> None:
        self._signature, self._fitting, self._heads = variant.signature, fitting, heads
        self._program = program = cast(CudaProgram, variant.program)
        self._gpu = program.gpu
        self._locate = GpuImages(self._gpu.index).locate
        self._to_pixels = variant.signature.input_dtype == np.uint8
        source = resize_source(fitting, self._to_pixels)
        self._kernels = Kernels(self._gpu, program.target, {("resize", 0): source})
        if heads:
            self._kernels.add({("boxes", 0): boxes_source(heads)})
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
        self._program.enqueue(lane.tensors.addresses, lane.count, stream)
        return lane, stream, array

    def find_boxes(
        self, images: Images, selection: Selection, started: _Started | None
    ) -> tuple[Array, list[int]]:
        with self._gpu:
            lane, stream, _in_use = started or self._start(images)
            finder = lane.finder or self._new_finder(lane, SHORT_LIST)
            counts = finder.find(images.count, selection, stream)
            while (needed := -min(counts)) > 0:
                finder = self._new_finder(lane, 2 ** needed.bit_length())
                counts = finder.find(images.count, selection, stream)
            rows = finder.rows[: images.count, : max(counts)].copy()
        self._idle.append(lane)
        return rows, counts

    def _new_finder(self, lane: _Lane, capacity: int) -> BoxFinder:
        assert lane.tensors is not None
        lane.finder = BoxFinder(self._kernels, self._heads, lane.tensors, capacity)
        return lane.finder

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
        if any(located.are_floats) and not checked(cuda.cuStreamIsCapturing(located.stream)):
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
        self._program.enqueue(tensors, images.count, stream)

    def _borrow_lane(self) -> _Lane:
        """A call that fails does not give its lane back, whose work may be unfinished."""
        try:
            return self._idle.pop()
        except IndexError:
            pass
        with beside_capture():
            return _Lane(self._gpu, _Resizer(self._kernels, self._fitting, self._to_pixels))

    def _tensors(self, lane: _Lane, count: int) -> Buffers:
        if lane.tensors is None or lane.tensors.capacity < count:
            lane.tensors = lane.finder = None  # so that they are freed before more is taken
            lane.tensors = Buffers(self._gpu, self._program.caller_bytes, next_power_of_two(count))
        return lane.tensors

    def _upload(self, lane: _Lane, images: Images) -> tuple[list[int], list[bool]]:
        arrays = images.arrays
        sizes = (round_up(array.nbytes, _ALIGNMENT) for array in arrays)
        *offsets, total = itertools.accumulate(sizes, initial=0)
        if lane.uploads is None or lane.uploads.capacity < total:
            lane.uploads = None
            lane.uploads = Buffers(self._gpu, [1], next_power_of_two(total))
        addresses = [lane.uploads.addresses[0] + offset for offset in offsets]
        jpegs = {}
        for address, array in zip(addresses, arrays, strict=True):
            if isinstance(array, Jpeg):
                jpegs[address] = array
            else:
                source = array.ctypes.data
                checked(cuda.cuMemcpyHtoDAsync(address, source, array.nbytes, lane.stream))
        if jpegs:
            if lane.decoder is None:
                lane.decoder = JpegDecoder(self._gpu, self._program.target, self._fitting.channels)
            try:
                lane.decoder.decode(list(jpegs.values()), list(jpegs), lane.stream)
            except RefusedJpegsError:  # which leaves no work unfinished
                self._idle.append(lane)
                raise
        return addresses, [array.dtype.kind == "f" for array in arrays]


class _Lane:
    """All that one call needs for itself. Its memory grows with its calls."""

    def __init__(self, gpu: Gpu, resizer: _Resizer) -> None:
        self.resizer = resizer
        self.stream = int(gpu.new_stream(self))
        self.decoder: JpegDecoder | None = None
        self.uploads: Buffers | None = None
        self.tensors: Buffers | None = None  # the network's input, then its outputs
        self.finder: BoxFinder | None = None
        # If its last call read one `uint8` GPU array: its form, `bgr`, and its count of images.
        self.repeatable: tuple[Hashable, bool] | None = None
        self.count = 0


def resize_source(fitting: Fitting, to_pixels: bool = False) -> str:
    shape = dict(zip(("CHANNELS", "HEIGHT", "WIDTH"), fitting.shape, strict=True))
    grey = fitting.preprocessing.fill
    settings = {**shape, "GREY": grey, "IMAGES": _IMAGES, "THREADS": _RESIZE_THREADS}
    modes = {"ANTIALIASED": int(fitting.is_antialiased), "TO_PIXELS": int(to_pixels)}
    modes["BICUBIC"] = int(fitting.preprocessing.interpolation == "bicubic")
    return with_headers(["resize"], settings | modes)


class _Resizer:
    """Launches resize.cuh. It serves one thread at a time."""

    def __init__(self, kernels: Kernels, fitting: Fitting, to_pixels: bool) -> None:
        self._fitting = fitting
        self._image_bytes = (1 if to_pixels else 4) * math.prod(fitting.shape)
        self._blocks = divide_up(math.prod(fitting.extent), _RESIZE_THREADS)
        self._sources = [[*fitting.channel_order(bgr), 0, 0, 0][:4] for bgr in (False, True)]
        if to_pixels and fitting.preprocessing.bgr:  # pixels are RGB, whatever the network wants
            self._sources.reverse()
        launch = Launch("resize", "resize", self._blocks, _RESIZE_THREADS, 0)
        self._function, self._config = kernels.function(launch), configure(launch)
        self._arguments = Arguments([0] * ((_FIRST_IMAGE + _IMAGES * _IMAGE.size) // 8))
        self._call, self._address = self._arguments.values, self._arguments.address
        self._stream = 0
        mean, scale = (pad_last(x, MAX_CHANNELS) for x in (fitting.mean, fitting.scale))
        _CONSTANTS.pack_into(self._call, 0, *mean, *scale)

    def enqueue(
        self,
        images: Images,
        addresses: Sequence[int],
        are_floats: Sequence[bool],
        destination: int,
        stream: int,
    ) -> None:
        """`addresses` and `are_floats` are those of the images' arrays, on the GPU."""
        call, config, sizes = self._call, self._config, images.sizes
        config.hStream = self._stream = stream
        for start in range(0, len(sizes), _IMAGES):
            count, stride = min(_IMAGES, len(sizes) - start), 0
            for index in range(start, start + count):
                array, fitting = images.arrays[index], self._fitting
                is_original = images.on_gpu or isinstance(array, Jpeg)
                axes = fitting.original_axes if is_original else fitting.axes
                rows, columns = axes(sizes[index])
                place = _FIRST_IMAGE + (index - start) * _IMAGE.size
                form = (are_floats[index], array.orientation if isinstance(array, Jpeg) else 1)
                _IMAGE.pack_into(call, place, addresses[index], *rows, *columns, *form)
            if images.is_stack:
                samples = rows.length * columns.length * self._fitting.channels
                count, stride = images.count, samples * (4 if are_floats[0] else 1)
            first = destination + start * self._image_bytes
            _BATCH.pack_into(call, _CONSTANTS.size, first, stride, *self._sources[images.bgr])
            config.gridDimX = count * self._blocks
            checked(cuda.cuLaunchKernelEx(config, self._function, self._address, 0))

    def repeat(self, address: int, stream: int) -> None:
        """The last launch again, for one array like its one."""
        self._call[_FIRST_IMAGE // 8] = address
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        checked(cuda.cuLaunchKernelEx(self._config, self._function, self._address, 0))
