"""`popcnn summary`."""

from __future__ import annotations

from popcnn.cli import options
from popcnn.cli.terminal import print_json


def summary(
    source: options.Source,
    weights: options.Weights = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Show each stage's precision, kernel, MACs and bytes."""
    model = options.open_model(source, weights, mean, scale)
    table = options.compile_model(model, device, threads).summary()
    if json:
        print_json(table.as_dict())
    else:
        print(table)
