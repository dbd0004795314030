"""popcnn on the CPU beside ONNX Runtime and OpenVINO. Results are checked before they are timed.

    python -m benchmarks.cpu [NETWORK ...] [--threads 1 2] [--batches 1 16] [--rounds 5]
    python -m benchmarks.cpu --scaling | --layers

To time an AVX-512 CPU as AVX2, set POPCNN_ISA=avx2 and ONEDNN_MAX_CPU_ISA=AVX2. ONNX Runtime has no
such switch, so it is then left out.
"""

from __future__ import annotations

import argparse
import functools
import os

import numpy as np

from benchmarks.cpu_peers import binary, layers, runtimes, scaling, twins
from benchmarks.cpu_peers.timing import least_seconds, table_row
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
# The twins have no exact answer, so each is held to the first, as a share of its largest logit.
_TOLERANCES = {"float32": 1e-4, "int8": 0.25}
_HEADINGS = (
    "Network",
    "Batch",
    "popcnn: float, `uint8`",
    "float32: ORT, OpenVINO",
    "int8: ORT, OpenVINO",
    "OpenVINO binary",
    "Speed-up from float: float32, int8, binary",
    "From `uint8`",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("networks", nargs="*", default=["lenet", *NAMES])
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5, help="the least number of turns")
    parser.add_argument("--scaling", action="store_true", help="threads, start-up and memory")
    parser.add_argument("--layers", action="store_true", help="single layers of many shapes")
    options = parser.parse_args()
    if options.scaling or options.layers:
        (scaling if options.scaling else layers).report(options.rounds)
        return

    for threads in options.threads:
        print(seeded_network(LENET).model.compile("cpu", threads), runtimes.VERSIONS, sep="\n")
        print("Milliseconds an image. A speed-up is over the better peer.\n")
        print(table_row(_HEADINGS), table_row(["---"] * len(_HEADINGS)), sep="\n")
        for name in options.networks:
            network = seeded_network(LENET) if name == "lenet" else named_network(name)
            for batch in options.batches:
                seconds = least_seconds(_checked_calls(network, batch, threads), options.rounds)
                print(table_row([name, str(batch), *_cells(seconds, batch)]), flush=True)
        print()


def _checked_calls(network: SeededNetwork, batch: int, threads: int) -> dict[str, runtimes.Call]:
    floats, engine = network.floats(batch), network.model.compile("cpu", threads)
    calls = {
        "popcnn float": functools.partial(engine, floats),
        "popcnn uint8": functools.partial(engine, network.pixels(batch)),
    }
    if binary.is_supported(network):
        model, count = binary.binary_network(network, batch), len(binary.binary_layers(network))
        calls["binary OpenVINO"] = runtimes.openvino_call(model, floats, threads, count)
    expected = network.model.compile("reference")(floats)
    for name, call in calls.items():
        np.testing.assert_array_equal(call(), expected, f"{name} differs from the reference")

    first = None
    for precision, tolerance in _TOLERANCES.items():
        twin = twins.twin(network, int8=precision == "int8")
        peers = {"ORT": runtimes.onnx_runtime_call, "OpenVINO": runtimes.openvino_call}
        if "ONEDNN_MAX_CPU_ISA" in os.environ:
            del peers["ORT"]
        for peer, make_call in peers.items():
            name = f"{precision} {peer}"
            calls[name] = make_call(twin, floats, threads)
            first = calls[name]().copy() if first is None else first
            limit = tolerance * np.abs(first).max()
            np.testing.assert_allclose(calls[name](), first, 0, limit, err_msg=name)
    return calls


def _cells(seconds: dict[str, float], batch: int) -> list[str]:
    kinds = ("popcnn", "float32", "int8", "binary")
    groups = [[time for name, time in seconds.items() if name.startswith(kind)] for kind in kinds]
    times = [", ".join(f"{time * 1e3 / batch:.3g}" for time in group) or "-" for group in groups]
    best = [min(peers) for peers in groups[1:] if peers]
    ratios = [", ".join(f"{peer / ours:.1f}x" for peer in best) for ours in groups[0]]
    return [*times, *ratios]


if __name__ == "__main__":
    main()
