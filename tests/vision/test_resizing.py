"""`Engine.run_pictures`, seen through a network that gives back its input."""

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn import InputError, ModelError
from popcnn.vision import read_picture
from popcnn.vision.images import pillow_image
from tests.support.detectors import random_image

HEIGHT, WIDTH = 12, 22
SIZES = [(HEIGHT, WIDTH), (1, 1), (5, 7), (31, 40), (50, 3), (2, 90), (12, 23)]
FLOATS = random_image(9, 13).astype(np.float32)


def echo(channels=3, mean=0, scale=1, resize="stretch", **settings):
    b = popcnn.Builder()
    model = b.build(b.affine(b.input((channels, HEIGHT, WIDTH))))
    return model.with_preprocessing(mean=mean, scale=scale, resize=resize, **settings)


def fitted(image, **settings):
    """(H, W, C), from the reference."""
    return echo(**settings).compile("reference").run_pictures([image])[0].transpose(1, 2, 0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("interpolation", ["half_pixel", "align_corners"])
def test_the_reference_resizes_as_pytorch(size, interpolation):
    torch = pytest.importorskip("torch")
    image = random_image(*size)
    expected = torch.nn.functional.interpolate(
        torch.from_numpy(image).permute(2, 0, 1)[None].double(),
        (HEIGHT, WIDTH),
        mode="bilinear",
        align_corners=interpolation == "align_corners",
    )[0].permute(1, 2, 0)
    np.testing.assert_allclose(fitted(image, interpolation=interpolation), expected, atol=5e-3)


@pytest.mark.parametrize("size", SIZES)
def test_the_reference_resizes_as_opencv(size):
    cv2 = pytest.importorskip("cv2")
    image = random_image(*size).astype(np.float32)
    expected = cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_LINEAR)
    np.testing.assert_allclose(fitted(image, interpolation="half_pixel"), expected, atol=5e-3)


@pytest.mark.parametrize("size", SIZES)
def test_asymmetric_starts_at_the_corner_and_fades_to_zero(size):
    torch = pytest.importorskip("torch")
    image = random_image(*size)
    down, across = np.meshgrid(np.arange(HEIGHT) / HEIGHT, np.arange(WIDTH) / WIDTH, indexing="ij")
    grid = np.dstack([2 * across + 1 / size[1], 2 * down + 1 / size[0]]) - 1
    expected = torch.nn.functional.grid_sample(
        torch.from_numpy(image).permute(2, 0, 1)[None].double(),
        torch.from_numpy(grid)[None],
        align_corners=False,
    )[0].permute(1, 2, 0)
    np.testing.assert_allclose(fitted(image, interpolation="asymmetric"), expected, atol=5e-3)


@pytest.mark.parametrize(
    ("interpolation", "grey"), [("align_corners", 127.5), ("antialiased", 128)]
)
def test_a_letterbox_has_grey_bars_and_a_crop_keeps_the_centre(interpolation, grey):
    tall, wide = random_image(HEIGHT, 5), random_image(HEIGHT, WIDTH + 6)
    boxed = fitted(tall, resize="letterbox", interpolation=interpolation)
    np.testing.assert_array_equal(boxed[:, 8:13], tall)
    assert (np.delete(boxed, range(8, 13), axis=1) == grey).all()
    cropped = fitted(wide, resize="crop", interpolation=interpolation)
    np.testing.assert_array_equal(cropped, wide[:, 3:-3])


@pytest.mark.parametrize(
    "settings",
    [
        {"interpolation": "half_pixel", "resize": "crop", "mean": [1, 20, 99.5], "bgr": True},
        {"interpolation": "asymmetric", "resize": "letterbox", "scale": [0.1, -0.2, 0.3]},
        {"interpolation": "align_corners", "resize": "darknet_crop"},
        {"interpolation": "half_pixel", "resize": "crop", "crop_fraction": 0.8},
        {"interpolation": "align_corners", "channels": 1, "scale": 1 / 255},
        {"interpolation": "half_pixel", "channels": 4, "mean": [1, 2, 3, 4]},
    ],
)
def test_every_device_agrees_with_the_reference_to_the_bit(device, settings):
    model, channels = echo(**settings), settings.get("channels", 3)
    engine, reference = model.compile(device), model.compile("reference")
    images = [random_image(*size, channels) for size in SIZES]
    stack = np.stack([random_image(9, 31, channels, seed) for seed in range(3)])
    mixed = [image * 0.9 for image in images] + images * 4  # more than one GPU launch holds
    for batch, bgr in (
        (mixed, False),
        (images, True),
        (stack, False),
        (stack / 2, True),
        ([], 0),
    ):
        expected = reference.run_pictures(batch, bgr=bgr)
        np.testing.assert_array_equal(engine.run_pictures(batch, bgr=bgr), expected, strict=True)


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_antialiased_floats_are_not_rounded(resize):
    image = random_image(31, 40)
    faint = fitted(image / 128, resize=resize)
    is_image = faint != 127.5
    rounded = fitted(image, resize=resize)
    np.testing.assert_allclose(128 * faint[is_image], rounded[is_image], atol=1.01)


def test_gpu_images_give_gpu_outputs(device, to_device):
    engine = echo(interpolation="half_pixel", resize="letterbox").compile(device)
    images = [random_image(*size) for size in SIZES]
    y = engine.run_pictures([to_device(image) for image in images])
    assert y.is_cuda
    np.testing.assert_array_equal(y.tolist(), engine.run_pictures(images))
    assert len(engine.run_pictures(to_device(images[0][None])[:0])) == 0


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_a_gpu_antialiases_as_pillow(device, to_device, resize):
    engine = echo(resize=resize, bgr=True).compile(device)
    random = np.random.default_rng(0)
    sizes = [*SIZES, (24, 44), (427, 640), *random.integers(1, 90, (20, 2)).tolist()]
    for scale, tolerance in ((1, 1), (0.9, 5e-3)):
        images = [random_image(*size) * scale for size in sizes]
        y = engine.run_pictures([to_device(image) for image in images])
        errors = y.tolist() - engine.run_pictures(images)
        assert np.abs(errors).max() <= tolerance
        assert abs(errors.mean()) < 0.05 and not errors[0].any()


def test_a_gpu_has_pillows_bicubic_and_crops_once(device, to_device):
    model = echo(resize="crop", interpolation="bicubic", crop_fraction=0.8)
    engine, random = model.compile(device), np.random.default_rng(0)
    sizes = [*SIZES, (427, 640), *random.integers(1, 90, (12, 2)).tolist()]
    # Black and white overshoot the most.
    images = [random_image(*size) // 128 * np.uint8(255) for size in sizes]
    for batch, most in ((images, 2), ([image * 0.9 + 2 for image in images], 0.02)):
        expected = model.compile("reference").run_pictures(batch)
        np.testing.assert_array_equal(engine.run_pictures(batch), expected)
        errors = np.abs(engine.run_pictures([to_device(x) for x in batch]).tolist() - expected)
        assert errors.max() <= most and errors.mean() < 0.05


def test_a_thin_strip_is_cropped_without_being_resized_whole():
    settings = {"resize": "crop", "interpolation": "bicubic", "crop_fraction": 0.5}
    centre = random_image(2, 40)
    strip = np.pad(centre, ((0, 0), (20_000, 20_000), (0, 0)))
    np.testing.assert_allclose(fitted(strip, **settings), fitted(centre, **settings), atol=2)
    white = np.full((2**20, 1, 3), 255, np.uint8)  # whole, it would take 8 GB
    assert (fitted(white, **settings) == 255).all()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_crop_fraction_crops_an_image_of_the_inputs_size_once(channels):
    image = random_image(HEIGHT, WIDTH, channels)
    settings = {"channels": channels, "interpolation": "bicubic", "crop_fraction": 0.5}
    planes = [Image.fromarray(plane) for plane in np.moveaxis(image, -1, 0)]
    doubled = np.dstack(
        [x.resize((2 * WIDTH, 2 * HEIGHT), Image.Resampling.BICUBIC) for x in planes]
    )
    expected = doubled[6:18, 11:33]
    np.testing.assert_array_equal(fitted(image, **settings), expected)
    np.testing.assert_array_equal(read_picture(pillow_image(image), echo(**settings)), expected)
    is_plain = (expected > 0) & (expected < 255)
    assert np.median(np.abs(fitted(image / 1, **settings) - expected)[is_plain]) < 0.5


@pytest.mark.parametrize("interpolation", ["antialiased", "half_pixel"])
@pytest.mark.parametrize("network_is_bgr", [False, True])
@pytest.mark.parametrize("image_is_bgr", [False, True])
def test_means_are_in_rgb_order_whoever_has_bgr(interpolation, network_is_bgr, image_is_bgr):
    rgb = random_image(HEIGHT, WIDTH)
    engine = echo(mean=[1, 2, 3], interpolation=interpolation, bgr=network_is_bgr).compile("cpu")
    expected = (rgb - np.array([1, 2, 3])).transpose(2, 0, 1)[:: -1 if network_is_bgr else 1]
    given = rgb[..., ::-1] if image_is_bgr else rgb
    np.testing.assert_array_equal(engine.run_pictures([given], bgr=image_is_bgr)[0], expected)
    np.testing.assert_array_equal(engine(rgb[None])[0], expected)


def test_convolutions_of_a_bgr_network_take_rgb_pixels(tmp_path):
    random, b = np.random.default_rng(0), popcnn.Builder()
    x, filters = b.input((3, 4, 5)), random.integers(-3, 3, (3, 3, 2, 2))
    layers = [b.binary_conv(x, filters), b.conv(x, filters), b.depthwise_conv(x, filters[0])]
    model = b.build(*layers, b.binary_dense(x, random.normal(size=(2, 60))))
    model.with_preprocessing(scale=1, bgr=True).save(tmp_path / "bgr.popcnn")
    engine, rgb = popcnn.load(tmp_path / "bgr.popcnn").compile("cpu"), random_image(4, 5)[None]
    expected = engine(rgb[..., ::-1].transpose(0, 3, 1, 2) / 1.0)
    for output, wanted in zip(engine(rgb), expected, strict=True):
        np.testing.assert_array_equal(output, wanted)


@pytest.mark.parametrize("interpolation", ["antialiased", "align_corners"])
def test_read_picture_rounds_the_models_own_resize(tmp_path, interpolation):
    image = random_image(31, 40)
    Image.fromarray(image).save(tmp_path / "a.png")
    pixels = read_picture(tmp_path / "a.png", echo(interpolation=interpolation))
    expected = np.rint(fitted(image, interpolation=interpolation)).astype(np.uint8)
    np.testing.assert_array_equal(pixels, expected, strict=True)


def test_what_does_not_suit_is_named():
    with pytest.raises(ModelError, match=r"interpolation is one of .* not 'cubic'"):
        echo(interpolation="cubic")
    with pytest.raises(ModelError, match="darknet_crop is bilinear"):
        echo(resize="darknet_crop")
    for fraction in (0, 87.5, float("nan")):
        with pytest.raises(ModelError, match=r"crop.fraction"):
            echo(crop_fraction=fraction)
    with pytest.raises(ModelError, match="needs the resize crop or stretch, not letterbox"):
        echo(resize="letterbox", crop_fraction=0.9)
    with pytest.raises(ModelError, match="bgr needs a model with 3 input channels"):
        echo(1, bgr=True)
    with pytest.raises(InputError, match="Put a single image in a list"):
        echo().compile("reference").run_pictures(random_image())


@pytest.mark.parametrize("channels", [2, 4])
def test_the_last_channel_does_not_weight_the_others(tmp_path, channels):
    pixels = random_image(48, 48, channels)
    pixels[:, :24, -1] = 0
    planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0)]
    expected = np.dstack([x.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR) for x in planes])
    np.testing.assert_array_equal(fitted(pixels, channels=channels), expected)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png", echo(channels)), expected)


@pytest.mark.parametrize("interpolation", ["antialiased", "half_pixel"])
def test_dark_images_from_0_to_255_are_taken(interpolation):
    engine = echo(interpolation=interpolation).compile("reference")
    mask, star = (FLOATS > 128).astype(np.float32), np.full_like(FLOATS, 0.5)
    star[0, 0, 1] = 1.5
    black, masked, starred = engine.run_pictures(np.stack([0 * mask, mask, star]))
    assert not black.any()
    np.testing.assert_allclose(masked * 255, engine.run_pictures([mask * 255])[0], atol=1e-3)
    np.testing.assert_allclose(starred[0], 0.5)


def test_gpu_floats_from_0_to_1_are_refused(device, to_device):
    engine = echo(interpolation="half_pixel").compile(device)
    good, unit = to_device(FLOATS), to_device(FLOATS / 255)
    for images in ([good, unit], [unit.half()], to_device(np.stack([FLOATS, FLOATS / 255]))):
        with pytest.raises(InputError, match="Multiply it by 255"):
            engine.run_pictures(images)
    results = engine.run_pictures([good, 0 * good]).tolist()
    np.testing.assert_array_equal(results, engine.run_pictures([FLOATS, 0 * FLOATS]))


@pytest.mark.gpu
def test_gpu_floats_can_be_captured():
    torch = pytest.importorskip("torch")
    engine = echo(interpolation="half_pixel").compile("cuda")
    image, graph = torch.zeros(FLOATS.shape, device="cuda"), torch.cuda.CUDAGraph()
    engine.run_pictures([image])
    with torch.cuda.graph(graph):
        result = engine.run_pictures([image])
    image.copy_(torch.from_numpy(FLOATS))
    graph.replay()
    np.testing.assert_array_equal(result.tolist(), engine.run_pictures([FLOATS]))
