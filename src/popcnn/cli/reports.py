"""The commands that only report: `summary`, `bench`, `devices`, `check` and `eval`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from popcnn.cli import options
from popcnn.cli.options import OF_IMAGES, ModelFlags, option, takes_model
from popcnn.cli.run import Decoder, DistanceIou, Iou
from popcnn.cli.terminal import print_json, print_result, progress_bar, report_error, report_warning
from popcnn.errors import InputError
from popcnn.tables import format_table, printable

if TYPE_CHECKING:
    from popcnn.bulk.job import Job
    from popcnn.graph.tensor import Array
    from popcnn.plan.summary import StageProfile

_WIDEST_MATRIX, _LISTED_CONFUSIONS = 30, 20

AgainstSource = Annotated[
    bool,
    option(
        "--against-source", None, "Compare an ONNX model with ONNX Runtime or the QONNX executor."
    ),
]
Data = Annotated[
    Path,
    option(
        "--data", "PATH", "As for train; for a detector, COCO, YOLO or VOC labels.", readable=False
    ),
]
Split = Annotated[
    str | None, option("--split", "NAME", "Of a detector's data; by default, test or else val.")
]
Images = Annotated[
    Path | None, option("--images", "DIR", "Where a COCO file's images are.", readable=False)
]
Threshold = Annotated[
    float | None,
    option("--threshold", "T", "Least score of a box; by default, 0.001.", min=0, max=1),
]


@takes_model(without=OF_IMAGES)
def summary(
    flags: ModelFlags,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    json: options.Json = False,
) -> None:
    """Show each stage's precision, kernel, MACs and bytes."""
    table = options.compile_model(flags.open(), device, threads, precision).summary()
    print_result(json, table.as_dict(), str(table).splitlines())


@takes_model(without=OF_IMAGES)
def bench(
    flags: ModelFlags,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    batch: options.Batch = 1,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each stage.")] = False,
    json: options.Json = False,
) -> None:
    """Time a model on random input, from NumPy array to NumPy array."""
    from popcnn.runtime.random_inputs import random_floats, random_pixels
    from popcnn.timing import median_seconds

    model = flags.open()
    engine = options.compile_model(model, device, threads, precision)
    inputs = random_pixels(model, batch) if model.preprocessing else random_floats(model, batch)
    stages = engine.profile(*inputs) if profile else []
    seconds, summary = median_seconds(lambda: engine(*inputs)), engine.summary()
    if json:
        figures = {"batch": batch, "seconds": seconds, "images_per_second": batch / seconds}
        extra = {"stages": [dataclasses.asdict(stage) for stage in stages]} if profile else {}
        print_json({"device": summary.device, "input": summary.input, **figures, **extra})
        return
    print(f"{summary.device}, {summary.input} input, batch {batch:,}")
    print(f"{seconds * 1e3:,.3f} ms a batch (median), {batch / seconds:,.1f} images a second")
    if profile:
        header = ("stage", "kernel", "ms", "GMAC/s", "of ceiling")
        print(format_table([header, *map(_profile_row, stages)], "<<>>>"))


def _profile_row(stage: StageProfile) -> tuple[str, ...]:
    rate = f"{stage.macs_per_second / 1e9:,.1f}" if stage.macs_per_second else "-"
    share = "-" if stage.share_of_ceiling is None else f"{stage.share_of_ceiling:.0%}"
    return stage.name, stage.kernel, f"{stage.seconds * 1e3:,.4f}", rate, share


def devices(json: options.Json = False) -> None:
    """List the devices, and what a missing one needs."""
    from popcnn.runtime.devices import list_devices

    statuses = list_devices()
    rows = [(s.name, "ready" if s.available else "missing", s.description) for s in statuses]
    records = [dataclasses.asdict(status) for status in statuses]
    print_result(json, records, format_table(rows, "<<<").splitlines())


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
        from popcnn.bulk.inputs import for_each_batch

        with progress_bar("Checking") as show:
            failures = for_each_batch(
                inputs, model, lambda x: comparison.include([x]), report_error, show
            )
    else:
        comparison.include_random(batch)
    if not comparison.inputs:
        raise InputError("there was no input to check")
    report = comparison.report()
    print_result(json, report.record, report.lines)
    raise typer.Exit(0 if report.agrees and not failures else 1)


@takes_model()
def evaluate(
    flags: ModelFlags,
    data: Data,
    split: Split = None,
    images: Images = None,
    threshold: Threshold = None,
    iou: Iou = None,
    distance_iou: DistanceIou = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    decoder: Decoder = "pillow",
    json: options.Json = False,
) -> None:
    """Give a classifier's accuracy and confusions, or a detector's mAP."""
    from popcnn.bulk.job import Job
    from popcnn.runtime.model import network_of

    job = Job(flags.open(), None, device, threads, precision, decoder)
    network = network_of(job.model)
    selection = {"threshold": threshold, "iou": iou, "distance_iou": distance_iou}
    if network.heads or network.lacks_head:
        _score_detector(dataclasses.replace(job, selection=selection), data, split, images, json)
    for name, value in (selection | {"split": split, "images": images}).items():
        if value is not None:
            raise typer.BadParameter(
                f"it is for detectors, and {flags.source} is not one",
                param_hint=f"--{name.replace('_', '-')}",
            )
    _score_classifier(job, data, json)


def _score_detector(
    job: Job, data: Path, split: str | None, images: Path | None, json: bool
) -> NoReturn:
    from popcnn.bulk.inputs import ErrorCount
    from popcnn.bulk.job import run_locally
    from popcnn.data.detector_evaluation import DetectorEvaluation

    errors = ErrorCount(report_error)
    work = DetectorEvaluation(job, data, split, images, errors.report, report_warning)
    with ExitStack() as stack:
        with options.opening_device():
            results = stack.enter_context(run_locally(work.job, work.chunks()))
        show = stack.enter_context(progress_bar("Evaluating"))  # its thread starts after the fork
        scores = work.score(results, show)
    print_result(json, scores.as_dict(), str(scores).split("\n"))
    raise typer.Exit(1 if errors.count else 0)


def _score_classifier(job: Job, data: Path, json: bool) -> NoReturn:
    from popcnn.bulk.inputs import ErrorCount
    from popcnn.bulk.rows import TOP
    from popcnn.data.dataset import DataSummary
    from popcnn.data.evaluation import classify, evaluate_classifier, open_test_set

    model, errors = job.model, ErrorCount(report_error)
    examples, source = open_test_set(data, model, errors.report)
    for reason in source.skipped:
        report_warning(f"left out: {reason}")
    with ExitStack() as stack:
        with options.opening_device():
            results = stack.enter_context(classify(job, examples))
        show = stack.enter_context(progress_bar("Evaluating"))  # its thread starts after the fork
        matrix, top5 = evaluate_classifier(
            model, examples, results, errors.report, report_warning, show
        )
    names = model.labels or [str(number) for number in range(len(matrix))]
    right, total = int(matrix.trace()), int(matrix.sum())
    origin = examples.origin if source.test else f"all of {examples.origin}"
    used = DataSummary(names, {"test": (origin, matrix.sum(axis=1))}, source.unused)
    if json:
        counts = {"accuracy": right / total, "correct": right, "total": total}
        counts |= {"top5_accuracy": top5 / total, "top5_correct": top5}
        print_json(counts | {"labels": names, "confusion": matrix.tolist(), "data": used.record()})
    else:
        print(f"accuracy {right / total:.2%} ({right:,} of {total:,} images)")
        if len(matrix) > TOP:
            print(f"top-5 accuracy {top5 / total:.2%} ({top5:,} of {total:,} images)")
        print(*map(printable, used.lines()), "", sep="\n")
        print((_matrix if len(matrix) <= _WIDEST_MATRIX else _commonest_mistakes)(matrix, names))
    raise typer.Exit(1 if errors.count else 0)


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
