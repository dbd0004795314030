"""What the values and channels of a caller's arrays mean."""

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn import InputError
from popcnn.bulk import Predictor
from popcnn.vision import Classifier, Detector, read_picture
from tests.support.detectors import random_image, toy_detector

REMEDY = "no value above 1.*Multiply it by 255"
PIXELS = random_image(9, 13).astype(np.float32)


def echo(channels=3, **settings):
    b = popcnn.Builder()
    model = b.build(b.affine(b.input((channels, 4, 6))))
    return model.with_preprocessing(scale=1, resize="stretch", **settings)


def classifier_model():
    b = popcnn.Builder()
    model = b.build(b.global_pool(b.input((3, 4, 6))))
    return model.with_preprocessing(resize="crop", interpolation="half_pixel")


@pytest.mark.parametrize("channels", [2, 4])
def test_the_last_channel_does_not_weight_the_others(tmp_path, channels):
    pixels, model = random_image(24, 24, channels), echo(channels)
    pixels[:, :12, -1] = 0
    planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0)]
    expected = np.dstack([plane.resize((6, 4), Image.Resampling.BILINEAR) for plane in planes])
    resized = model.compile("reference").run_pictures([pixels])[0]
    np.testing.assert_array_equal(resized.transpose(1, 2, 0), expected)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png", model), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_from_0_to_1_are_refused(dtype):
    predictor = Predictor(classifier_model(), device="reference")
    unit = (PIXELS / 255).astype(dtype)
    for run in (
        echo().compile("reference").run_pictures,
        Classifier(classifier_model(), device="reference"),
        Detector(toy_detector(), device="reference"),
        lambda images: predictor({"image": images}),
    ):
        for images in ([unit], [2 * unit - 1], [PIXELS, unit], np.stack([PIXELS, unit])):
            with pytest.raises(InputError, match=REMEDY):
                run(images)


@pytest.mark.parametrize("interpolation", ["antialiased", "half_pixel"])
def test_dark_images_from_0_to_255_are_taken(interpolation):
    engine = echo(interpolation=interpolation).compile("reference")
    mask, star = (PIXELS > 128).astype(np.float32), np.full_like(PIXELS, 0.5)
    star[0, 0, 1] = 1.5
    black, masked, starred = engine.run_pictures(np.stack([0 * mask, mask, star]))
    assert not black.any()
    np.testing.assert_allclose(masked * 255, engine.run_pictures([mask * 255])[0], atol=1e-3)
    np.testing.assert_allclose(starred[0], 0.5)


def test_gpu_floats_from_0_to_1_are_refused(device, to_device):
    engine = echo(interpolation="half_pixel").compile(device)
    detector = Detector(toy_detector(), device=device)
    good, unit = to_device(PIXELS), to_device(PIXELS / 255)
    for run in (engine.run_pictures, detector):
        for images in ([good, unit], [unit.half()], to_device(np.stack([PIXELS, PIXELS / 255]))):
            with pytest.raises(InputError, match=REMEDY):
                run(images)
    detector(good)
    with pytest.raises(InputError, match=REMEDY):  # though it is like the last call's array
        detector(unit)
    results = engine.run_pictures([good, 0 * good]).tolist()
    np.testing.assert_array_equal(results, engine.run_pictures([PIXELS, 0 * PIXELS]))


@pytest.mark.gpu
def test_gpu_floats_can_be_captured():
    torch = pytest.importorskip("torch")
    engine = echo(interpolation="half_pixel").compile("cuda")
    image, graph = torch.zeros(PIXELS.shape, device="cuda"), torch.cuda.CUDAGraph()
    engine.run_pictures([image])
    with torch.cuda.graph(graph):
        result = engine.run_pictures([image])
    image.copy_(torch.from_numpy(PIXELS))
    graph.replay()
    np.testing.assert_array_equal(result.tolist(), engine.run_pictures([PIXELS]))
