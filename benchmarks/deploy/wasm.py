"""WebAssembly exports beside onnxruntime-web, in one Node process and on one thread each.

    npm install --prefix build onnxruntime-web
    python -m benchmarks.deploy.wasm FLOAT.onnx [MODEL ...] [--out build] [--seconds 12]

ONNX Runtime runs the float32 file, and what its own quantizer makes of it in six forms. popcnn
runs that file, the usual QDQ form, and each MODEL: a file, or a seeded binary network's name.
Each output is checked: popcnn's against its engine, and ONNX Runtime's against float32.
"""

from __future__ import annotations

import argparse
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

import popcnn
from benchmarks.cpu_peers.model_files import ModelFiles
from benchmarks.cpu_peers.timing import SECONDS, print_table
from benchmarks.networks import NAMES, named_network

_FORMATS = "QDQ", "QOperator"
_TYPES = ("QUInt8", "QInt8"), ("QUInt8", "QUInt8"), ("QInt8", "QInt8")  # of activations and weights


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("models", nargs="*", default=["imagenet-resnet18"])
    parser.add_argument("--out", type=Path, default=Path("build"))
    parser.add_argument("--seconds", type=float, default=SECONDS)
    options = parser.parse_args()
    folder = options.out / "wasm" / options.source.stem
    folder.mkdir(parents=True, exist_ok=True)

    floats = popcnn.load(options.source)
    x, peers = random_input(floats), {"float32": options.source}
    files = ModelFiles(Path(shutil.copy(options.source, folder)), x)
    for form, types in itertools.product(_FORMATS, _TYPES):
        peers[" ".join((form, *types))] = files.quantized(form, *types)
    ours = {"float32": floats, "QDQ QUInt8 QInt8": popcnn.load(files.qdq())}
    for name in options.models:
        ours[Path(name).name] = named_network(name).model if name in NAMES else popcnn.load(name)

    jobs, expected, exact = {}, {}, floats.compile("cpu", 1)(x)
    for name, path in peers.items():
        jobs[f"ORT, {name}"] = job(path, x, folder / "x.bin")
    for name, model in ours.items():
        given, path = random_input(model), model.export(folder / f"{name}.wasm").path
        jobs[f"popcnn, {name}"] = job(path, given, path.with_suffix(".bin"))
        expected[f"popcnn, {name}"] = model.compile("cpu", 1)(given)
    task = {"packages": str(options.out.absolute()), "models": jobs, "seconds": options.seconds}
    command = ["node", Path(__file__).with_suffix(".mjs"), json.dumps(task)]
    results = json.loads(subprocess.check_output(command))

    for name, result in results.items():
        if (y := expected.get(name)) is not None:
            np.testing.assert_allclose(result["output"], y.ravel(), 0, 1e-4 * abs(y).max())
        elif (likeness := np.corrcoef(result["output"], exact.ravel())[0, 1]) < 0.9:
            print(f"{name} correlates with float32 by only {likeness:.2f}")
    best = min(result["ms"] for name, result in results.items() if name not in expected)
    rows = {
        name: {"ms": r["ms"], "ORT's best / this": best / r["ms"]} for name, r in results.items()
    }
    print_table(rows, "{:.3g}")


def random_input(model: popcnn.Model) -> np.ndarray:
    random, ((channels, *extent),) = np.random.default_rng(0), model.input_shapes
    if model.preprocessing:
        return random.integers(0, 256, (1, *extent, channels), np.uint8)
    return random.standard_normal((1, channels, *extent), np.float32)


def job(path: Path, x: np.ndarray, input: Path) -> dict[str, object]:
    x.tofile(input)
    return {"path": str(path), "input": str(input), "shape": x.shape}


if __name__ == "__main__":
    main()
