"""`popcnn devices`."""

from __future__ import annotations

import dataclasses

from popcnn.cli import options
from popcnn.cli.terminal import print_json
from popcnn.tables import format_table


def devices(json: options.Json = False) -> None:
    """List the devices, and what a missing one needs."""
    from popcnn.runtime.devices import list_devices

    statuses = list_devices()
    if json:
        print_json([dataclasses.asdict(status) for status in statuses])
    else:
        rows = [(s.name, "ready" if s.available else "missing", s.description) for s in statuses]
        print(format_table(rows, "<<<"))
