"""Small videos, written with PyAV alone."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

HEIGHT, WIDTH = 32, 48


def moving_frames(count, height=HEIGHT, width=WIDTH):
    """Blocks of colour, which survive compression, and differ in every frame and corner."""
    blocks = np.random.default_rng(0).integers(30, 226, (count, 2, 3, 3), np.uint8)
    return blocks.repeat(-(-height // 2), 1).repeat(-(-width // 3), 2)[:, :height, :width].copy()


def write_video(path, frames, times=None, codec="libx264", options=None, prepare=None, **colours):
    """At 25 frames a second, or at `times` in milliseconds. `prepare` changes the stream."""
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, 25, {"crf": "10"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv420p"
        if times is not None:
            stream.codec_context.time_base, stream.max_b_frames = Fraction(1, 1000), 0
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(format=stream.pix_fmt, **colours)
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def set_matrix(path, a, b, c, d):
    """In an MP4's track header. A stored point (x, y) is shown at (ax + cy, bx + dy)."""
    content = bytearray(Path(path).read_bytes())
    values = (value << 16 for value in (a, b, 0, c, d))
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *values)
    Path(path).write_bytes(content)
    return path


def assert_alike(pixels, expected):
    """Away from the edges of blocks, compression changes little."""
    assert np.shape(pixels) == np.shape(expected)
    assert np.percentile(np.abs(np.subtract(pixels, expected, dtype=int)), 70) <= 4
