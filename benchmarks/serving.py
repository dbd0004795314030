"""Many threads call one engine: every result is checked, and memory is watched.

python -m benchmarks.serving [NETWORK] [--callers 8] [--calls 100000] [--threads N]
"""

from __future__ import annotations

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil

from benchmarks.networks import NAMES, named_network
from popcnn import Engine
from popcnn.graph.tensor import Array

_IMAGES, _LARGEST_BATCH, _LAPS = 64, 4, 10


@dataclass(frozen=True)
class Lap:
    """A tenth of the calls, and the process after them."""

    calls: int
    wrong: int
    seconds: float
    resident_bytes: int
    threads: int


def serve(engine: Engine, inputs: Array, expected: Array, callers: int, calls: int) -> list[Lap]:
    """Each call takes one to four neighbouring images, from a random start."""
    each, process = calls // (_LAPS * callers), psutil.Process()

    def count_wrong(seed: int) -> int:
        random = np.random.default_rng(seed)
        starts = random.integers(len(inputs), size=each)
        parts = map(slice, starts, starts + random.integers(1, _LARGEST_BATCH + 1, each))
        return sum(not np.array_equal(engine(inputs[part]), expected[part]) for part in parts)

    laps = []
    with ThreadPoolExecutor(callers) as pool:
        for lap in range(_LAPS):
            start = time.perf_counter()
            wrong = sum(pool.map(count_wrong, range(lap * callers, (lap + 1) * callers)))
            seconds, resident = time.perf_counter() - start, process.memory_info().rss
            laps.append(Lap(each * callers, wrong, seconds, resident, process.num_threads()))
    return laps


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("network", nargs="?", choices=NAMES, default="mnist-mlp")
    parser.add_argument("--callers", type=int, default=8)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--threads", type=int, help="the engine's own")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    network = named_network(options.network)
    pixels = network.pixels(_IMAGES)
    expected = network.model.compile("reference")(pixels)
    engine = network.model.compile(options.device, options.threads)
    laps = serve(engine, pixels, expected, options.callers, options.calls)

    print(engine, "\n\n| Calls so far | Wrong | Calls a second | Resident MiB | Threads |")
    print("|--:" * 5 + "|")
    for number, lap in enumerate(laps, 1):
        rate, resident = lap.calls / lap.seconds, lap.resident_bytes / 2**20
        done = number * lap.calls
        print(f"| {done:,} | {lap.wrong} | {rate:,.0f} | {resident:.1f} | {lap.threads} |")
    if any(lap.wrong for lap in laps):
        raise SystemExit("some results differ from the reference's")


if __name__ == "__main__":
    main()
