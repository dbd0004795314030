"""Reading a video's frames as a player shows them, and writing frames as a video, with PyAV."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from popcnn.errors import InputError, require_extra
from popcnn.files import reporting_failure, require_folder_for, temporary_beside
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.limits import IMAGE_PIXELS

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

COMMENT = "Drawn by popcnn"  # in each drawing, to tell it from a user's own file
_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mkv"),
    *(".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"),
)
# FFmpeg chooses a format by a file's content, and its playlists and scripts name other files and
# addresses. So it gets an open file, only formats that hold their own frames, and no protocol.
_FORMATS = "asf,avi,flv,h264,hevc,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg,yuv4mpegpipe"
_ONLY_THIS_FILE = {
    "format_whitelist": _FORMATS,
    "protocol_whitelist": "none",
}
_HDR_CURVES = (16, 18)  # PQ and HLG, as H.273 numbers them
_BT709 = 1
_TICK = Fraction(1, 120_000)  # of a second. The usual rates, with NTSC's, are whole ticks
_USUAL_RATE = 30


@dataclass(frozen=True, eq=False)
class Frame:
    index: int  # from 0
    time: float  # in seconds from the start
    pixels: Array  # `uint8` RGB, (H, W, 3), upright


def is_video(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(_SUFFIXES)


def require_pyav() -> None:
    require_extra("video", "av", "video")


def read_video(
    path: str | os.PathLike[str], *, progress: Progress | None = None
) -> Iterator[Frame]:
    """Decodes one frame at a time. `progress` gets the bytes read so far, and in all.

    A truncated or damaged file gives the frames that it has, and then raises `InputError`.
    """
    require_pyav()
    import av

    try:
        with io.FileIO(path) as file:
            size = os.fstat(file.fileno()).st_size
            with av.open(
                file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="replace"
            ) as container:
                for frame in _frames(container, file, size):
                    if progress and size:
                        progress(file.tell(), size)
                    yield frame
    except av.FFmpegError as error:
        raise InputError(
            f"cannot read {os.fspath(path)} as a video: {error.strerror}. It is of another kind, "
            f"or damaged. An MP4 or MOV file whose index was at its end needs all of its bytes"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def _frames(container: InputContainer, file: io.FileIO, size: int) -> Iterator[Frame]:
    import av
    from av.video.reformatter import VideoReformatter

    cover = av.stream.Disposition.attached_pic
    stream = next((x for x in container.streams.video if not x.disposition & cover), None)
    if stream is None or stream.codec_context is None:
        raise InputError(f"{file.name} has no video that FFmpeg can decode")
    stream.thread_type = "AUTO"
    stream.codec_context.options["max_pixels"] = str(IMAGE_PIXELS.most)
    start, step = (container.start_time or 0) / av.time_base, 1 / (stream.guessed_rate or 25)
    converter, matrix = VideoReformatter(), None
    count, time, damaged_at = 0, -float(step), None
    for frame in _decoded(container, stream):
        if damaged_at is None and (frame is None or frame.is_corrupt):
            damaged_at = count
        if frame is None:
            continue
        # AVI stores only the order of decoding, and a bare stream stores no times.
        ticks = frame.dts if container.format.name == "avi" else frame.pts
        stated = None if ticks is None else float(ticks * (stream.time_base or 0)) - start
        if container.format.name == "avi" and not count:
            start, stated = start + (stated or 0), 0.0
        time = stated if stated is not None and stated > time else time + float(step)
        if matrix is None:
            matrix = _display_matrix(frame)
        pixels = _rgb(frame, converter, stream.sample_aspect_ratio or 1, file.name)
        yield Frame(count, round(max(time, 0.0), 6), _upright(pixels, matrix))
        count += 1
    if _is_truncated(container, stream, file, size):
        raise InputError(
            f"{file.name} is truncated: it ends after {count:,} frame(s), at {max(time, 0):.3f} s. "
            f"Copy or download it again"
        )
    if damaged_at is not None:
        raise InputError(
            f"{file.name} is damaged near frame {damaged_at:,}, so some of its frames are missing "
            f"or garbled. Copy or download it again"
        )
    if not count:
        raise InputError(f"{file.name} has no frames")


def _decoded(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame | None]:
    """None stands for something that is lost. Later frames may be whole again."""
    import av

    def packets() -> Iterator[Any]:
        try:
            yield from (x for x in container.demux(stream) if x.size)
        except av.FFmpegError:
            yield None
        except IndexError:  # after the last packet, PyAV looks for streams that began midway
            return

    for packet in packets():
        if packet is None or packet.is_corrupt:
            yield None
            continue
        try:
            yield from stream.decode(packet)
        except av.FFmpegError:
            yield None
    try:
        yield from stream.decode(None)  # those that the decoder still holds
    except av.FFmpegError:
        yield None


def _is_truncated(
    container: InputContainer, stream: VideoStream, file: io.FileIO, size: int
) -> bool:
    """By the length that its container states. To FFmpeg, an early end is an end like any other."""
    if not file.seekable():
        return False
    file.seek(0)
    kind, head = container.format.name.partition(",")[0], file.read(256)
    if kind == "mov":
        return any(entry.pos + entry.size > size for entry in stream.index_entries)
    if kind == "avi":  # a length of all ones is unknown
        return size < 8 + int.from_bytes(head[4:8], "little") < 2**32
    if kind == "matroska" and (rest := head.partition(b"\x18\x53\x80\x67")[2]):
        width = 9 - rest[0].bit_length()  # of the segment's length, in bytes
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(rest[:width], "big") & unknown
        return length != unknown and size < len(head) - len(rest) + width + length
    return kind == "mpegts" and all(size % packet for packet in (188, 192, 204))


def _rgb(frame: VideoFrame, converter: Any, aspect: Fraction | int, name: object) -> Array:
    """With square pixels, and in the colours of an ordinary screen: phones record in HDR."""
    width = max(round(frame.width * aspect), 1)
    IMAGE_PIXELS.require(width * frame.height, f"a frame of {name}", InputError)
    is_hdr = frame.color_trc in _HDR_CURVES
    colours = {"dst_color_trc": _BT709, "dst_color_primaries": _BT709} if is_hdr else {}
    pixels: Array = converter.reformat(frame, width, format="rgb24", **colours).to_ndarray()
    return pixels


def _display_matrix(frame: VideoFrame) -> Array:
    """A stored point, as the row (x, y), times this is where it is shown."""
    try:
        found = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # PyAV 17, the last for Python 3.10, refuses side data that is new to it
        return np.linalg.matrix_power([[0, -1], [1, 0]], round(frame.rotation / 90) % 4)
    return np.frombuffer(bytes(found), np.int32).reshape(3, 3)[:2, :2] if found else np.eye(2)


def _upright(pixels: Array, matrix: Array) -> Array:
    (across, turned_down), (turned_across, down) = matrix.tolist()
    if abs(turned_down) > abs(across):
        pixels, across, down = pixels.swapaxes(0, 1), turned_across, turned_down
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])


class VideoWriter:
    """Writes H.264 in an MP4 file, at the size of the first frame. Use it in a `with` statement.

    The file appears at the end, whole. After an error, or without frames, nothing is written.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        require_pyav()
        self._path = Path(path)
        if self._path.suffix.lower() != ".mp4":
            raise InputError(f"cannot write {self._path}: a video's name must end in .mp4")
        require_folder_for(self._path)
        self._temporary = temporary_beside(self._path)
        self._resources = contextlib.ExitStack()
        self._stream: VideoStream | None = None
        self._ticks, self._step = -1, int(1 / _TICK / _USUAL_RATE)

    def __enter__(self) -> VideoWriter:
        return self

    def write(self, image: Array | Image.Image, time: float) -> None:
        """`image` is RGB, and is shown from `time`, in seconds, until the next."""
        import av

        pixels = np.asarray(image.convert("RGB") if isinstance(image, Image.Image) else image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise InputError(
                f"a frame is uint8, (height, width, 3), not {pixels.dtype}, {pixels.shape}"
            )
        ticks = max(round(time / _TICK), self._ticks + 1)
        with self._reporting_failure():
            if self._stream:
                self._step = ticks - self._ticks
            stream = self._stream = self._stream or self._start(*pixels.shape[:2])
            frame = self._converter.reformat(
                av.VideoFrame.from_ndarray(pixels, "rgb24"),
                stream.width,
                stream.height,
                stream.pix_fmt,
                dst_colorspace=_BT709,
                dst_color_range="MPEG",
            )
            frame.pts, frame.time_base, self._ticks = ticks, _TICK, ticks
            self._encode(stream, frame)

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            with self._reporting_failure():
                with self._resources:
                    if self._stream and kind is None:
                        self._encode(self._stream, None)
                if self._stream and kind is None:
                    self._temporary.replace(self._path)
        finally:
            self._temporary.unlink(missing_ok=True)

    def _start(self, height: int, width: int) -> VideoStream:
        import av
        from av.video.reformatter import VideoReformatter

        file = self._resources.enter_context(self._temporary.open("xb"))
        self._container = self._resources.enter_context(av.open(file, "w", format="mp4"))
        self._container.metadata["comment"] = COMMENT
        self._converter = VideoReformatter()
        # Without B-frames, the file's durations are right at a variable rate too.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        stream = self._container.add_stream("h264", _USUAL_RATE, options)
        stream.width, stream.height = width, height
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        stream.time_base = stream.codec_context.time_base = _TICK
        stream.colorspace = stream.color_primaries = stream.color_trc = _BT709
        return stream

    def _encode(self, stream: VideoStream, frame: VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = self._step  # which the file keeps only for the last frame
            self._container.mux(packet)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        import av

        with reporting_failure(self._path):
            try:
                yield
            except av.FFmpegError as error:
                raise InputError(f"cannot write {self._path}: {error.strerror}") from None
