import socket
from fractions import Fraction

import av
import numpy as np
import pytest

from popcnn import InputError
from popcnn.vision import VideoWriter, read_video
from tests.support.videos import assert_alike, moving_frames, set_matrix, write_video

FRAMES = moving_frames(30)
INDEX_FIRST = {"movflags": "faststart"}


def frames_and_error(path):
    frames = []
    with pytest.raises(InputError) as error:
        frames.extend(read_video(path))
    return frames, str(error.value)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *(
            (f"a.{suffix}", "libx264")
            for suffix in ("mp4", "mov", "mkv", "avi", "ts", "flv", "h264")
        ),
        ("a.webm", "libvpx-vp9"),
    ],
)
def test_frames_come_in_order_with_times_from_zero(tmp_path, name, codec):
    frames = list(read_video(write_video(tmp_path / name, FRAMES, codec=codec)))
    assert [(x.index, x.time) for x in frames] == [(n, n / 25) for n in range(30)]
    assert_alike([x.pixels for x in frames], FRAMES)


@pytest.mark.parametrize(
    ("matrix", "turns", "step"),
    [
        ((0, 1, -1, 0), -1, 1),  # a phone held upright
        ((0, -1, 1, 0), 1, 1),
        ((-1, 0, 0, -1), 2, 1),
        ((-1, 0, 0, 1), 0, -1),
        ((0, 1, 1, 0), -1, -1),
    ],
)
def test_a_phones_video_is_turned_and_mirrored(tmp_path, matrix, turns, step):
    (frame,) = read_video(set_matrix(write_video(tmp_path / "a.mov", FRAMES[:1]), *matrix))
    assert_alike(frame.pixels, np.rot90(FRAMES[0], turns)[:, ::step])


def test_wide_pixels_become_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    (frame,) = read_video(write_video(tmp_path / "a.mp4", FRAMES[:1], prepare=widen))
    assert_alike(frame.pixels, FRAMES[0].repeat(2, axis=1))


def test_the_files_own_colour_matrix_and_range_are_used(tmp_path):
    def tag(stream):
        stream.colorspace, stream.color_range = 1, 2

    colours = {"dst_colorspace": "ITU709", "dst_color_range": "JPEG"}
    frames = read_video(write_video(tmp_path / "a.mp4", FRAMES, prepare=tag, **colours))
    assert_alike([x.pixels for x in frames], FRAMES)


@pytest.mark.parametrize("size", [(32, 48), (33, 47)])
def test_a_variable_rate_survives_reading_and_writing(tmp_path, size):
    times = [0, 33, 50, 400, 417, 2000]
    source = list(read_video(write_video(tmp_path / "a.mp4", FRAMES[:6], times)))
    pixels = moving_frames(6, *size)
    with VideoWriter(tmp_path / "b.mp4") as writer:
        for frame in source:
            writer.write(pixels[frame.index], frame.time)
    copy = list(read_video(tmp_path / "b.mp4"))
    assert [x.time for x in source] == [x.time for x in copy] == [x / 1000 for x in times]
    assert_alike([x.pixels for x in copy], pixels)


def test_a_writer_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(InputError, match="not float64"), VideoWriter(tmp_path / "a.mp4") as writer:
        writer.write(FRAMES[0], 0)
        writer.write(FRAMES[1] / 255, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", INDEX_FIRST), ("a.mkv", None), ("a.avi", None), ("a.ts", None)],
)
def test_a_truncated_file_gives_its_frames_and_then_an_error(tmp_path, name, options):
    path = write_video(tmp_path / name, moving_frames(100), options=options)
    whole = {x.time: x.pixels for x in read_video(path)}
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 | 1])
    frames, error = frames_and_error(path)
    assert 40 < len(frames) < 100
    assert f"{name} is truncated: it ends after {len(frames)} frame(s)" in error
    for frame in frames[:-3]:  # the last may lack frames that come between them
        np.testing.assert_array_equal(frame.pixels, whole[frame.time])


def test_frames_after_damage_are_still_given(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, prepare=lambda x: setattr(x, "gop_size", 1))
    with av.open(str(path)) as container:
        place = container.streams.video[0].index_entries[10].pos
    content = bytearray(path.read_bytes())
    content[place : place + 4] = b"\xff" * 4
    path.write_bytes(content)
    frames, error = frames_and_error(path)
    assert [x.time for x in frames] == [n / 25 for n in range(30) if n != 10]
    assert "a.mp4 is damaged near frame" in error


def test_files_without_frames_are_named(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    for content in (path.read_bytes()[:2000], b"", b"text"):
        path.write_bytes(content)
        assert f"cannot read {path}" in frames_and_error(path)[1]
    assert "absent.mp4: No such file" in frames_and_error(tmp_path / "absent.mp4")[1]


def test_a_file_cannot_name_other_files_or_addresses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "private.ts", FRAMES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        scripts = [*map(playlist.format, ["private.ts", address])]
        for script in (*scripts, "ffconcat version 1.0\nfile private.ts\n"):
            for name in ("a.mp4", "a.m3u8"):
                (tmp_path / name).write_text(script)
                assert not frames_and_error(name)[0]
        for name in (address, "concat:private.ts"):
            assert "No such file" in frames_and_error(name)[1]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
