"""Times classifiers in int8 beside popcnn's own fp16. benchmarks.int8_classifiers makes the models.

python -m benchmarks.gpu.int8 [NETWORK ...] [--batches 1 256] [--folder build]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch

import popcnn
from benchmarks.gpu.modern import time_popcnn
from benchmarks.int8_files import NETWORKS, model_file
from popcnn.graph.tensor import UINT8
from popcnn.runtime.check import tolerance_for
from popcnn.runtime.model import network_of
from popcnn.tables import format_table

# Each column's form and precision.
COLUMNS = {
    "fp16": ("float32", "fp16"),
    "all int8": ("all-int8", "float32"),
    "default int8": ("int8", "float32"),
}
_MOST_MOVED = 1e-3  # of a tensor's levels: those after a float step may lie on an edge


def check(model: popcnn.Model, engine: popcnn.Engine, pixels: torch.Tensor, precision: str) -> None:
    """The reference follows the last image, but goes on from the GPU's levels after each quantizer.

    Otherwise one value within rounding of a level's edge would change every later layer.
    """
    graph = network_of(model).pixel_graph
    levels = [name for name in graph.producers if graph.types[name].format == UINT8]
    traced = engine.trace(pixels, layers=[*levels, *graph.outputs])
    traced = {name: array[-1:].cpu().numpy() for name, array in traced.items()}
    values = dict.fromkeys(graph.inputs, pixels[-1:].cpu().numpy().transpose(0, 3, 1, 2))
    for node in graph.nodes:
        name, tensor = node.name, graph.types[node.name]
        result = node.operation.evaluate([values[x] for x in node.operands], tensor)
        values[name] = np.asarray(result, tensor.format.dtype)
        if name in levels:
            gaps = abs(values[name].astype(int) - traced[name])
            if gaps.max() > 1 or gaps.mean() > _MOST_MOVED:
                raise SystemExit(f"{name}: the GPU's levels are not the reference's")
            values[name] = traced[name]
    expected, timed = values[graph.outputs[0]], engine(pixels)[-1].cpu().numpy()
    limit = tolerance_for(precision) * abs(expected).max()
    np.testing.assert_allclose(traced[graph.outputs[0]], expected, 0, limit)
    if not np.corrcoef(timed, expected)[0, 1] > 0.9:
        raise SystemExit("the logits of the timed call are not the reference's")


def measure(network: str, folder: Path, batches: list[int]) -> list[list[str]]:
    times: dict[int, list[float]] = {batch: [] for batch in batches}
    for form, precision in COLUMNS.values():
        model = popcnn.load(model_file(folder, network, form))
        engine = model.compile("cuda", precision=precision)
        channels, height, width = model.input_shapes[0]
        for batch in batches:
            pixels = smooth_pixels(batch, channels, height, width)
            check(model, engine, pixels, precision)
            times[batch].append(time_popcnn(engine, pixels))
    return [
        [network, str(batch), f"{fp16:.3f}", *(f"{x:.3f} ({fp16 / x:.2f}x)" for x in others)]
        for batch, (fp16, *others) in times.items()
    ]


def smooth_pixels(batch: int, channels: int, height: int, width: int) -> torch.Tensor:
    """Plain noise would lie far outside the ranges that photographs were calibrated to."""
    coarse = 255 * torch.rand(batch, channels, 12, 12, device="cuda")
    planes = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return planes.permute(0, 2, 3, 1).to(torch.uint8).contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 256])
    parser.add_argument("--folder", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows = [["network", "batch", *COLUMNS]]
    for network in arguments.networks:
        rows += measure(network, arguments.folder, arguments.batches)
    print(f"{torch.cuda.get_device_name()}. GPU milliseconds, and speed-ups over fp16.")
    print(format_table(rows, "<" + ">" * (len(rows[0]) - 1)))


if __name__ == "__main__":
    main()
