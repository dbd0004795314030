"""`popcnn check`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from popcnn import InputError
from popcnn.cli import options
from popcnn.cli.comparison import Difference, first_difference
from popcnn.cli.inputs import InputFiles, random_inputs
from popcnn.cli.terminal import print_json, progress_bar
from popcnn.graph.tensor import Array


def check(
    source: options.Source,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(help="As for run; by default, random inputs.", readable=False),
    ] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    resize: options.Resize = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    batch: options.Batch = 4,
    json: options.Json = False,
) -> None:
    """Compare every layer on a device with the NumPy reference."""
    model = options.open_model(source, weights, mean, scale, resize)
    engine = options.compile_model(model, device, threads)
    checked, difference = 0, None

    def compare(*arrays: Array) -> None:
        nonlocal checked, difference
        if difference is None:
            difference = first_difference(model, engine, arrays)
            checked += len(arrays[0])

    files = InputFiles(inputs or [], model)
    with progress_bar("Checking") as show:
        files.feed(lambda origins, array: compare(array), show)
    if not inputs:
        compare(*random_inputs(model, batch, pixels=False))
        if model.preprocessing:
            compare(*random_inputs(model, batch, pixels=True))
    if not checked:
        raise InputError("there was no input to check")
    where = engine.summary().device
    if json:
        found = dataclasses.asdict(difference) if difference else None
        print_json({"device": where, "inputs": checked, "difference": found})
    elif difference:
        print(f"{where} differs from the reference. {_explain(difference)}")
    else:
        print(f"{where} agrees with the reference at every layer, on {checked:,} input(s)")
    raise typer.Exit(1 if difference or files.failures else 0)


def _explain(difference: Difference) -> str:
    text = (
        f"The first layer that differs is {difference.layer!r}: "
        f"{difference.count:,} of {difference.total:,} values"
    )
    if difference.margin is not None:
        text += f", whose inputs lie within {difference.margin:.3g} of their thresholds"
    elif difference.largest is not None:
        text += f", by up to {difference.largest:.3g}"
    if difference.within_rounding:
        text += (
            ". The order of a float sum can cause that. An integer mean and a scale that is a "
            "power of two make the sums of pixels exact"
        )
    return text
