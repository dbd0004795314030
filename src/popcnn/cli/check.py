"""`popcnn check`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from popcnn import InputError
from popcnn.cli import options
from popcnn.cli.comparison import FLOAT_TOLERANCE, HALF_TOLERANCE, Comparison, Difference
from popcnn.cli.inputs import InputFiles, random_inputs
from popcnn.cli.terminal import print_json, progress_bar


def check(
    source: options.Source,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(help="As for run; by default, random inputs.", readable=False),
    ] = None,
    weights: options.Weights = None,
    input_shape: options.InputShape = None,
    pad_value: options.PadValue = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    resize: options.Resize = None,
    interpolation: options.Interpolation = None,
    bgr: options.Bgr = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    batch: options.Batch = 4,
    json: options.Json = False,
) -> None:
    """Compare every layer on a device with the NumPy reference."""
    model = options.open_model(
        source,
        weights,
        mean,
        scale,
        resize,
        interpolation=interpolation,
        bgr=bgr,
        input_shape=input_shape,
        pad_value=pad_value,
    )
    engine = options.compile_model(model, device, threads, precision)
    halves = precision.strip().endswith("16")
    comparison = Comparison(model, engine, HALF_TOLERANCE if halves else FLOAT_TOLERANCE)
    files = InputFiles(inputs or [], model)
    with progress_bar("Checking") as show:
        files.feed(lambda origins, array: comparison.include([array]), show)
    if not inputs:
        comparison.include(random_inputs(model, batch, pixels=False))
        if model.preprocessing:
            comparison.include(random_inputs(model, batch, pixels=True))
    checked, difference = comparison.inputs, comparison.difference
    if not checked:
        raise InputError("there was no input to check")
    where = engine.summary().device
    if json:
        found = dataclasses.asdict(difference) if difference else None
        floats = {"float_error": comparison.float_error, "tolerance": comparison.tolerance}
        print_json({"device": where, "inputs": checked, "difference": found, **floats})
    elif difference:
        print(f"{where} differs from the reference. {_explain(difference)}")
    else:
        print(f"{where} agrees with the reference at every layer, on {checked:,} input(s)")
        if comparison.float_error:
            print(
                f"Floats differ by at most {comparison.float_error:.2g} of their layer's largest "
                f"value, and {comparison.tolerance:g} is allowed"
            )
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
