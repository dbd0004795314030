"""Prints the median time of whole processes that import popcnn or ask for help.

python -m benchmarks.start_up
"""

import os
import statistics
import subprocess
import sys
import time

import typer.main

from popcnn.cli import app

ROUNDS = 15  # the commands take turns, so that a busy moment slows them all


def seconds(arguments: list[str]) -> float:
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as after an install
    start = time.perf_counter()
    subprocess.check_output([sys.executable, *arguments], env=cached)
    return time.perf_counter() - start


def main() -> None:
    commands = [["-c", code] for code in ("pass", "import typer", "import popcnn")]
    commands.append(["-m", "popcnn", "--help"])
    commands += [["-m", "popcnn", name, "--help"] for name in typer.main.get_group(app).commands]
    rounds = [list(map(seconds, commands)) for _ in range(ROUNDS)]
    for command, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{statistics.median(times):.3f} s  python {' '.join(command)}")


if __name__ == "__main__":
    main()
