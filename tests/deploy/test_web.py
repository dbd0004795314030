"""WebAssembly modules in Node, and the example's page in Chromium."""

import functools
import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import popcnn
from popcnn.backends.cpu.export import wasm_module
from popcnn.demo.samples import MODEL, read_samples
from popcnn.errors import InputError
from popcnn.vision import Classifier, Detections, Detector
from popcnn.vision.images import read_picture
from tests.deploy.machines import HERE, require_tools
from tests.support import HAND_MADE
from tests.support.detectors import assert_same_boxes, random_image, rows_of, toy_detector

EXAMPLE = Path(__file__).parents[2] / "examples" / "web"
CHROMIUM = (
    *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
SCRIPT = """
import {{ readFileSync }} from "node:fs";
import {{ fit }} from "{0}/fit.mjs";
import {{ load }} from "{0}/popcnn.mjs";
const given = JSON.parse(readFileSync("given.json")), model = await load(readFileSync("net.wasm"));
console.log(JSON.stringify({1}, (_, x) => (ArrayBuffer.isView(x) ? [...x] : x)));
"""


def in_node(model, folder, expression, given=None):
    require_tools("node")
    assert model.export(folder / "net.wasm").header is None
    (folder / "given.json").write_text(json.dumps(given))
    (folder / "main.mjs").write_text(SCRIPT.format(EXAMPLE.as_uri(), expression))
    return json.loads(subprocess.check_output(["node", "main.mjs"], cwd=folder))


def test_a_module_runs_with_no_linker(tmp_path):
    case = HAND_MADE["several_inputs_and_outputs"]()
    inputs = case.inputs(1)[-1]
    given = [x.ravel().tolist() for x in inputs]
    outputs = in_node(case.model, tmp_path, "model.run(...given)", given)
    assert outputs == [y.ravel().tolist() for y in case.model.compile("reference")(*inputs)]


def test_a_module_without_weights_stores_part_of_a_large_map(tmp_path):
    """That store counts from before its array, which here would be from below address 0."""
    b, x = popcnn.Builder(), np.arange(64 * 40 * 40, dtype=np.float32).reshape(1, 64, 40, 40) - 9e4
    model = b.build(b.slice(b.relu(b.input(x.shape[1:])), 32, 64))
    (output,) = in_node(model, tmp_path, "model.run(given)", x.ravel().tolist())
    assert output == np.maximum(x[:, 32:], 0).ravel().tolist()


def test_a_module_detects(tmp_path):
    model, image = toy_detector(), random_image(8, 12, 3)
    boxes = in_node(model, tmp_path, "model.detect(given)", image.ravel().tolist())
    expected = rows_of(Detector(model, device="reference")(image))
    assert len(expected) > 3
    assert_same_boxes(Detections(np.array([[*box.values()] for box in boxes]), None), expected)


def test_refusals(tmp_path, monkeypatch):
    monkeypatch.setattr(wasm_module, "_MOST_BYTES", 60_000)
    with pytest.raises(InputError, match="a WebAssembly module may have 60,000"):
        toy_detector().export(tmp_path / "net.wasm")
    with pytest.raises(InputError, match=r"net\.wasm for armv7: name an object file"):
        toy_detector().export(tmp_path / "net.wasm", "armv7")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("channels", "resize", "interpolation", "fraction"),
    [
        (1, "stretch", "antialiased", None),
        (3, "crop", "antialiased", None),
        (3, "crop", "bicubic", 0.875),
        (3, "stretch", "bicubic", 0.8),
    ],
)
def test_images_are_fitted_as_popcnn_fits_them(channels, resize, interpolation, fraction, tmp_path):
    b = popcnn.Builder()
    model = b.build(b.relu(b.input((channels, 14, 20)))).with_preprocessing(
        mean=0, scale=1, resize=resize, interpolation=interpolation, crop_fraction=fraction
    )
    sizes = (14, 20), (5, 9), (97, 41), (38, 151)
    images = [Image.fromarray(random_image(*size, 3)).convert("RGBA") for size in sizes]
    given = [{"width": x.width, "height": x.height, "data": list(x.tobytes())} for x in images]
    fitted = in_node(model, tmp_path, "given.map((x) => fit(x, model.description))", given)
    for image, pixels in zip(images, fitted, strict=True):
        errors = abs(read_picture(image, model).ravel() - np.array(pixels))
        assert errors.max() <= 2  # Pillow rounds after each axis, and their order varies


def test_the_page(tmp_path):
    model = popcnn.load(MODEL)
    model = model.with_labels([f"<b>{label}</b> é&amp;" for label in model.labels])
    site = shutil.copytree(EXAMPLE, tmp_path / "site")
    shutil.copy(HERE / "page_driver.html", site)
    model.export(site / "net.wasm")

    first, second, third = (Image.fromarray(x[..., 0]) for x in read_samples()[0][:3])
    first.save(site / "plain.png")
    tinted = Image.merge("RGB", [second, second.point(lambda x: x // 2), second]).resize((301, 217))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    tinted.transpose(Image.Transpose.ROTATE_90).save(site / "turned.jpg", exif=exif)
    Image.merge("LA", [third.point(lambda _: 0), third.point(lambda x: 255 * (x < 99))]).save(
        site / "transparent.png"
    )
    (site / "text.png").write_text("not an image")

    query = "drop=plain.png&pick=turned.jpg&drop=text.png&drop=transparent.png"
    shown = in_chromium(site, f"page_driver.html?{query}", tmp_path / "profile")
    (refusal,) = shown.pop(2)
    assert refusal.startswith("Cannot classify text.png: ")
    classify = Classifier(model, top=5, device="reference")
    assert shown == [
        [name, *(f"{x.label} (score {x.score:.3f})" for x in classify(site / name))]
        for name in ("plain.png", "turned.jpg", "transparent.png")
    ]


def in_chromium(site, page, profile):
    """What the page posts, as JSON."""
    require_tools(CHROMIUM[0])
    posted = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=site)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        as_root = ["--no-sandbox"] * (os.geteuid() == 0)  # or it would not start
        url = f"http://127.0.0.1:{server.server_port}/{page}"
        command = [*CHROMIUM, *as_root, f"--user-data-dir={profile}", url]
        with subprocess.Popen(command, start_new_session=True) as browser:
            try:
                return posted.get(timeout=120)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
