"""`popcnn summary`."""

from __future__ import annotations

from popcnn.cli import options
from popcnn.cli.terminal import print_json


def summary(
    source: options.Source,
    weights: options.Weights = None,
    input_shape: options.InputShape = None,
    pad_value: options.PadValue = None,
    zero_sign: options.ZeroSign = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    json: options.Json = False,
) -> None:
    """Show each stage's precision, kernel, MACs and bytes."""
    model = options.open_model(
        source,
        weights,
        mean,
        scale,
        input_shape=input_shape,
        pad_value=pad_value,
        zero_sign=zero_sign,
    )
    table = options.compile_model(model, device, threads, precision).summary()
    if json:
        print_json(table.as_dict())
    else:
        print(table)
