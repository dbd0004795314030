"""Offsets past 32 bits. The arrays are zeros that take no memory, but for a few values."""

import mmap

import numpy as np
import pytest

import popcnn
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import launch_plan_of

ONE_IMAGE_OR_MANY = pytest.mark.parametrize(("count", "side"), [(1, 40_001), (17, 10_001)])


def sparse_zeros(shape):
    return np.ndarray(shape, np.uint8, mmap.mmap(-1, int(np.prod(shape)), mmap.MAP_PRIVATE))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_past_four_billion_values(threads, always_shared):
    """With three threads, one round of it is that large too."""
    b, (batch, rows, columns) = popcnn.Builder(), (35, 2**14, 2**13)
    x = b.conv(b.input((1, rows, columns)), np.ones((1, 1, 1, 1)), stride=(rows - 1, columns - 1))
    engine = b.build(x).with_preprocessing(scale=1).compile("cpu", threads)
    pixels = sparse_zeros((batch, rows, columns))
    corners = pixels[:, :: rows - 1, :: columns - 1]
    corners[...] = np.arange(4 * batch).reshape(corners.shape)
    np.testing.assert_array_equal(engine(pixels)[:, 0], corners)


def check_corners(device, to_device, count, side):
    """Fitted to 2x2, an image keeps just its corners."""
    b = popcnn.Builder()
    model = b.build(b.relu(b.input((3, 2, 2))))
    model = model.with_preprocessing(scale=1, resize="stretch", interpolation="align_corners")
    images = sparse_zeros((count, side, side, 3))
    corners = images[:, :: side - 1, :: side - 1]
    corners[...] = np.arange(1, 12 * count + 1).reshape(corners.shape)
    fitted = model.compile(device).run_pictures(to_device(images))
    np.testing.assert_array_equal(fitted.tolist(), corners.transpose(0, 3, 1, 2))


@ONE_IMAGE_OR_MANY
def test_images_past_four_billion_values(count, side):
    check_corners("cpu", np.asarray, count, side)


@ONE_IMAGE_OR_MANY
def test_gpu_images_past_four_billion_values(device, to_device, count, side):
    check_corners(device, to_device, count, side)


@pytest.mark.gpu
def test_a_host_image_past_four_billion_values_reaches_a_gpu():
    check_corners("cuda", np.asarray, 1, 40_001)


def test_a_gpus_slice_keeps_bytes_and_threads_within_31_bits():
    b = popcnn.Builder()
    x = b.max_pool(b.sign(b.input((1, 32, 32))), 15, stride=1, padding=7)
    launch_plan = launch_plan_of(network_of(b.build(x)).graph)
    batch, placement = launch_plan.max_batch, launch_plan.placement
    assert batch * max(placement.buffer_bytes + placement.caller_bytes) <= 2**31
    last = launch_plan.step_launch(len(launch_plan.steps) - 1, Schedule.LATENCY, batch)
    assert 2**30 < last.blocks * last.threads <= 2**31


def test_outputs_that_no_memory_holds_are_named():
    b = popcnn.Builder()
    model = b.build(b.upsample(b.input((1, 1, 1)), 2**13))
    engine, x = model.compile("reference"), np.zeros((2**22, 1, 1, 1), np.float32)
    for _ in range(2):  # the second call skips the checks
        with pytest.raises(popcnn.DeviceError, match="not enough memory for 4,194,304 images"):
            engine(x)
