import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from popcnn import InputError
from popcnn.vision import image_formats
from popcnn.vision.folders import find_images
from popcnn.vision.images import upright_pixels

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])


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
    path, image, options = tmp_path / f"a.{suffix}", Image.fromarray(COLOUR), {}
    if suffix == "HEIC":
        pytest.importorskip("pillow_heif").from_pillow(image).save(path, quality=-1, chroma=444)
    else:
        if suffix == "mpo":
            options = {"save_all": True, "append_images": [ImageOps.invert(image)]}
        image.save(path, quality=100, subsampling=0, **options)
    assert list(find_images(tmp_path, pytest.fail)) == [path]
    tolerance = 4 if suffix in ("mpo", "HEIC") else 0
    np.testing.assert_allclose(upright_pixels(path, 3).astype(int), COLOUR, atol=tolerance)


def test_a_heic_is_turned_once(tmp_path):
    heif, exif = pytest.importorskip("pillow_heif"), Image.Exif()
    heif.register_heif_opener()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.heic", quality=-1, exif=exif.tobytes())
    np.testing.assert_allclose(grey_of(tmp_path / "a.heic"), GREY, atol=2)


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_a_heic_without_the_extra_names_it(tmp_path, monkeypatch, name):
    others = tuple(x for x in image_formats.readable_formats() if x != "HEIF")
    image_formats.image_formats()  # so that it is not cached from the shorter list
    monkeypatch.setattr(image_formats, "readable_formats", lambda: others)
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(12))
    with pytest.raises(InputError, match=f"{name} is a HEIC image.*heic extra.*pip install"):
        upright_pixels(tmp_path / name, 3)


def test_a_heic_is_found_without_the_extra():
    code = (
        "import sys; sys.modules['pillow_heif'] = None\n"
        "from popcnn.vision.image_formats import is_image, readable_formats\n"
        "assert is_image('a.HEIC') and 'HEIF' not in readable_formats()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["a.svg", "a.JXL", "a.eps", "a.exr", "a.dcm", "a.NEF", "a.dng"])
def test_another_image_is_found_and_refused_with_the_remedy(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(b"<content/>")
    if name in ("a.NEF", "a.dng"):  # a thumbnail, as such files begin
        Image.fromarray(COLOUR).save(path, "TIFF")
    assert list(find_images(tmp_path, pytest.fail)) == [path]
    with pytest.raises(InputError, match=f"{name} .*(Convert|Export) it .*JPEG"):
        upright_pixels(path, 3)


def test_other_files_are_not_images(tmp_path):
    for suffix in ("h5", "hdf", "pdf", "ps", "mpg", "npy", "grib", "bufr", "pcd", "fit", "txt"):
        (tmp_path / f"a.{suffix}").write_text("VERSION .7\n")
    Image.fromarray(GREY).convert("1").save(tmp_path / "a.msp")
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
    path = write_tiff(tmp_path / "a.tif", GREY // 2, bits, sample_format=sample_format)
    with pytest.raises(InputError, match=rf"a\.tif: its {kind} samples.*8 or 16 bits"):
        upright_pixels(path, 1)


def test_a_pillow_image_of_integers_is_not_taken_for_black():
    np.testing.assert_array_equal(grey_of(Image.fromarray(GREY.astype(np.int32) * 257)), GREY)
    with pytest.raises(InputError, match="32-bit"):
        grey_of(Image.fromarray(GREY.astype(np.int32)))


@pytest.mark.parametrize("white", [100, 1023, 4095, 65535])
def test_a_pgm_names_its_own_white(tmp_path, white):
    samples = GREY.astype(int) * white // 255
    data = samples.astype(">u2" if white > 255 else "u1").tobytes()
    (tmp_path / "a.pgm").write_bytes(b"P5 32 8 %d\n" % white + data)
    np.testing.assert_allclose(grey_of(tmp_path / "a.pgm"), samples * 255 / white, atol=1)


def test_16_bits_in_jpeg_2000_and_in_a_png_with_a_transparent_value(tmp_path):
    image = Image.fromarray(GREY.astype(np.uint16) * 257)
    image.save(tmp_path / "a.jp2")
    image.save(tmp_path / "a.png", transparency=257)
    np.testing.assert_array_equal(grey_of(tmp_path / "a.jp2"), GREY)
    np.testing.assert_array_equal(grey_of(tmp_path / "a.png"), np.where(GREY == 1, 255, GREY))


def test_a_12_bit_jpeg_2000_has_its_own_white(tmp_path):
    # Samples are coded as offsets from mid-grey, so only the header's depth has to change.
    offsets = GREY.astype(int) * 16 - 2**11
    Image.fromarray((2**15 + offsets).astype(np.uint16)).save(path := tmp_path / "a.j2k")
    content = bytearray(path.read_bytes())
    content[42] = 12 - 1
    path.write_bytes(content)
    np.testing.assert_array_equal(grey_of(path), GREY)


def test_a_channel_that_pillow_drops_is_not_replaced(tmp_path):
    Image.fromarray(COLOUR).convert("RGBX").save(tmp_path / "a.tif")
    np.testing.assert_array_equal(upright_pixels(tmp_path / "a.tif", 3), COLOUR)
    with pytest.raises(InputError, match=r"a\.tif: the model takes 4 channels"):
        upright_pixels(tmp_path / "a.tif", 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("junk", [b"not a directory of tags", b"II*\0\xff\xff\xff\x7f", b"MM"])
def test_junk_exif_is_ignored(tmp_path, suffix, junk):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(COLOUR).save(path, exif=b"Exif\0\0" + junk, dpi=(72, 72))
    with Image.open(path) as opened:
        for source in (path, opened):
            np.testing.assert_array_equal(upright_pixels(source, 3), np.asarray(opened))


def test_an_orientation_counts_beside_a_tag_of_the_wrong_type(tmp_path):
    entries = struct.pack("<HHIHxxHHI4s", 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(grey_of(tmp_path / "a.png"), GREY)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_as_pillow_undoes_it(tmp_path, suffix, orientation):
    image, path = Image.fromarray(COLOUR), tmp_path / f"a.{suffix}"
    image.getexif()[0x0112] = orientation
    image.save(path, exif=image.getexif())
    with path.open("rb") as file:
        for source in (path, image, Image.open(file)):
            np.testing.assert_array_equal(upright_pixels(source, 3), ImageOps.exif_transpose(image))
