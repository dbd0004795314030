"""popcnn against itself: threads, batch sizes, start-up and memory. It reads Linux's /proc."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.cpu_peers.timing import least_seconds
from benchmarks.networks import named_network
from popcnn.backends import cores

_NAME = "imagenet-resnet18"

# Run in a new process: prints seconds to the first result, then megabytes.
_START = """
import re, sys, time
start = time.perf_counter()
import numpy, popcnn
model = popcnn.load(sys.argv[1])
loaded = time.perf_counter()
engine = model.compile("cpu")
compiled = time.perf_counter()
engine(numpy.zeros((1, 224, 224, 3), numpy.uint8))
print(compiled - loaded, time.perf_counter() - start)

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

print(megabytes("VmHWM"))
pixels = numpy.ones((320, 224, 224, 3), numpy.uint8)
logits = numpy.ones((320, 1000), numpy.float32)
engine(pixels[:32], out=logits[:32])
before = megabytes("VmRSS")
engine(pixels, out=logits)
print(megabytes("VmRSS") - before)
"""


def report(rounds: int) -> None:
    network, allowed = named_network(_NAME), cores.allowed_cores()
    model, floats = network.model, network.floats(160)
    engines = {"one": model.compile("cpu", 1), "two": model.compile("cpu", 2)}
    engines |= {"all": model.compile("cpu", allowed), "asked": model.compile("cpu", 4 * allowed)}
    # popcnn starts no more threads than there are cores, so it has to be misled into crowding.
    with mock.patch.object(cores, "allowed_cores", lambda: 4 * allowed):
        engines["crowded"] = model.compile("cpu", 4 * allowed)
    expected = model.compile("reference")(floats[:16])

    print(f"{_NAME} on {allowed} cores\n\n| Measure | Result |\n|---|---|")
    for batch in (1, 16):
        calls = {name: functools.partial(e, floats[:batch]) for name, e in engines.items()}
        for name, call in calls.items():
            np.testing.assert_array_equal(call(), expected[:batch], name)
        times = least_seconds(calls, rounds)
        print(f"| Two threads against one, batch {batch} | {times['one'] / times['two']:.2f}x |")
        for name, how in (("asked", "asked for"), ("crowded", "really started")):
            cost = times[name] / times["all"] - 1
            print(f"| Time with {4 * allowed} threads {how}, batch {batch} | {cost:+.0%} |")

    def ten_calls() -> None:
        for part in np.split(floats, 10):
            engines["one"](part)

    times = least_seconds({"160": lambda: engines["one"](floats), "16": ten_calls}, rounds)
    print(f"| Time of batch 160 against batch 16 | {10 * times['160'] / times['16']:.1f}x |")

    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "model.popcnn"))
        _start(saved, Path(folder, "warm-up"))
        caches = [Path(folder, f"cache{number}") for number in range(rounds)]
        for state in ("empty", "filled"):
            starts = np.array([_start(saved, cache) for cache in caches])
            (compiling, total), (peak, growth) = (
                starts[:, :2].min(axis=0),
                starts[:, 2:].max(axis=0),
            )
            print(f"| `compile`, cache {state} | {compiling:.2f} s |")
            print(f"| From `import` to the first result, cache {state} | {total:.2f} s |")
            print(f"| Peak resident memory, cache {state} | {peak:.0f} MB |")
        print(f"| More resident memory for batch 320 than for 32 | {growth:.1f} MB |")


def _start(model: Path, cache: Path) -> list[float]:
    # Python's own bytecode is cached, as it is for an installed package.
    bytecode = {"PYTHONPYCACHEPREFIX": str(cache.parent / "pyc"), "PYTHONDONTWRITEBYTECODE": ""}
    environment = os.environ | bytecode | {"POPCNN_CACHE": str(cache)}
    output = subprocess.check_output([sys.executable, "-c", _START, model], env=environment)
    return [float(number) for number in output.split()]
