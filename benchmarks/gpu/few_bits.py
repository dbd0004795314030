"""Few-bit networks on the GPU, beside the same networks in popcnn's int8.

    python -m benchmarks.gpu.few_bits [NETWORK ...] [--layers]

Results are checked before they are timed, at batch 1 and at full load.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping

import numpy as np
import torch

import popcnn
from benchmarks import few_bit_networks as networks
from benchmarks.gpu.modern import time_popcnn
from popcnn.tables import format_table

# Each with its batch at full load.
NETWORKS = {
    "cifar10-vgg": (networks.cifar10_vgg, 1024),
    "resnet18-3x3": (networks.resnet18_3x3, 256),
}
# Input channels, the input's side, filters, kernel and stride. The last is a dense layer.
LAYERS = (
    *((channels, side, channels, 3, 1) for channels, side in networks.RESNET18_LAYERS),
    *((64, 56, 128, 3, 2), (16, 32, 16, 3, 1), (64, 56, 256, 1, 1), (256, 56, 64, 1, 1)),
    *((256, 14, 512, 1, 2), (1024, 14, 256, 1, 1), (1024, 1, 1024, 1, 1)),
)


def checked(model: popcnn.Model, batches: list[int]) -> tuple[popcnn.Engine, list[np.ndarray]]:
    """An engine and an input for each batch size. The last image gives the reference's results."""
    engine = model.compile("cuda")
    x = np.random.default_rng(0).random((max(batches), *model.input_shapes[0]), np.float32)
    expected, inputs = model.compile("reference")(x[-1:]), [x[-batch:] for batch in batches]
    for each in inputs:
        np.testing.assert_array_equal(engine(each)[-1:], expected)
    return engine, inputs


def network_times(name: str, widths: str) -> dict[str, float]:
    make, full_load = NETWORKS[name]
    engine, inputs = checked(make(networks.WIDTHS[widths]), [1, full_load])
    return {f"{name} at {len(x)}": time_popcnn(engine, torch.from_numpy(x).cuda()) for x in inputs}


def layer_times(shape: tuple[int, ...], widths: str) -> dict[str, float]:
    channels, side, filters, size, stride = shape
    model = networks.layer_between_others(networks.WIDTHS[widths], *shape)
    engine, inputs = checked(model, [1, max(256, 8192 // side**2)])
    name, times = f"{channels} to {filters}, {size}x{size}/{stride}, on {side}x{side}", {}
    for x in inputs:
        rounds = ([s.seconds for s in engine.profile(x) if s.macs_per_second] for _ in range(3))
        times[f"{name}, at {len(x)}"] = 1000 * min(layer for _, layer, _ in rounds)
    return times


def rows_of(times: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    """From the times of each pair of widths."""
    others = [each for widths, each in times.items() if widths != "int8"]
    return [
        [name, f"{int8:.4f}", *(f"{int8 / each[name]:.2f}" for each in others)]
        for name, int8 in times["int8"].items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--layers", action="store_true", help="single layers, in their place")
    options = parser.parse_args()
    measure, cases = (layer_times, LAYERS) if options.layers else (network_times, options.networks)
    rows = [["", "int8", *(widths for widths in networks.WIDTHS if widths != "int8")]]
    for case in cases:
        rows += rows_of({widths: measure(case, widths) for widths in networks.WIDTHS})
    print(f"{torch.cuda.get_device_name()}. GPU milliseconds of int8, and speed-ups over it.")
    print(format_table(rows, "<" + ">" * (len(rows[0]) - 1)))


if __name__ == "__main__":
    main()
