"""`popcnn convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from popcnn.cli import options
from popcnn.cli.terminal import print_json
from popcnn.tables import printable


def convert(
    source: options.Source,
    output: Annotated[Path, typer.Argument(help="The .popcnn file to write.", readable=False)],
    weights: options.Weights = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    resize: options.Resize = None,
    labels: options.Labels = None,
    json: options.Json = False,
) -> None:
    """Save a model, its preprocessing and labels as one .popcnn file."""
    # A slip such as `convert net.toml weights.csv` must not overwrite the weights.
    if output.suffix.lower() != ".popcnn":
        raise typer.BadParameter(f"{str(output)!r} must end in .popcnn", param_hint="OUTPUT")
    options.open_model(source, weights, mean, scale, resize, labels).save(output)
    size = output.stat().st_size
    if json:
        print_json({"path": str(output), "bytes": size})
    else:
        print(printable(f"wrote {output} ({size:,} bytes)"))
