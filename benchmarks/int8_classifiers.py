"""What int8 costs timm's trained classifiers in accuracy, and what it gains in size and CPU time.

    python -m benchmarks.int8_classifiers PHOTOS [--networks NAME ...] [--out build] [--seconds 4]

PHOTOS holds the 1,000 images of github.com/EliSchwartz/imagenet-sample-images, one a class. Every
tenth calibrates, and 500 others score. The models are kept in --out. With --all-int8, those are
all that benchmarks.gpu.int8 needs.
"""

from __future__ import annotations

import argparse
import functools
import json
from pathlib import Path

import numpy as np

import popcnn
from benchmarks.cpu_peers.model_files import ModelFiles, kept
from benchmarks.cpu_peers.runtimes import onnx_runtime_call
from benchmarks.cpu_peers.timing import least_seconds, print_table
from benchmarks.int8_files import NETWORKS, model_file
from popcnn.formats.onnx.export import write_onnx
from popcnn.runtime.model import network_of
from popcnn.vision.images import read_picture

_RESNETS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
_CLASSES = 1000
_CALIBRATED, _SCORED = slice(0, None, 10), slice(1, None, 2)


def write_scores(network: str, photos: list[Path], out: Path, path: Path) -> None:
    """Of the saved files."""
    model = popcnn.load(f"timm:{network}")
    model.save(floats := model_file(out, network, "float32"))
    result = popcnn.quantize(model, photos[_CALIBRATED], device="cpu")
    result.model.save(int8 := model_file(out, network, "int8"))
    pixels = np.stack([read_picture(photo, model) for photo in photos[_SCORED]])
    expected, logits = (popcnn.load(x).compile("cpu")(pixels) for x in (floats, int8))
    labels = np.arange(_CLASSES)[_SCORED]
    scores = {
        "int8 layers": len(result.int8_layers),
        "float32 layers": len(result.float_layers),
        "top-1 in float32, %": 100 * np.mean(expected.argmax(axis=1) == labels),
        "top-1 in int8, %": 100 * np.mean(logits.argmax(axis=1) == labels),
        "same label, %": 100 * np.mean(logits.argmax(axis=1) == expected.argmax(axis=1)),
        "error, %": 100 * float(np.sqrt(np.square(logits - expected).mean() / expected.var())),
    }
    path.write_text(json.dumps(scores))


def sizes_and_times(network: str, photo: Path, out: Path, seconds: float) -> dict[str, float]:
    """One image on one thread. All take floats, since ONNX Runtime's files take no pixels."""
    files = {form: model_file(out, network, form) for form in ("float32", "int8")}
    models = {form: popcnn.load(path) for form, path in files.items()}
    pixels, how = read_picture(photo, models["int8"]), models["int8"].preprocessing
    x = np.float32((pixels[None] - how.mean) * how.scale).transpose(0, 3, 1, 2).copy()
    source, exported = (
        kept(out / network / f"{form}.onnx", functools.partial(write_onnx, network_of(model)))
        for form, model in models.items()
    )
    peer = ModelFiles(source, x).qdq()
    calls = {form: functools.partial(model.compile("cpu", 1), x) for form, model in models.items()}
    calls["ORT's int8"] = onnx_runtime_call(peer, x, 1)
    calls["the export in ORT"] = onnx_runtime_call(exported, x, 1)
    expected = calls["float32"]()
    for name, call in calls.items():
        if (likeness := np.corrcoef(call().ravel(), expected.ravel())[0, 1]) < 0.9:
            print(f"{network}: {name} correlates with float32 by only {likeness:.2f}")
    return {
        "int8, MB": files["int8"].stat().st_size / 1e6,
        "ORT's int8, MB": peer.stat().st_size / 1e6,
        **{f"{name}, ms": 1e3 * t for name, t in least_seconds(calls, 1, seconds).items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--networks", nargs="+", default=(*_RESNETS, *NETWORKS))
    parser.add_argument("--out", type=Path, default=Path("build"))
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each network")
    parser.add_argument("--all-int8", action="store_true", help="also keep max_noise=1's model")
    options = parser.parse_args()
    photos, out = sorted(options.photos.glob("*.JPEG")), options.out  # in the order of the classes
    if len(photos) != _CLASSES:
        raise SystemExit(f"{options.photos} has {len(photos)} images, not one for each class")
    scores, times = {}, {}
    for network in options.networks:
        write = functools.partial(write_scores, network, photos, out)
        scores[network] = json.loads(kept(out / network / "scores.json", write).read_text())
        times[network] = sizes_and_times(network, photos[1], out, options.seconds)
        if options.all_int8:
            model = popcnn.load(model_file(out, network, "float32"))
            result = popcnn.quantize(model, photos[_CALIBRATED], device="cpu", max_noise=1)
            result.model.save(model_file(out, network, "all-int8"))
    print_table(scores, "{:.3g}")
    print()
    print_table(times, "{:.3g}")


if __name__ == "__main__":
    main()
