"""Binary networks on the CPU beside their twins in ONNX Runtime, OpenVINO and ncnn.

    python -m benchmarks.cpu.binary [NETWORK ...] [--kinds binary int8] [--threads 1 2]
        [--batches 1 16]
    python -m benchmarks.cpu.binary --scaling | --layers

Results are checked before they are timed. POPCNN_ISA=avx2 times an AVX-512 CPU as AVX2, against
the peers that can be limited to it. Add ONEDNN_MAX_CPU_ISA=AVX2 to take VNNI from all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from pathlib import Path

import numpy as np

from benchmarks.cpu_peers import binary, checks, layers, peers, runtimes, scaling, twins
from benchmarks.cpu_peers.model_files import ModelFiles, kept
from benchmarks.cpu_peers.options import add_peer_options, option_parser
from benchmarks.cpu_peers.timing import least_seconds, print_table
from benchmarks.networks import NAMES, SeededNetwork, named_network, seeded_network
from popcnn.formats.sbnn.architecture import Architecture, Conv, Dense, Output

# Caffe's LeNet, in which all but the first layer are binary.
LENET = Architecture(
    (1, 28, 28),
    (
        Conv(20, (5, 5), padding="valid", pool=(2, 2)),
        Conv(50, (5, 5), padding="valid", pool=(2, 2)),
        Dense(500),
        Output(10),
    ),
)


def main() -> None:
    parser = option_parser(__doc__, ("lenet", *NAMES), threads=[1])
    add_peer_options(parser, ("binary", *peers.KINDS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--scaling", action="store_true", help="threads, start-up and memory")
    parser.add_argument("--layers", action="store_true", help="single layers of many shapes")
    options = parser.parse_args()
    if options.scaling or options.layers:
        (scaling if options.scaling else layers).report(options.rounds)
        return

    kinds = peers.available(options.kinds)
    for threads in options.threads:
        rows = {}
        for name in options.networks:
            network = seeded_network(LENET) if name == "lenet" else named_network(name)
            for batch in options.batches:
                calls = _binary_calls(network, batch, threads, "binary" in kinds)
                calls |= _twin_calls(network, options.folder / name, kinds, batch, threads)
                seconds = least_seconds(calls, options.rounds, options.seconds)
                rows[f"{name}, batch {batch}"] = {key: x / batch for key, x in seconds.items()}
        peers.print_times(rows, threads)
        for source in ("uint8", "float"):
            print(f"\nFrom {source} input, popcnn is this many times as fast as the best peer:\n")
            ratios = {name: _speed_ups(row, f"popcnn {source}") for name, row in rows.items()}
            print_table(ratios, "{:.2f}x")


def _binary_calls(
    network: SeededNetwork, batch: int, threads: int, with_peer: bool
) -> dict[peers.Contestant, runtimes.Call]:
    floats, engine = network.floats(batch), network.model.compile("cpu", threads)
    calls = {
        "popcnn uint8": functools.partial(engine, network.pixels(batch)),
        "popcnn float": functools.partial(engine, floats),
    }
    if with_peer and binary.is_supported(network):
        model, count = binary.binary_network(network, batch), len(binary.binary_layers(network))
        calls["OpenVINO"] = runtimes.openvino_call(model, floats, threads, count)
    expected = network.model.compile("reference")(floats)
    for name, call in calls.items():
        np.testing.assert_array_equal(call(), expected, f"{name} differs from the reference")
    return {("binary", name): call for name, call in calls.items()}


def _twin_calls(
    network: SeededNetwork, folder: Path, kinds: Collection[str], batch: int, threads: int
) -> dict[peers.Contestant, runtimes.Call]:
    """A twin has no exact answer, so each peer is held to ONNX Runtime's in float32."""
    twin = kept(folder / "twin.onnx", lambda path: path.write_bytes(twins.twin(network)))
    x = network.floats(batch)
    expected = checks.joined(runtimes.onnx_runtime_call(twin, x, 1)())
    return peers.checked_calls(ModelFiles(twin, x[:1]), kinds, x, threads, expected)


def _speed_ups(seconds: dict[peers.Contestant, float], ours: str) -> dict[str, float]:
    return {kind: best / seconds["binary", ours] for kind, best in peers.best(seconds).items()}


if __name__ == "__main__":
    main()
