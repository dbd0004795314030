import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import popcnn
from popcnn import InputError
from popcnn.backends.host_images import resize_antialiased
from popcnn.graph.images import fitting_of
from popcnn.runtime.model import network_of
from popcnn.vision import image_formats, read_picture
from popcnn.vision.folders import find_images
from popcnn.vision.images import upright_pixels

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])
RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)  # every value of a byte
COLOUR_RAMP = np.dstack([RAMP, 255 - RAMP, RAMP // 2])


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


def test_a_jpegs_exif_rotation_is_undone(read):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = read(np.rot90(GREY), "a.jpg", model_for(1), exif=exif, quality=100)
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


def write_tiff(path, samples, bits, photometric=1, sample_format=1):
    """Grey, little-endian and uncompressed, in one strip."""
    height, width = samples.shape
    if bits % 8:
        places = samples[..., None] >> np.arange(bits)[::-1] & 1
        data = np.packbits(places.reshape(height, -1).astype(np.uint8), axis=1).tobytes()
    else:
        data = samples.astype(f"<{'uif'[sample_format - 1]}{bits // 8}").tobytes()
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: photometric, 273: 8}
    tags |= {277: 1, 278: height, 279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)
    return path


def grey_of(source):
    return upright_pixels(source, 1)[..., 0].astype(int)


@pytest.mark.parametrize("suffix", ["jp2", "J2K", "tga", "pcx", "sgi", "dds", "mpo", "HEIC"])
def test_what_pillow_reads_is_found_and_read(tmp_path, suffix):
    path, image, options = tmp_path / f"a.{suffix}", Image.fromarray(COLOUR_RAMP), {}
    if suffix == "HEIC":
        pytest.importorskip("pillow_heif").from_pillow(image).save(path, quality=-1, chroma=444)
    else:
        if suffix == "mpo":
            options = {"save_all": True, "append_images": [ImageOps.invert(image)]}
        image.save(path, quality=100, subsampling=0, **options)
    assert list(find_images(tmp_path, pytest.fail)) == [path]
    tolerance = 4 if suffix in ("mpo", "HEIC") else 0
    np.testing.assert_allclose(upright_pixels(path, 3).astype(int), COLOUR_RAMP, atol=tolerance)


def test_a_heic_is_turned_once(tmp_path):
    heif, exif = pytest.importorskip("pillow_heif"), Image.Exif()
    heif.register_heif_opener()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / "a.heic", quality=-1, exif=exif.tobytes())
    np.testing.assert_allclose(grey_of(tmp_path / "a.heic"), RAMP, atol=2)


@pytest.fixture
def without_heif(monkeypatch):
    Image.init()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "OPEN", {k: v for k, v in Image.OPEN.items() if k != "HEIF"})
    for name in ("readable_formats", "_formats_by_suffix", "_image_suffixes"):
        monkeypatch.setattr(
            image_formats, name, getattr(image_formats, name).__wrapped__
        )  # uncached


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_a_heic_without_the_extra_is_found_and_names_it(tmp_path, without_heif, name):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(12))
    assert list(find_images(tmp_path, pytest.fail)) == [tmp_path / name]
    with pytest.raises(InputError, match=f"{name} is a HEIC image.*heic extra.*pip install"):
        upright_pixels(tmp_path / name, 3)


@pytest.mark.parametrize("name", ["a.svg", "a.JXL", "a.eps", "a.exr", "a.dcm", "a.NEF", "a.dng"])
def test_another_image_is_found_and_refused_with_the_remedy(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(b"<content/>")
    if name in ("a.NEF", "a.dng"):  # a thumbnail, as such files begin
        Image.fromarray(COLOUR_RAMP).save(path, "TIFF")
    assert list(find_images(tmp_path, pytest.fail)) == [path]
    with pytest.raises(InputError, match=f"{name} .*(Convert|Export) it .*JPEG"):
        upright_pixels(path, 3)


def test_other_files_are_not_images(tmp_path):
    for suffix in ("h5", "hdf", "pdf", "ps", "mpg", "npy", "grib", "bufr", "pcd", "fit", "txt"):
        (tmp_path / f"a.{suffix}").write_text("VERSION .7\n")
    Image.fromarray(RAMP).convert("1").save(tmp_path / "a.msp")
    assert list(find_images(tmp_path, pytest.fail)) == [tmp_path / "a.msp"]
    assert not {"EPS", "IPTC", "HDF5", "WMF", "MPEG"} & set(image_formats.readable_formats())


@pytest.mark.parametrize(
    ("bits", "photometric"), [(bits, x) for bits in (1, 2, 4, 8, 16) for x in (0, 1)] + [(12, 1)]
)
def test_a_grey_tiff_of_any_depth_and_polarity(tmp_path, bits, photometric):
    white = 2**bits - 1
    samples = np.random.default_rng(bits).integers(0, white + 1, (5, 7))
    stored = samples if photometric else white - samples
    path = write_tiff(tmp_path / "a.tif", stored, bits, photometric)
    with Image.open(path) as opened:
        for source in (path, opened):
            np.testing.assert_allclose(grey_of(source), samples * 255 / white, atol=1)


@pytest.mark.parametrize(
    ("bits", "sample_format", "kind"),
    [(8, 2, "signed 8-bit"), (16, 2, "signed 16-bit"), (32, 1, "32-bit"), (32, 3, "32-bit float")],
)
def test_samples_with_no_fixed_white_are_refused(tmp_path, bits, sample_format, kind):
    path = write_tiff(tmp_path / "a.tif", RAMP // 2, bits, sample_format=sample_format)
    with pytest.raises(InputError, match=rf"a\.tif: its {kind} samples.*8 or 16 bits"):
        upright_pixels(path, 1)


def test_a_pillow_image_of_integers_is_not_taken_for_black():
    np.testing.assert_array_equal(grey_of(Image.fromarray(RAMP.astype(np.int32) * 257)), RAMP)
    with pytest.raises(InputError, match="32-bit"):
        grey_of(Image.fromarray(RAMP.astype(np.int32)))


@pytest.mark.parametrize("white", [100, 1023, 4095, 65535])
def test_a_pgm_names_its_own_white(tmp_path, white):
    samples = RAMP.astype(int) * white // 255
    data = samples.astype(">u2" if white > 255 else "u1").tobytes()
    (tmp_path / "a.pgm").write_bytes(b"P5 32 8 %d\n" % white + data)
    np.testing.assert_allclose(grey_of(tmp_path / "a.pgm"), samples * 255 / white, atol=1)


def test_16_bits_in_jpeg_2000_and_in_a_png_with_a_transparent_value(tmp_path):
    image = Image.fromarray(RAMP.astype(np.uint16) * 257)
    image.save(tmp_path / "a.jp2")
    image.save(tmp_path / "a.png", transparency=257)
    np.testing.assert_array_equal(grey_of(tmp_path / "a.jp2"), RAMP)
    np.testing.assert_array_equal(grey_of(tmp_path / "a.png"), np.where(RAMP == 1, 255, RAMP))


def test_a_12_bit_jpeg_2000_has_its_own_white(tmp_path):
    # Samples are coded as offsets from mid-grey, so only the header's depth has to change.
    offsets = RAMP.astype(int) * 16 - 2**11
    Image.fromarray((2**15 + offsets).astype(np.uint16)).save(path := tmp_path / "a.j2k")
    content = bytearray(path.read_bytes())
    content[42] = 12 - 1
    path.write_bytes(content)
    np.testing.assert_array_equal(grey_of(path), RAMP)


def test_a_channel_that_pillow_drops_is_not_replaced(tmp_path):
    Image.fromarray(COLOUR_RAMP).convert("RGBX").save(tmp_path / "a.tif")
    np.testing.assert_array_equal(upright_pixels(tmp_path / "a.tif", 3), COLOUR_RAMP)
    with pytest.raises(InputError, match=r"a\.tif: the model takes 4 channels"):
        upright_pixels(tmp_path / "a.tif", 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("junk", [b"not a directory of tags", b"II*\0\xff\xff\xff\x7f", b"MM"])
def test_junk_exif_is_ignored(tmp_path, suffix, junk):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(COLOUR_RAMP).save(path, exif=b"Exif\0\0" + junk, dpi=(72, 72))
    with Image.open(path) as opened:
        for source in (path, opened):
            np.testing.assert_array_equal(upright_pixels(source, 3), np.asarray(opened))


def test_an_orientation_counts_beside_a_tag_of_the_wrong_type(tmp_path):
    entries = struct.pack("<HHIHxxHHI4s", 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(grey_of(tmp_path / "a.png"), RAMP)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_as_pillow_undoes_it(tmp_path, suffix, orientation):
    image, path = Image.fromarray(COLOUR_RAMP), tmp_path / f"a.{suffix}"
    image.getexif()[0x0112] = orientation
    image.save(path, exif=image.getexif())
    with path.open("rb") as file:
        for source in (path, image, Image.open(file)):
            np.testing.assert_array_equal(upright_pixels(source, 3), ImageOps.exif_transpose(image))
