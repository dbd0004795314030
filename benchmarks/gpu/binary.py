"""Checks popcnn's results on a GPU, then times it beside each network's fp16 twin in PyTorch.

python -m benchmarks.gpu.binary [NETWORK ...] [--batches 47] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import popcnn
from benchmarks.gpu.chart import draw_chart
from benchmarks.gpu.networks import AWKWARD, BIG_BATCH, network_called
from benchmarks.gpu.timing import gpu_milliseconds, host_microseconds
from benchmarks.gpu.twin import as_graph, compile_ahead, compiled, fused, make_twin, twin_input
from popcnn.tables import format_table

# popcnn reads each input once, so it gets copies that together overflow the L2 cache.
_ROTATED_BYTES, _MOST_COPIES = 128 * 2**20, 40


def single_launch_engine(model: popcnn.Model) -> popcnn.Engine:
    with mock.patch.dict(os.environ, POPCNN_CUDA_SCHEDULE="single"):
        return model.compile("cuda")


def fill_caches(name: str, batch: int) -> None:
    network = network_called(name)
    if batch == 1:
        single_launch_engine(network.model)
    elif batch == BIG_BATCH[name]:
        network.model.compile("cuda").summary(pixels=False)
    compiled(make_twin(network))(twin_input(network, batch))


def batches_of(name: str, between: list[int]) -> list[int]:
    return sorted({1, BIG_BATCH[name], *(batch for batch in between if batch < BIG_BATCH[name])})


def time_popcnn(engine: popcnn.Engine, x: torch.Tensor, expected: torch.Tensor) -> float:
    out = engine(x)
    if not torch.equal(out, expected):
        raise SystemExit(f"wrong results at batch {len(x)} from {x.dtype}")
    count = min(_ROTATED_BYTES // x.nbytes + 1, _MOST_COPIES)
    copies = itertools.cycle([x.clone() for _ in range(count)])
    return gpu_milliseconds(lambda: engine(next(copies), out=out))


def measure(name: str, between: list[int]) -> list[dict]:
    network, big = network_called(name), BIG_BATCH[name]
    engine, twin = network.model.compile("cuda"), make_twin(network)
    pixels, floats = (
        torch.from_numpy(x).cuda() for x in (network.pixels(big), network.floats(big))
    )
    expected = engine(pixels)
    sample = [0, big // 3, big - 1]
    wanted = network.model.compile("reference")(pixels[sample].cpu().numpy())
    np.testing.assert_array_equal(expected[sample].cpu().numpy(), wanted)

    rows = []
    for batch in batches_of(name, between):
        x, y, half = pixels[:batch], expected[:batch], twin_input(network, batch)
        row = {"network": name, "batch": batch, "pixels": time_popcnn(engine, x, y)}
        graphs = [as_graph(twin, half), as_graph(fused(twin), half)]
        row["fp16_graph"] = min(gpu_milliseconds(graph, rounds=1) for graph in graphs)
        row["fp16_compiled"] = gpu_milliseconds(as_graph(compiled(twin), half), rounds=1)
        if batch in (1, big):
            row["floats"] = time_popcnn(engine, floats[:batch], y)
            row |= host_times(engine, x)
        if batch == 1:
            row["one_launch"] = time_popcnn(single_launch_engine(network.model), x, y)
        row["speedup"] = min(row["fp16_graph"], row["fp16_compiled"]) / row["pixels"]
        rows.append(row)
    return rows


def host_times(engine: popcnn.Engine, x: torch.Tensor) -> dict[str, float]:
    """Microseconds. An input that moves between two arrays makes each call update a pointer."""
    moving, out, stream = itertools.cycle([x, x.clone()]), engine(x), torch.cuda.current_stream()
    return {
        "host_us": host_microseconds(lambda: engine(next(moving))),
        "with_out": host_microseconds(lambda: engine(x, out=out, stream=stream)),
        "with_out_moving": host_microseconds(lambda: engine(next(moving), out=out, stream=stream)),
    }


def start_times(name: str) -> dict[str, float]:
    """Seconds with an empty kernel cache, and then with a full one."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.popcnn"
        network_called(name).model.save(path)
        command = [sys.executable, "-m", "benchmarks.gpu.start", path]
        environment = os.environ | {"POPCNN_CACHE": folder, "CUDA_CACHE_DISABLE": "1"}
        return {
            start: float(subprocess.check_output(command, env=environment))
            for start in ("first", "cached")
        }


def report(rows: list[dict]) -> str:
    columns = {
        "network": "s",
        "batch": ",",
        "pixels": ".4f",
        "floats": ".4f",
        "one_launch": ".4f",
        "fp16_graph": ".4f",
        "fp16_compiled": ".4f",
        "speedup": ".1f",
        "host_us": ".1f",
        "with_out": ".1f",
        "with_out_moving": ".1f",
    }
    cells = [[format(row[c], f) if c in row else "" for c, f in columns.items()] for row in rows]
    return format_table([list(columns), *cells], "<" + ">" * (len(columns) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help=f"of {', '.join(BIG_BATCH)}; by default, all")
    between = "between 1 and each network's large one"
    parser.add_argument("--batches", nargs="*", type=int, default=[47], help=between)
    parser.add_argument("--out", type=Path, default=Path("build"), help="for gpu.json and gpu.png")
    arguments = parser.parse_args()
    names = arguments.networks or list(BIG_BATCH)
    if unknown := set(names) - set(BIG_BATCH):
        parser.error(f"unknown networks: {sorted(unknown)}")

    jobs = [(name, batch) for name in names for batch in batches_of(name, arguments.batches)]
    compile_ahead(fill_caches, jobs)

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": []}
    print(f"{results['device']}, PyTorch {results['torch']}. Times are milliseconds of GPU time.")
    for name in names:
        rows = measure(name, arguments.batches)
        print(report(rows), end="\n\n", flush=True)
        results["rows"] += rows
        if name == "imagenet-resnet18":
            results["start_seconds"] = start_times(name)
            print(f"Seconds from the file to the first result: {results['start_seconds']}\n")
        (arguments.out / "gpu.json").write_text(json.dumps(results, indent=1))
    charted = [r for r in results["rows"] if "floats" in r and r["network"] not in AWKWARD]
    if charted:
        draw_chart(results["device"], charted, arguments.out / "gpu.png")


if __name__ == "__main__":
    main()
