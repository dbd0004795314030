"""Fuzzes the readers one after another, on one core, and stops at the first finding."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

SHARES = {"model": 13, "tflite": 7, "cfg": 7, "toml": 4}
SHARES |= {"weights": 2.5, "flat": 2.5, "checkpoint": 1}
COLUMNS = ("executed", "accepted", "compiled", "run")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--readers", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--minutes", type=float, default=30, help="in all")
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="keeps the corpus")
    options = parser.parse_args()
    per_share = 60 * options.minutes / sum(SHARES[name] for name in options.readers)
    print(*(f"{title:>10}" for title in ("reader", "seconds", *COLUMNS)), flush=True)
    for name in options.readers:
        fuzz(name, options.folder / name, max(round(per_share * SHARES[name]), 1))


def fuzz(name, folder, seconds):
    folder.mkdir(parents=True, exist_ok=True)
    counts, log, start = folder / "counts.json", folder / "log", time.monotonic()
    counts.write_text("{}")
    with log.open("w") as output:
        command = [sys.executable, "-m", "tests.fuzz.guided", name, folder, str(seconds)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        status = subprocess.call(command, stdout=output, stderr=output, env=environment)
    found = json.loads(counts.read_text())
    row = (round(time.monotonic() - start), *(found.get(column, 0) for column in COLUMNS))
    print(f"{name:>10}", *(f"{number:>10,}" for number in row), flush=True)
    if status:
        sys.exit(f"A finding: see {log}. Its input is {folder / 'last-sample'}")


if __name__ == "__main__":
    main()
