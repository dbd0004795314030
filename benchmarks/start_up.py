"""Prints the median time of whole processes that import popcnn or ask for help.

python -m benchmarks.start_up
"""

import functools
import subprocess
import sys

import typer.main

from popcnn.cli import app
from popcnn.timing import median_seconds


def main() -> None:
    commands = [["-c", code] for code in ("pass", "import typer", "import popcnn")]
    commands.append(["-m", "popcnn", "--help"])
    commands += [["-m", "popcnn", name, "--help"] for name in typer.main.get_group(app).commands]
    for command in commands:
        call = functools.partial(subprocess.check_output, [sys.executable, *command])
        print(f"{median_seconds(call, duration=1.5):.3f} s  python {' '.join(command)}")


if __name__ == "__main__":
    main()
