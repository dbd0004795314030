"""JPEGs to pixels on the GPU, through NVIDIA's nvJPEG. The constants are those of nvjpeg.h.

nvJPEG stops at damage in a scan with no error, and the rest of the image is then whatever its own
buffers held: an earlier image. So kernels/scans.cuh checks each scan while nvJPEG decodes it.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p

from cuda import pathfinder
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import Launch
from popcnn.backends.cuda.codegen.source import with_headers
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Gpu, StagedBuffers, next_power_of_two
from popcnn.backends.cuda.runtime.launching import Arguments, Kernels, configure
from popcnn.backends.forking import compiling
from popcnn.backends.rounding import CACHE_LINE, round_up
from popcnn.errors import DeviceError, how_to_install
from popcnn.graph.images import Jpeg, RefusedJpegsError
from popcnn.graph.tensor import Array

_GPU_HYBRID, _HARDWARE = 2, 3
BACKENDS = (_HARDWARE, _GPU_HYBRID)  # the GPU's JPEG engines if it has any, and else CUDA kernels
_FLAGS = 1 << 5  # NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION, as Pillow treats chroma
_OUTPUT_FORMATS = {1: 2, 3: 5}  # by channels: NVJPEG_OUTPUT_Y and NVJPEG_OUTPUT_RGBI
_ALLOCATOR_FAILURE = 5
_SCAN_SETTINGS = {"THREADS": 512, "LEAST_SHARE": 64, "SHARED_BYTES": 8192}
_SCAN = struct.Struct("<13q")  # as in scans.cuh


class _Destination(ctypes.Structure):
    """nvjpegImage_t. Interleaved pixels take only its first plane."""

    _fields_ = (("planes", c_void_p * 4), ("pitches", c_size_t * 4))


class JpegDecoder:
    """It serves one thread at a time, in which the GPU's context is current."""

    def __init__(self, gpu: Gpu, target: Target, channels: int) -> None:
        self._checker = _ScanChecker(gpu, target)
        self._library, (self._handle, backend) = load_nvjpeg(), open_nvjpeg(gpu, BACKENDS)
        self._channels, self._has_engines = channels, backend == _HARDWARE
        self._batch = 0  # the size that the state is initialised for
        _require(self._library.nvjpegJpegStateCreate(self._handle, byref(state := c_void_p())))
        self._state = gpu.own(self, state, self._library.nvjpegJpegStateDestroy)

    def decode(self, jpegs: Sequence[Jpeg], addresses: Sequence[int], stream: int) -> None:
        """Queues the pixels as they are stored, not upright. Wait for `stream` between calls."""
        self._checker.start(jpegs)
        refused = {}
        # A batch has only one status. And without engines, a batch is slower than its images.
        if not (self._has_engines and self._enqueue(jpegs, addresses, stream)):
            for jpeg, address in zip(jpegs, addresses, strict=True):
                checked(cuda.cuStreamSynchronize(stream))
                if not self._enqueue([jpeg], [address], stream):
                    refused[jpeg.path] = "refused by nvJPEG"
        for jpeg in itertools.compress(jpegs, self._checker.finish()):
            refused[jpeg.path] = "unusual or damaged"
        if refused:
            checked(cuda.cuStreamSynchronize(stream))
            raise RefusedJpegsError(refused)

    def _enqueue(self, jpegs: Sequence[Jpeg], addresses: Sequence[int], stream: int) -> bool:
        """A batch for the JPEG engines, or else one image. Says whether nvJPEG took it."""
        library, handles, count = self._library, (self._handle, self._state), len(jpegs)
        form, queue = _OUTPUT_FORMATS[self._channels], c_void_p(stream)
        contents = (c_void_p * count)(*(jpeg.content.ctypes.data for jpeg in jpegs))
        lengths = (c_size_t * count)(*(len(jpeg.content) for jpeg in jpegs))
        places = (_Destination * count)()
        for place, jpeg, address in zip(places, jpegs, addresses, strict=True):
            place.planes[0], place.pitches[0] = address, jpeg.stored_width * self._channels
        if self._has_engines:
            if count != self._batch:
                _require(library.nvjpegDecodeBatchedInitialize(*handles, count, 1, form))
            status = library.nvjpegDecodeBatched(*handles, contents, lengths, places, queue)
            self._batch = 0 if status else count  # a failure resets it
        else:
            content = (c_void_p(contents[0]), c_size_t(lengths[0]))
            status = library.nvjpegDecode(*handles, *content, form, places, queue)
        if status == _ALLOCATOR_FAILURE:
            _require(status)
        return not status


class _ScanChecker:
    """Launches scans.cuh, on a stream of its own."""

    def __init__(self, gpu: Gpu, target: Target) -> None:
        self._kernels, self._stream = _scan_kernels(gpu, target), gpu.new_stream(self)
        shape = (1, _SCAN_SETTINGS["THREADS"], _SCAN_SETTINGS["SHARED_BYTES"])
        launch = Launch("scans", "check_scans", *shape)
        self._function, self._config = self._kernels.function(launch), configure(launch)
        self._config.hStream = self._stream
        self._room: StagedBuffers | None = None

    def start(self, jpegs: Sequence[Jpeg]) -> None:
        # As far apart as in the memory that a worker of `bulk` sends them in.
        count, sizes = len(jpegs), (round_up(len(jpeg.content), CACHE_LINE) for jpeg in jpegs)
        *places, size = itertools.accumulate(sizes, initial=_SCAN.size * count)
        if self._room is None or self._room.capacity < size:
            self._room = None  # so that it is freed before more is taken
            self._room = StagedBuffers(self._kernels.gpu, [1], next_power_of_two(size))
        (pinned,), (address,) = self._room.pinned, self._room.addresses
        for number, (place, jpeg) in enumerate(zip(places, jpegs, strict=True)):
            scan = (place, len(jpeg.content), *jpeg.scan[:-1], *jpeg.scan.tables)
            _SCAN.pack_into(pinned.data, number * _SCAN.size, *scan)
        _gather([jpeg.content for jpeg in jpegs], places, pinned.ctypes.data)
        checked(cuda.cuMemcpyHtoDAsync(address, pinned, size, self._stream))
        arguments = Arguments([address, pinned.ctypes.data])  # the answers overwrite that copy
        self._config.gridDimX = count
        checked(cuda.cuLaunchKernelEx(self._config, self._function, arguments.address, 0))

    def finish(self) -> Array:
        """Waits. The result starts with a byte for each image, which is set if it is damaged."""
        assert self._room is not None
        checked(cuda.cuStreamSynchronize(self._stream))
        return self._room.pinned[0]


def _gather(contents: Sequence[Array], places: Sequence[int], destination: int) -> None:
    """Contents that already lie as far apart as their places take one copy, with the gaps.

    After each copy a thread waits for the GIL, and for a file that takes longer than the copy.
    """
    pieces = [(x.ctypes.data - at, at, at + len(x)) for x, at in zip(contents, places, strict=True)]
    for source, neighbours in itertools.groupby(pieces, lambda piece: piece[0]):
        _, starts, stops = zip(*neighbours, strict=True)
        ctypes.memmove(destination + starts[0], source + starts[0], stops[-1] - starts[0])


def scans_source() -> str:
    return with_headers(["scans"], _SCAN_SETTINGS)


@compiling()
@functools.cache
def _scan_kernels(gpu: Gpu, target: Target) -> Kernels:
    return Kernels(gpu, target, {("scans", 0): scans_source()})


@functools.cache
def load_nvjpeg() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except (OSError, RuntimeError):
        raise DeviceError(f"--decoder gpu needs nvJPEG. {how_to_install('nvjpeg')}") from None


@compiling()
@functools.cache
def open_nvjpeg(gpu: Gpu, backends: Sequence[int]) -> tuple[c_void_p, int]:
    """A handle that all threads share, and the first of `backends` that the GPU has."""
    library, handle = load_nvjpeg(), c_void_p()
    with gpu:
        for backend in backends:
            if not (status := library.nvjpegCreateEx(backend, None, None, _FLAGS, byref(handle))):
                break
    _require(status)
    return handle, backend


def _require(status: int) -> None:
    if status == _ALLOCATOR_FAILURE:
        raise DeviceError("nvJPEG ran out of memory. Free some GPU memory, or use --decoder pillow")
    if status:
        raise DeviceError(f"nvJPEG failed with the status {status}. Use --decoder pillow")
