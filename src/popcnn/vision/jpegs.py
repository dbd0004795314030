"""Which files a GPU may decode: whole baseline JPEGs, in grey or YCbCr.

nvJPEG reports no damage in a scan, and has crashed on damaged metadata. So it gets only the tables
and the scan of a file whose header Pillow accepts, and whose scan has all its markers; the GPU then
checks the scan's codes. Every other file goes to Pillow, which decodes it or says what is wrong.

The format is that of ITU-T T.81, annex B.
"""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator

import numpy as np

from popcnn.backends.rounding import divide_up
from popcnn.graph.images import Fitting, Jpeg, Scan
from popcnn.vision.image_formats import open_image
from popcnn.vision.images import orientation_of

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _PROGRESSIVE_FRAME, _SCAN = 0xC0, 0xC2, 0xDA
_HUFFMAN_TABLES, _QUANTIZATION_TABLES, _RESTART_INTERVAL = 0xC4, 0xDB, 0xDD
_REQUIRED = {_BASELINE_FRAME, _HUFFMAN_TABLES, _QUANTIZATION_TABLES, _SCAN}
_METADATA = {*range(0xE0, 0xF0), 0xFE}
_FIRST_RESTART = 0xD0  # of eight
_ALL_COEFFICIENTS = b"\x00\x3f\x00"  # the end of a baseline scan's header
# Each component's sampling factors: grey, 4:4:4, 4:2:2, 4:4:0 and 4:2:0.
_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11")
_LONGEST_SIDE, _MOST_PIXELS, _MOST_BYTES = 2**14, 2**26, 2**27

_UNUSUAL = "unusual or damaged"


class UnsuitableError(Exception):
    """A file is for Pillow. The message says why, in words that can follow a count of files."""


def read_jpeg(path: str, fitting: Fitting) -> Jpeg:
    if fitting.channels not in (1, 3):
        raise UnsuitableError("for a model that takes alpha")
    content = _content(path)
    segments = list(_segments(content))
    frame_at, frame = _baseline_frame(segments)
    height, width = struct.unpack_from(">2H", frame, 5)
    if max(height, width) > _LONGEST_SIDE or height * width > _MOST_PIXELS:
        raise UnsuitableError("too large")
    scan_at = sum(map(len, segments), len(_START))
    # With one pixel and no data, Pillow checks the tables and reads the metadata in no time.
    header = content[: frame_at + 5] + struct.pack(">2H", 1, 1) + content[frame_at + 9 : scan_at]
    orientation = _orientation(header + _END, path)
    size = (height, width) if orientation < 5 else (width, height)
    tables = [segment for segment in segments if segment[1] not in _METADATA]
    scan, restarts = _describe_scan(tables, frame)
    stripped = b"".join([_START, *tables, _coded_data(content, scan_at, restarts), _END])
    fitting.require_resize(size, path)
    shape = (*size, fitting.channels)
    return Jpeg(path, np.frombuffer(stripped, np.uint8), shape, orientation, scan)


def _content(path: str) -> bytes:
    try:
        if os.path.isfile(path):  # noqa: PTH113 (a pipe could not be read again)
            with io.FileIO(path) as file:
                if file.read(len(_START)) == _START:
                    if os.fstat(file.fileno()).st_size > _MOST_BYTES:
                        raise UnsuitableError("too large")
                    file.seek(0)
                    return file.readall()
    except OSError:  # Pillow's turn reports it
        pass
    raise UnsuitableError("not JPEG")


def _segments(content: bytes) -> Iterator[bytes]:
    """Up to the scan's header. Each is 0xFF, a marker, a length in two bytes, and its fields."""
    at, marker = len(_START), None
    while marker != _SCAN:
        end = at + 2 + int.from_bytes(content[at + 2 : at + 4], "big")
        if not at + 4 <= end <= len(content) or content[at] != 0xFF:
            raise UnsuitableError(_UNUSUAL)
        yield content[at:end]
        at, marker = end, content[at + 1]


def _baseline_frame(segments: list[bytes]) -> tuple[int, bytes]:
    """The frame's header, and its place in the file. All components must be in the first scan."""
    markers = [segment[1] for segment in segments]
    if _PROGRESSIVE_FRAME in markers:
        raise UnsuitableError("progressive")
    kinds = set(markers) - _METADATA - {_RESTART_INTERVAL}
    if kinds != _REQUIRED or markers.count(_BASELINE_FRAME) > 1:
        raise UnsuitableError(_UNUSUAL)
    index = markers.index(_BASELINE_FRAME)
    frame, scan = segments[index], segments[-1]
    components, samplings = frame[10::3], frame[11::3]
    if len(components) == 4 or components == b"RGB":
        raise UnsuitableError("in CMYK or RGB")
    is_one_scan = scan[5:-3:2] == components and scan.endswith(_ALL_COEFFICIENTS)
    has_pixels = any(frame[5:7]) and any(frame[7:9])
    if samplings not in _SAMPLINGS or not (is_one_scan and has_pixels):
        raise UnsuitableError(_UNUSUAL)
    return sum(map(len, segments[:index]), len(_START)), frame


def _orientation(header: bytes, path: str) -> int:
    try:
        image = open_image(io.BytesIO(header), path)
        image.load()
    except Exception:  # of many kinds
        raise UnsuitableError(_UNUSUAL) from None
    if image.mode == "RGB" and image.info.get("adobe_transform") == 0:
        raise UnsuitableError("in CMYK or RGB")
    return orientation_of(image)


def _describe_scan(tables: list[bytes], frame: bytes) -> tuple[Scan, int]:
    """And how many restart markers it must have. An interval counts minimum coded units."""
    height, width, components = struct.unpack_from(">2HB", frame, 5)
    across, down = divmod(frame[11], 16)
    units = divide_up(height, 8 * down) * divide_up(width, 8 * across)
    start, interval, places = len(_START), units, {}
    for segment in tables:
        if segment[1] == _RESTART_INTERVAL:
            interval = int.from_bytes(segment[4:], "big") or units
        at = 4
        # Each Huffman table is its class and number, a count for each length, and the symbols.
        while segment[1] == _HUFFMAN_TABLES and at + 17 <= len(segment):
            places[divmod(segment[at], 16)] = start + at + 1
            at += 17 + sum(segment[at + 1 : at + 17])
        start += len(segment)
    used = [x for numbers in tables[-1][6:-3:2] for x in enumerate(divmod(numbers, 16))]
    if not places.keys() >= set(used):  # Pillow has tables of its own for those
        raise UnsuitableError(_UNUSUAL)
    restarts, each = (units - 1) // interval, across * down + components - 1
    blocks = (across * down, each, interval * each, (units - restarts * interval) * each)
    return Scan(start, *blocks, [places[x] for x in used] * (3 // components)), restarts


def _coded_data(content: bytes, start: int, restarts: int) -> memoryview:
    """Inside it, 0xFF is followed by 0 or by the next restart marker."""
    data = np.frombuffer(content, np.uint8, offset=start)
    places = np.flatnonzero(data[:-1] == 0xFF)
    places = places[data[places + 1] != 0][: restarts + 1]
    wanted = np.append(_FIRST_RESTART + np.arange(restarts) % 8, _END[1])
    if not np.array_equal(data[places + 1], wanted):
        raise UnsuitableError(_UNUSUAL)
    return memoryview(content)[start : start + places[-1]]
