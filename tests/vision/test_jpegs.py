import contextlib
import io
import os

import numpy as np
import pytest
from PIL import Image

from popcnn import InputError
from popcnn.graph.images import fitting_of
from popcnn.runtime.model import network_of
from popcnn.vision.images import upright_pixels
from popcnn.vision.jpegs import UnsuitableError, read_jpeg
from tests.support import jpegs
from tests.support.detectors import random_image, toy_detector

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
FITTING = fitting_of(network_of(toy_detector()))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.jpg").write_bytes(content)
        return read_jpeg(str(tmp_path / "a.jpg"), FITTING)

    return read


@pytest.mark.parametrize("kind", jpegs.for_a_gpu())
def test_a_gpu_gets_the_same_pixels_without_the_metadata(read, kind):
    jpeg = read(content := jpegs.for_a_gpu()[kind])
    stripped = Image.open(io.BytesIO(jpeg.content))
    assert (stripped.applist, stripped.width) == ([], jpeg.stored_width)
    np.testing.assert_array_equal(stripped, Image.open(io.BytesIO(content)))
    assert jpeg.shape == upright_pixels(jpeg.path, 3).shape


@pytest.mark.parametrize("kind", jpegs.for_pillow())
def test_other_images_have_a_reason(read, kind):
    content, reason = jpegs.for_pillow()[kind]
    with pytest.raises(UnsuitableError, match=reason):
        read(content)


def test_a_pipe_is_left_unread(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(UnsuitableError):
        read_jpeg(str(tmp_path / "a.jpg"), FITTING)


def test_a_gpu_gets_no_file_that_pillow_refuses(read):
    whole = jpegs.encoded(Image.fromarray(random_image(16, 24)), 6, restart_marker_blocks=1)
    random, taken = np.random.default_rng(0), 0
    files = [*jpegs.corrupt().values(), *(whole[:end] for end in range(0, len(whole), 7))]
    for at, value in random.integers(0, [len(whole), 300], (600, 2)).tolist():
        files.append(whole[:at] + bytes([min(value, 255)]) + whole[at + 1 :])
    for content in files:
        with contextlib.suppress(UnsuitableError):
            jpeg = read(content)
            try:
                assert jpeg.shape == upright_pixels(jpeg.path, 3).shape
            except InputError as error:
                pytest.fail(f"{error}: {content.hex()}")
            taken += 1
    assert 200 < taken < 550
