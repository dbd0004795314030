"""`popcnn summary`."""

from __future__ import annotations

from popcnn.cli import options
from popcnn.cli.model_flags import OF_IMAGES, ModelFlags, takes_model
from popcnn.cli.terminal import print_json


@takes_model(without=OF_IMAGES)
def summary(
    flags: ModelFlags,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    json: options.Json = False,
) -> None:
    """Show each stage's precision, kernel, MACs and bytes."""
    model = flags.open()
    table = options.compile_model(model, device, threads, precision).summary()
    if json:
        print_json(table.as_dict())
    else:
        print(table)
