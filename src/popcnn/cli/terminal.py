"""Results go to stdout; errors and progress bars to stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from popcnn.tables import printable


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))


def print_result(as_json: bool, record: object, lines: Iterable[str]) -> None:
    """The `record` is for programs, and the `lines` say the same to people."""
    if as_json:
        print_json(record)
    else:
        print(*map(printable, lines), sep="\n")


def report_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def show_warning(message: object, *details: object, **more: object) -> None:
    """In place of `warnings.showwarning`, which names a line of source."""
    report_warning(str(message))


def report_warning(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, float], None]]:
    """Gives `show(done, total)`. Only a terminal gets a bar, and it is erased at the end."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return

    from rich.console import Console
    from rich.progress import Progress

    # rich moves printed lines above the bar by sending them to its own stream, which is stderr.
    console = Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(title, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
