"""The check of JPEGs' scans, on a real or an emulated GPU, against a walk from start to end."""

import contextlib
import re

import numpy as np
import pytest
from PIL import Image

from popcnn.backends.cuda.runtime.gpu import Buffers, open_gpu
from popcnn.backends.cuda.runtime.nvjpeg import JpegDecoder
from popcnn.graph.images import RefusedJpegsError, fitting_of
from popcnn.runtime.model import network_of
from popcnn.vision.jpegs import UnsuitableError, read_jpeg
from tests.backends.cuda.emulated_gpu import EmulatedGpu, emulate_gpu
from tests.backends.cuda.launch_plans import H100
from tests.support import jpegs
from tests.support.detectors import random_image, toy_detector

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")


@pytest.fixture
def read(tmp_path):
    """Leaves out the files whose markers are damaged."""

    def read(contents):
        for number, content in enumerate(contents):
            (path := tmp_path / f"{number}.jpg").write_bytes(content)
            with contextlib.suppress(UnsuitableError):
                yield read_jpeg(str(path), fitting)

    fitting = fitting_of(network_of(toy_detector()))
    return lambda contents: list(read(contents))


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def refused(request, monkeypatch):
    def refused(images):
        with gpu:
            room = Buffers(gpu, [image.nbytes for image in images], 1)
            try:
                JpegDecoder(gpu, target, 3).decode(
                    images, room.addresses, int(gpu.new_stream(room))
                )
            except RefusedJpegsError as error:
                return error.args[0]
        return {}

    if request.param == "emulated":
        emulate_gpu(monkeypatch)
    gpu = open_gpu(0) if request.param == "cuda" else EmulatedGpu()
    target = gpu.target() if request.param == "cuda" else H100
    return refused


def codes_of(content, at):
    codes, code, symbols = {}, 0, iter(content[at + 16 :])
    for length, count in enumerate(content[at : at + 16], 1):
        codes |= {f"{code + i:0{length}b}": next(symbols) for i in range(count)}
        code = 2 * (code + count)
    return codes


def take_symbol(bits, codes):
    code = ""
    while code not in codes:
        code += next(bits)
    for _ in range(codes[code] % 16):
        next(bits)
    return divmod(codes[code], 16)


def takes_block(bits, dc, ac):
    take_symbol(bits, dc)
    coefficient = 1
    while coefficient < 64:
        zeros, size = take_symbol(bits, ac)
        if (zeros, size) == (0, 0):
            return True
        coefficient += zeros + 1
    return coefficient == 64 and size > 0


def is_whole(jpeg):
    content, scan = jpeg.content.tobytes(), jpeg.scan
    tables = [codes_of(content, at) for at in scan.tables]
    intervals = re.split(b"\xff[\xd0-\xd7]", content[scan.start : -2])
    counts = [scan.interval_blocks] * (len(intervals) - 1) + [scan.last_blocks]
    for data, count in zip(intervals, counts, strict=True):
        bits = iter("".join(f"{byte:08b}" for byte in data.replace(b"\xff\0", b"\xff")))
        try:
            for block in range(count):
                component = max(block % scan.unit_blocks + 1 - scan.luma_blocks, 0)
                if not takes_block(bits, *tables[2 * component : 2 * component + 2]):
                    return False
        except StopIteration:
            return False
        if not re.fullmatch("1{0,7}", "".join(bits)):
            return False
    return True


def test_whole_scans_pass(read, refused):
    noise, flat = Image.fromarray(random_image(150, 170)), Image.new("RGB", (900, 700), "white")
    files = [
        *jpegs.for_a_gpu().values(),
        jpegs.encoded(noise, quality=100, subsampling=0),
        jpegs.encoded(noise, quality=3, optimize=True, restart_marker_blocks=7),
        jpegs.encoded(flat),
        jpegs.encoded(flat.convert("L"), optimize=True),
        jpegs.encoded(jpegs.photo(1, 1)),
    ]
    assert len(images := read(files)) == len(files)
    assert refused(images) == {}


@pytest.mark.parametrize(
    "settings", [{}, {"subsampling": 0, "optimize": True}, {"restart_marker_blocks": 2}]
)
def test_a_scan_is_refused_just_if_its_codes_do_not_give_its_blocks(read, refused, settings):
    whole, random = jpegs.encoded(jpegs.photo(50, 70), **settings), np.random.default_rng(0)
    start, files = whole.index(b"\xff\xda") + 14, []
    for at, lost, added in random.integers([start, 0, 0], [len(whole) - 5, 4, 3], (40, 3)).tolist():
        files.append(whole[:at] + random.bytes(added) + whole[at + lost :])
    files += [whole[:end] + whole[-2:] for end in (start, start + 1, len(whole) // 2, -3)]
    images = read([*files, whole[:-2] + b"\0" + whole[-2:]])
    damaged = {image.path: "unusual or damaged" for image in images if not is_whole(image)}
    assert 5 < len(damaged) < len(images) - 5
    assert refused(images) == damaged
