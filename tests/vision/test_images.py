import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import popcnn
from popcnn import InputError
from popcnn.backends.host_images import resize_antialiased
from popcnn.graph.images import fitting_of
from popcnn.runtime.model import network_of
from popcnn.vision import read_picture
from popcnn.vision.folders import find_images
from popcnn.vision.images import upright_pixels

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])


def model_for(channels=3, height=4, width=6, resize=None):
    b = popcnn.Builder()
    return b.build(b.sign(b.input((channels, height, width)))).with_preprocessing(resize=resize)


@pytest.fixture
def read(tmp_path):
    def read(image, name="a.png", model=None, **options):
        image = image if isinstance(image, Image.Image) else Image.fromarray(image)
        image.save(tmp_path / name, **options)
        return read_picture(tmp_path / name, model or model_for())

    return read


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a.png", lambda image: image),
        ("a.bmp", lambda image: image),
        ("a.png", lambda image: image.convert("RGBA")),
        ("a.png", lambda image: image.quantize()),
        ("a.gif", lambda image: image.quantize()),
        ("a.tiff", lambda image: image.convert("CMYK")),
    ],
)
def test_colour_in_any_mode(read, name, convert):
    np.testing.assert_array_equal(read(convert(Image.fromarray(COLOUR)), name), COLOUR, strict=True)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
@pytest.mark.parametrize("grey", [GREY, GREY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_grey_at_any_depth(read, name, grey):
    np.testing.assert_array_equal(read(grey, name), np.dstack([GREY] * 3), strict=True)
    np.testing.assert_array_equal(read(grey, name, model_for(1)), GREY[..., None], strict=True)


def test_colour_for_a_grey_model_is_its_brightness(read):
    brightness = COLOUR @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(read(COLOUR, model=model_for(1))[..., 0], brightness, atol=0.51)


def test_transparent_parts_are_white_unless_the_model_takes_alpha(read):
    rgba = np.dstack([COLOUR, np.where(GREY < 100, 0, 255).astype(np.uint8)])
    np.testing.assert_array_equal(read(rgba), np.where(rgba[..., 3:], COLOUR, 255))
    np.testing.assert_array_equal(read(rgba, model=model_for(4)), rgba)
    assert read(Image.fromarray(GREY).convert("P"), transparency=0)[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_undone(read, name, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100} if name == "a.jpg" else {}
    pixels = read(np.rot90(GREY, turns), name, model_for(1), exif=exif, **options)
    np.testing.assert_allclose(pixels[..., 0].astype(int), GREY, atol=2)


def test_stretch_keeps_the_sides_and_crop_drops_them(read):
    wide = np.zeros((20, 80), np.uint8)
    wide[:, 20:60] = 200
    assert (read(wide, model=model_for(1, 8, 8, "crop")) == 200).all()
    stretched = read(wide, model=model_for(1, 8, 8, "stretch"))
    assert stretched[0, [0, 3, 4, 7], 0].tolist() == [0, 200, 200, 0]


@pytest.mark.parametrize(
    ("image", "name", "model", "message"),
    [
        (GREY.T, "a.png", model_for(), "a.png is 4x6 pixels.*takes 6x4.*--resize"),
        (GREY.astype(np.float32), "a.tiff", model_for(), "a.tiff.*8 or 16 bits"),
        (GREY, "a.eps", model_for(), "a.eps is not an image"),
        (GREY, "a.png", model_for(5), "5 channels"),
    ],
)
def test_what_does_not_suit_is_named(read, image, name, model, message):
    with pytest.raises(InputError, match=message):
        read(image, name, model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.tiff", "a.bmp", "a.webp", "a.ppm"])
def test_a_damaged_image_is_read_or_named(tmp_path, name):
    path, model, random = tmp_path / name, model_for(resize="stretch"), np.random.default_rng(0)
    Image.fromarray(COLOUR).save(path)
    content, refused = path.read_bytes(), 0
    for position in random.integers(len(content), size=40):
        flipped = bytearray(content)
        flipped[position] ^= 1 << random.integers(3)
        for damaged in (content[:position], flipped):
            path.write_bytes(damaged)
            try:
                assert read_picture(path, model).shape == (4, 6, 3)
            except InputError as error:
                assert name in str(error)
                refused += 1
    assert refused > 20


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch, pillows_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    (tmp_path / "a.ppm").write_bytes(b"P6 60000 60000 255 ")
    with pytest.raises(InputError, match=r"a\.ppm.* is past the limit of 178,956,970 pixels"):
        read_picture(tmp_path / "a.ppm", model_for())


def test_folders_are_searched_in_order_without_hidden_files(tmp_path):
    for name in ("b.JPG", "a.png", "notes.txt", "._a.png", "sub/c.jpeg", ".cache/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = [path.name for path in find_images(tmp_path, pytest.fail)]
    assert found == ["a.png", "b.JPG", "c.jpeg"]


def test_a_large_folder_is_sorted_on_disk_in_the_same_order(tmp_path, monkeypatch):
    names = ["B.png", "a.png", "z.png", "é.png", "\udcff.png", "\uffee.png", "😀.png", "a/a.png"]
    (tmp_path / "a").mkdir()
    for name in names[::-1]:
        (tmp_path / name).touch()
    for most in (100, 2):
        monkeypatch.setattr("popcnn.vision.folders._SORTED_IN_MEMORY", most)
        assert list(find_images(tmp_path, pytest.fail)) == [tmp_path / name for name in names]


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_file_is_resized_as_its_pixels_are(tmp_path, resize, channels):
    b = popcnn.Builder()
    model = b.build(b.relu(b.input((channels, 7, 9)))).with_preprocessing(resize=resize)
    pixels = np.random.default_rng(0).integers(0, 256, (31, 17, channels), np.uint8)
    Image.fromarray(pixels.squeeze()).save(tmp_path / "a.png")
    expected = resize_antialiased(pixels, fitting_of(network_of(model)))
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png", model), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_an_orientation_in_xmp_counts(tmp_path, suffix):
    xmp, text = '<x tiff:Orientation="6"/>', PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp)
    Image.new("RGB", (5, 3)).save(path := tmp_path / f"a.{suffix}", xmp=xmp.encode(), pnginfo=text)
    assert upright_pixels(path, 3).shape == (5, 3, 3)
