"""An exported object file beside the engine, on one thread; and the start of the C example.

    python -m benchmarks.deploy.native [MODEL ...] [--seconds 3]

A model is a file, `timm:NAME`, "demo", or one of the seeded binary networks. It needs gcc. The
export is timed in a C loop. The engine is timed both an image a call, and in a batch of 16, where
the call costs less and dense layers share their weights.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import popcnn
from benchmarks.cpu_peers.timing import least_seconds, print_table
from benchmarks.networks import NAMES, named_network
from popcnn.backends.cpu import memory
from popcnn.demo.samples import MODEL, read_samples

_EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "classify.c"
_CALLER = """
void net_run({parameters});
void repeat(int count, void **arrays) {{ while (count--) net_run({arguments}); }}
"""
_BATCH = 16
_STARTS = 200


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["demo", *NAMES])
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    rows = {}
    for name in options.models:
        model = named_network(name).model if name in NAMES else None
        model = model or popcnn.load(MODEL if name == "demo" else name)
        with tempfile.TemporaryDirectory() as folder:
            rows[Path(name).name] = compare(model, Path(folder), options.seconds)
    print_table(rows, "{:.4g}")
    with tempfile.TemporaryDirectory() as folder:
        time_example(Path(folder))


def compare(model: popcnn.Model, folder: Path, seconds: float) -> dict[str, float]:
    random, (shape,) = np.random.default_rng(0), model.input_shapes
    if model.preprocessing:
        x = random.integers(0, 256, (_BATCH, *shape[1:], shape[0]), np.uint8)
    else:
        x = random.standard_normal((_BATCH, *shape), np.float32)
    engine, one, export = model.compile("cpu", 1), x[:1], model.export(folder / "net.o")
    expected = y if isinstance(y := engine(one), tuple) else (y,)
    outputs = [np.zeros_like(y) for y in expected]

    arrays = [one, *outputs, memory.allocate(export.workspace_bytes)]
    parameters = ", ".join(["void *"] * len(arrays))
    arguments = ", ".join(f"arrays[{index}]" for index in range(len(arrays)))
    (folder / "caller.c").write_text(_CALLER.format(parameters=parameters, arguments=arguments))
    _gcc(folder, "-shared", "-fPIC", "caller.c", "-o", "net.so")
    repeat = ctypes.CDLL(folder / "net.so").repeat
    addresses = (ctypes.c_void_p * len(arrays))(*map(memory.address, arrays))
    repeat(1, addresses)
    for output, y in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, y, 0, 1e-5 * abs(y).max())

    calls = {
        "export": lambda: repeat(_BATCH, addresses),
        "engine": lambda: [engine(one) for _ in range(_BATCH)],
        f"engine, batch {_BATCH}": lambda: engine(x),
    }
    least = least_seconds(calls, 3, seconds)
    row = {f"{name}, ms": time * 1e3 / _BATCH for name, time in least.items()}
    sizes = {"flash, MB": export.flash_bytes / 1e6, "RAM, MB": export.ram_bytes / 1e6}
    return row | {"export / engine": least["export"] / least["engine"]} | sizes


def time_example(folder: Path) -> None:
    """From before the process is made until it has ended."""
    popcnn.load(MODEL).export(folder / "net.o")
    _gcc(folder, "-I.", _EXAMPLE, "-o", "classify")
    Image.fromarray(read_samples()[0][0, ..., 0]).save(folder / "image.pgm")
    times = []
    for _ in range(_STARTS):
        start = time.perf_counter()
        answer = subprocess.check_output([folder / "classify", "image.pgm"], cwd=folder, text=True)
        times.append((time.perf_counter() - start) * 1e3)
    print(
        f"\nThe example has {(folder / 'classify').stat().st_size:,} bytes, and takes "
        f"{statistics.median(times):.2f} ms (at most {max(times):.2f}) to say {answer.strip()!r}"
    )


def _gcc(folder: Path, *arguments: str | Path) -> None:
    subprocess.run(["gcc", "-O2", *arguments, "net.o"], cwd=folder, check=True)


if __name__ == "__main__":
    main()
