"""The command line that the comparisons of whole networks share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from benchmarks.cpu_peers.timing import SECONDS


def option_parser(
    description: str, networks: Sequence[str], threads: Sequence[int] = (1, 2)
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("networks", nargs="*", default=networks, help=", ".join(networks))
    parser.add_argument("--threads", nargs="+", type=int, default=threads)
    parser.add_argument("--rounds", type=int, default=5, help="the least number of turns")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the least time for a row")
    return parser


def add_peer_options(parser: argparse.ArgumentParser, kinds: Sequence[str]) -> None:
    folder = platformdirs.user_cache_path("popcnn-benchmarks")
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument(
        "--folder", type=Path, default=folder, help="keeps converted models (%(default)s)"
    )


def add_shared_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shared", type=Path, default=os.environ.get("POPCNN_SHARED", "../shared"))
