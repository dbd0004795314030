"""The command line that the comparisons of whole networks share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path


def parse_options(
    description: str, networks: Sequence[str], batches: Sequence[int] | None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("networks", nargs="*", default=networks, help=", ".join(networks))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batches", nargs="+", type=int, default=batches)
    parser.add_argument("--rounds", type=int, default=5, help="the least number of turns")
    parser.add_argument("--shared", type=Path, default=os.environ.get("POPCNN_SHARED", "../shared"))
    return parser.parse_args()
