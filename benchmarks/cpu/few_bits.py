"""Few-bit networks on the CPU, beside the same networks as int8 in popcnn and in its peers.

    python -m benchmarks.cpu.few_bits [NETWORK ...] [--threads 1 2] [--layers]

Results are checked before they are timed. POPCNN_ISA=avx2 times an AVX-512 CPU as AVX2.
"""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
import onnx

import popcnn
from benchmarks import few_bit_networks as networks
from benchmarks.cpu_peers import checks, peers
from benchmarks.cpu_peers.model_files import ModelFiles, kept
from benchmarks.cpu_peers.options import add_peer_options, option_parser
from benchmarks.cpu_peers.timing import least_seconds, print_table
from popcnn.formats.onnx.export import to_onnx
from popcnn.runtime.model import network_of

_NETWORKS = {"cifar10-vgg": networks.cifar10_vgg, "resnet18-3x3": networks.resnet18_3x3}
# Input channels, the input's side, filters, kernel and stride.
_LAYERS = (
    *((channels, side, channels, 3, 1) for channels, side in networks.RESNET18_LAYERS),
    *((64, 56, 128, 3, 2), (256, 14, 512, 3, 2), (16, 32, 16, 3, 1), (48, 27, 96, 3, 1)),
    *((64, 56, 64, 1, 1), (256, 14, 256, 1, 1), (512, 7, 512, 1, 1)),
)


def main() -> None:
    parser = option_parser(__doc__, list(_NETWORKS), threads=[1])
    add_peer_options(parser, ["int8"])
    parser.add_argument("--layers", action="store_true", help="single layers, against popcnn's")
    options = parser.parse_args()
    if options.layers:
        print("This many times as fast as popcnn's int8:\n")
        print_table(dict(_layer_row(*shape, options.rounds) for shape in _LAYERS), "{:.2f}")
        return
    for threads in options.threads:
        calls = {name: _calls(name, options.folder, threads) for name in options.networks}
        rows = {
            name: least_seconds(c, options.rounds, options.seconds) for name, c in calls.items()
        }
        peers.print_times(rows, threads)
        print("\nThis many times as fast as the best int8:\n")
        print_table({name: _speed_ups(row) for name, row in rows.items()}, "{:.2f}x")


def _checked(model: popcnn.Model, threads: int) -> tuple[popcnn.Engine, np.ndarray]:
    engine = model.compile("cpu", threads)
    x = np.random.default_rng(0).random((1, *model.input_shapes[0]), np.float32)
    np.testing.assert_array_equal(engine(x), model.compile("reference")(x))
    return engine, x


def _calls(name: str, folder: Path, threads: int) -> dict:
    calls = {}
    for label, widths in networks.WIDTHS.items():
        engine, x = _checked(_NETWORKS[name](widths), threads)
        key = ("int8", "popcnn") if label == "int8" else ("few bits", label)
        calls[key] = functools.partial(engine, x)
    twin = _NETWORKS[name](None)

    def write(path: Path) -> None:
        model = to_onnx(network_of(twin))
        for port in (*model.graph.input, *model.graph.output):
            port.type.tensor_type.shape.dim[0].dim_value = 1
        onnx.save(model, path)

    files = ModelFiles(kept(folder / f"few-bits-{name}" / "float32.onnx", write), x)
    expected = checks.joined(twin.compile("reference")(x))
    return calls | peers.checked_calls(files, ["int8"], x, threads, expected)


def _speed_ups(seconds: dict[peers.Contestant, float]) -> dict[str, float]:
    best = min(time for (kind, _), time in seconds.items() if kind == "int8")
    return {name: best / time for (kind, name), time in seconds.items() if kind != "int8"}


def _layer_row(
    channels: int, side: int, filters: int, size: int, stride: int, rounds: int
) -> tuple[str, dict[str, float]]:
    engines = {
        label: _checked(networks.layer_between_others(w, channels, side, filters, size, stride), 1)
        for label, w in networks.WIDTHS.items()
    }
    least = dict.fromkeys(engines, np.inf)
    for label, (engine, x) in list(engines.items()) * rounds:
        _, layer, _ = (stage for stage in engine.profile(x) if stage.macs_per_second)
        least[label] = min(least[label], layer.seconds)
    int8 = least.pop("int8")
    name = f"{channels} to {filters}, {size}x{size}, stride {stride}, on {side}x{side}"
    return name, {label: int8 / time for label, time in least.items()}


if __name__ == "__main__":
    main()
