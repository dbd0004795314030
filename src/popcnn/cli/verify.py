"""The commands that say whether a model's results are right: `check` and `eval`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from popcnn.cli import options
from popcnn.cli.inputs import read_batches
from popcnn.cli.model_flags import ModelFlags, takes_model
from popcnn.cli.options import option
from popcnn.cli.terminal import print_json, print_lines, progress_bar, report_error, report_warning
from popcnn.errors import InputError
from popcnn.tables import format_table

if TYPE_CHECKING:
    from popcnn.graph.tensor import Array

_WIDEST_MATRIX, _LISTED_CONFUSIONS = 30, 20

AgainstSource = Annotated[
    bool,
    option(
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
    from popcnn.runtime.check import Comparison, ReferenceComparison, tolerance_for

    if against_source and not flags.is_onnx:
        raise InputError(
            f"{flags.source} is not an ONNX model, so there is no source to run. Name the "
            f".onnx file that it came from, or leave out --against-source"
        )
    model = flags.open()
    engine = options.compile_model(model, device, threads, precision)
    comparison: Comparison
    if against_source:
        from popcnn.runtime.check_source import SourceComparison

        comparison = SourceComparison(model, engine, tolerance_for(precision), Path(flags.source))
    else:
        comparison = ReferenceComparison(model, engine, tolerance_for(precision))
    failures = 0
    if inputs:
        failures = read_batches(inputs, model, lambda x: comparison.include([x]), "Checking")
    else:
        comparison.include_random(batch)
    if not comparison.inputs:
        raise InputError("there was no input to check")
    report = comparison.report()
    if json:
        print_json(report.record)
    else:
        print_lines(report.lines)
    raise typer.Exit(0 if report.agrees and not failures else 1)


@takes_model()
def evaluate(
    flags: ModelFlags,
    data: options.Data,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    json: options.Json = False,
) -> None:
    """Give a classifier's accuracy and confusion matrix on labelled images."""
    from popcnn.data.dataset import DataSummary
    from popcnn.data.evaluation import confusion_matrix, open_test_set

    model = flags.open()
    failures = []

    def fail(reason: str) -> None:
        failures.append(reason)
        report_error(reason)

    examples, source = open_test_set(data, model, fail)
    for reason in source.skipped:
        report_warning(f"left out: {reason}")
    engine = options.compile_model(model, device, threads, precision)
    with progress_bar("Evaluating") as show:
        matrix = confusion_matrix(model, engine, examples, fail, show)
    names = model.labels or [str(number) for number in range(len(matrix))]
    right, total = int(matrix.trace()), int(matrix.sum())
    origin = examples.origin if source.test else f"all of {examples.origin}"
    used = DataSummary(names, {"test": (origin, matrix.sum(axis=1))}, source.unused)
    if json:
        counts = {"accuracy": right / total, "correct": right, "total": total}
        print_json(counts | {"labels": names, "confusion": matrix.tolist(), "data": used.record()})
    else:
        print(f"accuracy {right / total:.2%} ({right:,} of {total:,} images)")
        print_lines([*used.lines(), ""])
        print((_matrix if len(matrix) <= _WIDEST_MATRIX else _commonest_mistakes)(matrix, names))
    raise typer.Exit(1 if failures else 0)


def _matrix(matrix: Array, names: Sequence[str]) -> str:
    rows = [["", "true class \\ answer", *map(str, range(len(matrix))), "right"]]
    for number, (name, counts) in enumerate(zip(names, matrix.tolist(), strict=True)):
        share = f"{counts[number] / sum(counts):.1%}" if any(counts) else "-"
        rows.append([str(number), name, *map(str, counts), share])
    return format_table(rows, "><" + ">" * (len(matrix) + 1))


def _commonest_mistakes(matrix: Array, names: Sequence[str]) -> str:
    mistakes = [(a, b) for a, b in zip(*matrix.nonzero(), strict=True) if a != b]
    mistakes.sort(key=lambda pair: -matrix[pair])
    rows = [(names[a], names[b], str(matrix[a, b])) for a, b in mistakes[:_LISTED_CONFUSIONS]]
    table = format_table([("true class", "answer", "images"), *rows], "<<>")
    return f"The commonest mistakes; --json gives the whole matrix\n{table}"
