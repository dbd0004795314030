"""`--decoder gpu` against `--decoder pillow`, through a network that gives back its input."""

import csv
import ctypes
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import popcnn
from popcnn.backends.cuda.runtime import nvjpeg
from tests.backends.cuda.emulated_gpu import EmulatedNvjpeg, emulate_gpu
from tests.support import jpegs
from tests.support.detectors import toy_detector

# From Python 3.12 on. Only pytest shows it, and it would be among the errors.
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda one by one")]


@pytest.fixture(params=["emulated", *ON_GPU])
def device(request, monkeypatch):
    monkeypatch.setattr("popcnn.bulk.inputs._LARGEST_JPEG_BATCH", 5)
    if request.param == "emulated":
        emulate_gpu(monkeypatch)
    elif request.param != "cuda":
        monkeypatch.setattr(nvjpeg, "BACKENDS", nvjpeg.BACKENDS[1:])  # as without JPEG engines
    return request.param.split()[0]


@pytest.fixture
def both(popcnn_command, device):
    """Runs a command with each decoder. A `{}` in an argument becomes the decoder's name."""

    def run(command, *arguments):
        flags = (*arguments, f"--device={device}", "--threads=3", "--decoder={}")
        return [
            popcnn_command(command, "a.popcnn", *(flag.format(decoder) for flag in flags))
            for decoder in ("gpu", "pillow")
        ]

    return run


def save_echo(channels=3, resize="stretch", **settings):
    b = popcnn.Builder()
    model = b.build(b.affine(b.input((channels, 9, 14))))
    model.with_preprocessing(scale=1, resize=resize, **settings).save("a.popcnn")


def write(files, folder="photos"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path(folder, f"{name}.jpg").write_bytes(content)


def by_name(result, key="outputs"):
    rows = map(json.loads, result.out.splitlines())
    return {Path(row["path"]).stem: row[key] for row in rows}


@pytest.mark.parametrize(
    "settings",
    [
        {"resize": "crop", "bgr": True},
        {"resize": "crop", "interpolation": "bicubic", "crop_fraction": 0.8},
        {"resize": "letterbox", "channels": 1},
        {"interpolation": "half_pixel", "resize": "letterbox"},
    ],
)
def test_pixels_are_upright_and_close_to_pillows(both, device, settings):
    save_echo(**settings)
    others = {name: content for name, (content, _) in jpegs.for_pillow().items()}
    write(jpegs.for_a_gpu() | others)
    gpu, pillow = both("run", "photos", "--json")
    assert (gpu.status, pillow.status, pillow.err) == (0, 0, "")
    assert gpu.err == (
        "warning: Pillow decoded 7 image(s) in place of the GPU: 2 in CMYK or RGB, "
        "2 unusual or damaged, 1 not JPEG, 1 progressive, 1 too large\n"
    )
    found, expected = by_name(gpu), by_name(pillow)
    assert list(found) == list(expected)
    for name, pixels in found.items():
        errors = np.abs(np.subtract(pixels, expected[name]))
        most, mean = (0, 0) if name in others else (1, 0.4) if device == "emulated" else (12, 1.5)
        assert errors.max() <= most and errors.mean() <= mean, name


@pytest.mark.parametrize("device", ON_GPU, indirect=True)
def test_large_photos(both):
    save_echo()
    sizes = [(3000, 4000), (16, 2**14), (2**14, 16), (3001, 2003)]
    write({n: jpegs.encoded(jpegs.photo(*size, n), 6 - n) for n, size in enumerate(sizes)})
    gpu, pillow = both("run", "photos", "photos", "--json")
    found, expected = (np.array(list(by_name(result).values())) for result in (gpu, pillow))
    assert (gpu.status, gpu.err, len(found)) == (0, "", 4)
    assert np.abs(found - expected).max() <= 3


def test_a_corrupt_file_gets_the_same_row_and_spoils_no_other(both):
    save_echo()
    good = {f"{name}-neighbour": jpegs.encoded() for name in jpegs.corrupt()}
    write(good | jpegs.corrupt())
    gpu, pillow = both("run", "photos", "--output={}.csv")
    assert (gpu.status, gpu.err) == (1, pillow.err)
    found, expected = (
        list(csv.DictReader(Path(name).read_text().splitlines()))
        for name in ("gpu.csv", "pillow.csv")
    )
    assert [row["error"] for row in found] == [row["error"] for row in expected]
    assert {Path(row["path"]).stem for row in found if row["error"]} == set(jpegs.corrupt())
    assert len({row["outputs"] for row in found if not row["error"]}) == 1


def test_a_result_does_not_depend_on_its_batch(both, monkeypatch):
    save_echo()
    sizes = [(1, 1), (2, 3), (8, 8), (17, 300), (333, 9), (200, 200)]
    write(files := {str(n): jpegs.encoded(jpegs.photo(*size)) for n, size in enumerate(sizes)})
    together = by_name(both("run", "photos", "--json")[0])
    monkeypatch.setattr("popcnn.bulk.inputs.BATCH_BYTES", 1)
    backwards = [f"photos/{name}.jpg" for name in reversed(files)]
    alone = by_name(both("run", *backwards, "--json")[0])
    assert [name for name in files if alone[name] != together[name]] == []


def test_a_scan_that_lacks_a_piece_holds_no_other_images_pixels(both):
    """nvJPEG would give no error, and leave the rest of the image as an earlier one had it."""
    save_echo()
    whole, restarts = (jpegs.encoded(jpegs.photo(200, 200), restart_marker_rows=n) for n in (0, 1))
    marker = restarts.index(b"\xff\xd3")
    damaged = {
        "2-short": whole[:1500] + whole[-2:],
        "3-hole": whole[:1500] + whole[3000:],
        "4-short-interval": restarts[: marker - 200] + restarts[marker:],
    }
    earlier = {f"1-{n}": jpegs.encoded(jpegs.photo(200, 200, n + 1)) for n in range(6)}
    write(earlier | damaged)
    gpu, pillow = both("run", "photos", "--json")
    assert gpu.err.endswith("3 image(s) in place of the GPU: 3 unusual or damaged\n")
    assert [name for name in damaged if by_name(gpu)[name] != by_name(pillow)[name]] == []


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_file_that_nvjpeg_refuses_goes_to_pillow(both):
    save_echo()
    widths = [20, EmulatedNvjpeg.REFUSED_WIDTH, 21] * 3
    write({n: jpegs.encoded(jpegs.photo(9, width, n)) for n, width in enumerate(widths)})
    gpu, pillow = both("run", "photos", "--json")
    found, expected = (np.array(list(by_name(result).values())) for result in (gpu, pillow))
    assert np.abs(found - expected).max() <= 1
    np.testing.assert_array_equal(found[1::3], expected[1::3])
    assert gpu.err.endswith("3 image(s) in place of the GPU: 3 refused by nvJPEG\n")


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_workers_files_reach_the_check_in_one_copy(both, monkeypatch):
    spy = Mock(wraps=ctypes)
    monkeypatch.setattr(nvjpeg, "ctypes", spy)
    save_echo()
    write({n: jpegs.encoded(jpegs.photo(20 + n, 30, n)) for n in range(15)})
    gpu, _ = both("run", "photos", "--json")
    assert (gpu.status, gpu.err, spy.memmove.call_count) == (0, "", 3)


@pytest.mark.parametrize("interpolation", ["half_pixel", "antialiased"])
def test_a_detector_finds_and_draws_upright_boxes(both, device, interpolation):
    toy_detector("letterbox", interpolation).save("a.popcnn")
    turned = {f"turned-{n}": jpegs.encoded(jpegs.photo(seed=n), n) for n in (1, 6)}
    write(turned | {"png": jpegs.encoded(format="PNG")})
    gpu, pillow = both("run", "photos", "--json", "--threshold=0.7", "--draw={}")
    assert by_name(gpu, "width") == by_name(pillow, "width")
    found, expected = by_name(gpu, "detections"), by_name(pillow, "detections")
    assert found["png"] == expected["png"] != []
    for name in found:
        best, wanted = (max((x["score"] for x in y[name]), default=0.7) for y in (found, expected))
        assert best == pytest.approx(wanted, abs=0.03), name
    if (device, interpolation) == ("emulated", "half_pixel"):
        assert found == expected
        assert Path("gpu/turned-6.jpg").read_bytes() == Path("pillow/turned-6.jpg").read_bytes()


def test_eval_counts_the_same(both):
    b = popcnn.Builder()
    means = b.dense(b.input((3, 4, 4)), np.repeat(np.eye(3), 16, axis=1))
    b.build(means).with_preprocessing(resize="crop").save("a.popcnn")
    for number, colour in enumerate(["red", "lime", "blue"]):
        (image := jpegs.photo()).paste(colour, (0, 0, 50, 40))
        files = {n: jpegs.encoded(image, n, progressive=n == 3) for n in range(1, 5)}
        write(files | {"0": jpegs.corrupt()["cut-in-the-scan"]}, f"set/{number}")
    gpu, pillow = both("eval", "--data=set", "--json")
    assert json.loads(gpu.out)["confusion"] == (4 * np.eye(3)).tolist()
    assert (gpu.status, gpu.out) == (1, pillow.out)
    warning = "warning: Pillow decoded 3 image(s) in place of the GPU: 3 progressive\n"
    assert gpu.err == pillow.err + warning


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_run_resumes_only_with_its_own_decoder(both):
    save_echo()
    write({"a": jpegs.encoded()})
    gpu, pillow = both("run", "photos", "--output=a.csv", "--resume")
    assert (gpu.status, pillow.status, "--decoder changed" in pillow.err) == (0, 1, True)


def test_what_the_gpu_decoder_lacks_is_named(run, monkeypatch):
    def fail(name):
        raise nvjpeg.pathfinder.DynamicLibNotFoundError(name)

    result = run("photos", "--decoder=GPU", "--output=a.csv")
    assert (result.status, "--decoder gpu needs an NVIDIA GPU" in result.err) == (2, True)
    assert not list(Path().glob("a.csv*"))
    monkeypatch.setattr(nvjpeg.pathfinder, "load_nvidia_dynamic_lib", fail)
    with pytest.raises(popcnn.DeviceError, match="Install popcnn's nvjpeg extra"):
        nvjpeg.load_nvjpeg.__wrapped__()
