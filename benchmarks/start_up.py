"""Times whole processes: those that import popcnn or ask for help, or those that run a model once.

    python -m benchmarks.start_up [MODEL.onnx ...] [--threads 1] [--rounds 15]

With models, it times each from the start of a process to its first answer on the CPU, beside ONNX
Runtime. popcnn starts from the ONNX file, and from the `.popcnn` file made of it. ONNX Runtime
starts from the ONNX file, and from the optimised model that it has saved. `benchmarks.cpu.networks`
writes ONNX files of real networks.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import typer.main

import popcnn
from popcnn.cli import app

# Each takes a model, an input and a number of threads. The time ends when the answer arrives.
_POPCNN = """
import sys, numpy, popcnn
engine = popcnn.load(sys.argv[1]).compile("cpu", int(sys.argv[3]))
y = engine(numpy.load(sys.argv[2]))
y = y[0] if isinstance(y, tuple) else y
"""
_ONNX_RUNTIME = """
import sys, numpy, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = int(sys.argv[3]), 3
{}
session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
y = session.run(None, {{session.get_inputs()[0].name: numpy.load(sys.argv[2])}})[0]
"""
_SAVING = "options.optimized_model_filepath = sys.argv[4]"
_AS_SAVED = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
_ANSWER = "sys.stdout.buffer.write(y.astype('float32').tobytes()); sys.stdout.flush()"

_LEAST_CORRELATION = 0.99  # with ONNX Runtime's answer: int8 runtimes round differently


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    os.environ["PYTHONDONTWRITEBYTECODE"] = ""  # bytecode is cached, as after an install
    if not options.models:
        time_commands(options.rounds)
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            time_model(model, Path(folder), options.threads, options.rounds)


def time_commands(rounds: int) -> None:
    commands = [["-c", code] for code in ("pass", "import typer", "import popcnn")]
    commands.append(["-m", "popcnn", "--help"])
    commands += [["-m", "popcnn", name, "--help"] for name in typer.main.get_group(app).commands]
    # The commands take turns, so that a busy moment slows them all.
    times = [[_run(command)[0] for command in commands] for _ in range(rounds)]
    for command, seconds in zip(commands, zip(*times, strict=True), strict=True):
        print(f"{statistics.median(seconds):.3f} s  python {' '.join(command)}")


def time_model(source: Path, folder: Path, threads: int, rounds: int) -> None:
    def start(script: str, path: Path, *more: Path) -> list[object]:
        return ["-c", script + _ANSWER, path, x, threads, *more]

    converted, optimized, x = folder / "model.popcnn", folder / "optimized.onnx", folder / "x.npy"
    os.environ["POPCNN_CACHE"] = str(folder / "conversion")
    model = popcnn.load(source)
    model.save(converted)
    np.save(x, np.random.default_rng(0).standard_normal((1, *model.input_shapes[0]), np.float32))
    _, expected = _run(start(_ONNX_RUNTIME.format(_SAVING), source, optimized))
    starts = {
        "popcnn, .popcnn file": start(_POPCNN, converted),
        "popcnn, ONNX file": start(_POPCNN, source),
        "ONNX Runtime": start(_ONNX_RUNTIME.format(""), source),
        "ONNX Runtime, saved optimised": start(_ONNX_RUNTIME.format(_AS_SAVED), optimized),
    }

    os.environ["POPCNN_CACHE"] = str(cache := folder / "cache")
    times: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(1 + rounds):  # the first fills the cache
        for name, arguments in starts.items():
            seconds, answer = _run(arguments)
            pair = [np.frombuffer(y, np.float32) for y in (answer, expected)]
            assert np.corrcoef(pair)[0, 1] >= _LEAST_CORRELATION, f"{name} gives another answer"
            times[name].append(seconds)

    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    best = min(seconds for name, seconds in medians.items() if name.startswith("ONNX Runtime"))
    cached = sum(path.stat().st_size for path in cache.iterdir()) / 1e6
    first = times["popcnn, .popcnn file"][0]
    print(f"{source}: {first:.1f} s with an empty cache, which grows to {cached:.0f} MB")
    for name, seconds in medians.items():
        print(f"  {seconds:.3f} s  {seconds / best:.2f}x  {name}")


def _run(arguments: list[object]) -> tuple[float, bytes]:
    """The seconds from a process's start until it prints or ends, and all that it prints."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        child.stdout.peek(1)
        seconds, output = time.perf_counter() - start, child.stdout.read()
    assert child.returncode == 0, arguments
    return seconds, output


if __name__ == "__main__":
    main()
