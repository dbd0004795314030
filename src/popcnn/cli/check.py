"""`popcnn check`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from popcnn.cli import options
from popcnn.cli.model_flags import ModelFlags, takes_model
from popcnn.cli.terminal import print_json, progress_bar
from popcnn.errors import InputError
from popcnn.tables import printable

if TYPE_CHECKING:
    from popcnn import Model
    from popcnn.cli.comparison import Comparison, Difference
    from popcnn.cli.output_errors import OutputErrors
    from popcnn.cli.source_comparison import SourceComparison
    from popcnn.graph.tensor import Array

AgainstSource = Annotated[
    bool,
    options.option(
        "--against-source", None, "Compare an ONNX model with ONNX Runtime or the QONNX executor."
    ),
]


@takes_model(without=("labels",))
def check(
    flags: ModelFlags,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(help="As for run; by default, random inputs.", readable=False),
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    batch: options.Batch = 4,
    against_source: AgainstSource = False,
    json: options.Json = False,
) -> None:
    """Compare a device with the reference, or a model with its source."""
    from popcnn.cli.comparison import FLOAT_TOLERANCE, HALF_TOLERANCE, Comparison
    from popcnn.cli.input_values import random_values

    if against_source and not flags.is_onnx:
        raise InputError(
            f"{flags.source} is not an ONNX model, so there is no source to run. Name the "
            f".onnx file that it came from, or leave out --against-source"
        )
    model = flags.open()
    engine = options.compile_model(model, device, threads, precision)
    halves = precision.strip().endswith("16")
    tolerance, where = HALF_TOLERANCE if halves else FLOAT_TOLERANCE, engine.summary().device
    if against_source:
        from popcnn.cli.source_comparison import SourceComparison
        from popcnn.cli.source_runtimes import open_runtime

        runtime = open_runtime(Path(flags.source), model)
        with_source = SourceComparison(model, engine, runtime, tolerance)
        floats = None if inputs else random_values(model, batch, runtime.levels)
        failures = _feed(with_source, model, inputs, floats)
        with_source.allow_for_rounding()
        agrees = _report_source(with_source, where, json)
    else:
        with_reference = Comparison(model, engine, tolerance)
        floats = None if inputs else random_values(model, batch)
        failures = _feed(with_reference, model, inputs, floats)
        agrees = _report_reference(with_reference, where, json)
    raise typer.Exit(0 if agrees and not failures else 1)


def _feed(
    comparison: Comparison | SourceComparison,
    model: Model,
    paths: list[Path] | None,
    floats: list[Array] | None,
) -> int:
    """Feeds the files, or random floats and as many pixels. Gives the number of bad files."""
    from popcnn.cli.inputs import InputFiles, random_inputs

    files = InputFiles(paths or [], model)
    with progress_bar("Checking") as show:
        files.feed(lambda origins, array: comparison.include([array]), show)
    if floats:
        comparison.include(floats)
        if model.preprocessing:
            comparison.include(random_inputs(model, len(floats[0]), pixels=True))
    if not comparison.inputs:
        raise InputError("there was no input to check")
    return files.failures


def _report_reference(comparison: Comparison, where: str, json: bool) -> bool:
    checked, difference = comparison.inputs, comparison.difference
    if json:
        found = dataclasses.asdict(difference) if difference else None
        floats = {"float_error": comparison.float_error, "tolerance": comparison.tolerance}
        print_json({"device": where, "inputs": checked, "difference": found, **floats})
    elif difference:
        print(f"{where} differs from the reference. {_explain(difference)}")
        if difference.within_rounding:
            print(
                "An integer mean and a scale that is a power of two make the sums of pixels exact"
            )
    else:
        print(f"{where} agrees with the reference at every layer, on {checked:,} input(s)")
        if comparison.float_error:
            print(
                f"Floats differ by at most {comparison.float_error:.2g} of their layer's largest "
                f"value, and {comparison.tolerance:g} is allowed"
            )
    return difference is None


def _report_source(comparison: SourceComparison, where: str, json: bool) -> bool:
    checked, agrees, same_labels = comparison.inputs, comparison.agrees, comparison.same_labels
    difference = None if agrees else comparison.first_difference()
    if json:
        print_json(
            {
                "device": where,
                "source": comparison.runtime.name,
                "inputs": checked,
                "agrees": agrees,
                "same_labels": same_labels,
                "tolerance": comparison.tolerance,
                "outputs": [output.as_dict() for output in comparison.outputs],
                "difference": dataclasses.asdict(difference) if difference else None,
            }
        )
        return agrees
    verb = "agrees with" if agrees else "differs from"
    print(f"{where} {verb} {comparison.runtime.name} on {checked:,} input(s)")
    for output in comparison.outputs:
        print(printable(f"Output {output.name!r}: {_describe(output)}"))
        if moved := comparison.rounding.get(output.name):
            print(f"In the source itself, the last bits of the weights move it by {moved:.3g}")
    if same_labels is not None:
        print(f"The label is the same for {same_labels:,} of {checked:,}")
    if difference:
        print(_explain(difference))
    return agrees


def _describe(output: OutputErrors) -> str:
    if not output.error:
        return "equal"
    text = f"the largest error is {output.error:.3g}"
    if output.step is not None:
        return (
            f"{text}; {output.past_a_step:,} of {output.values:,} values are off by more than "
            f"one step of {output.step:.3g}, and {output.MOST_PAST_A_STEP:.0%} may be"
        )
    if not output.tolerance:
        return f"{text}, and integers must be equal"
    return f"{text} in values of up to {output.largest:.3g}, and {output.allowed:.3g} is allowed"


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
        text += ". The order of a float sum can cause that"
    return text
