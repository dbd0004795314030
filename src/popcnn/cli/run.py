"""`popcnn run`."""

from __future__ import annotations

import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from popcnn.cli import options
from popcnn.cli.options import ModelFlags, option, takes_model
from popcnn.cli.terminal import progress_bar, report_error, report_warning
from popcnn.errors import require_extra

if TYPE_CHECKING:
    from popcnn.bulk.run import Destinations, Run

Threshold = Annotated[
    float | None,
    option("--threshold", "T", "Least score of a box; by default, 0.25.", min=0, max=1),
]
Iou = Annotated[
    float | None,
    option("--iou", "X", "Most overlap with a better box; by default, the head's.", min=0, max=1),
]
DistanceIou = Annotated[
    bool | None,
    option(
        "--distance-iou/--no-distance-iou",
        None,
        "Take the distance between centres off the overlap; by default, as the model says.",
    ),
]
Coco = Annotated[
    Path | None,
    option("--coco", "FILE", "Write the boxes as COCO results.", readable=False),
]
Draw = Annotated[
    Path | None,
    option("--draw", "DIR", "Draw the boxes; for one video, DIR may be FILE.mp4.", readable=False),
]
Output = Annotated[
    Path | None,
    option("--output", "FILE", "Write a .jsonl, .csv or .parquet file.", readable=False),
]
NoOutputs = Annotated[
    bool, option("--no-outputs", None, "Give a classifier's best class without its raw outputs.")
]
Decoder = Annotated[
    Literal["pillow", "gpu"],
    option("--decoder", None, "What decodes and resizes JPEGs.", case_sensitive=False),
]
Resume = Annotated[
    bool, option("--resume", None, "Continue an unfinished --output, --coco or --draw.")
]
Ray = Annotated[str | None, option("--ray", "ADDRESS", "Run on a Ray cluster; local starts one.")]


@takes_model()
def run(
    flags: ModelFlags,
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Images, folders of images, videos or .npy files.", readable=False),
    ],
    threshold: Threshold = None,
    iou: Iou = None,
    distance_iou: DistanceIou = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    decoder: Decoder = "pillow",
    json: options.Json = False,
    no_outputs: NoOutputs = False,
    coco: Coco = None,
    draw: Draw = None,
    output: Output = None,
    resume: Resume = False,
    overwrite: options.Overwrite = False,
    ray: Ray = None,
) -> None:
    """Classify images, arrays or videos, or find the objects in them."""
    from popcnn.bulk.inputs import ErrorCount
    from popcnn.bulk.job import Job
    from popcnn.bulk.predictor import is_detector
    from popcnn.bulk.rows import RowFormat
    from popcnn.bulk.run import Destinations, Run
    from popcnn.graph.families import head_advice
    from popcnn.runtime.model import network_of
    from popcnn.vision.classifier import is_classifier
    from popcnn.vision.videos import is_video

    to = Destinations(output, coco, draw, resume, overwrite)
    _check_destinations(to)
    videos = [path for path in inputs if is_video(path) and not path.is_dir()]
    if videos:
        _check_videos(len(inputs), draw, ray)
    if ray is not None:
        if not ray.strip():
            raise typer.BadParameter("it is HOST:PORT, auto or local", param_hint="--ray")
        require_extra("ray", "ray", "--ray")
    model = flags.open()
    given = {"threshold": threshold, "iou": iou, "distance_iou": distance_iou}
    selection = {name: value for name, value in given.items() if value is not None}
    draws_classes = videos == inputs and is_classifier(network_of(model))
    if not is_detector(model) and (selection or coco or (draw and not draws_classes)):
        flag = next(iter(selection), "coco" if coco else "draw").replace("_", "-")
        if flag == "distance-iou" and not distance_iou:
            flag = "no-distance-iou"
        network = network_of(model)
        advice = "Give its --mean and --scale" if network.heads else head_advice(network.graph)
        raise typer.BadParameter(
            f"it is for detectors that take images, and {flags.source} is not one. {advice}",
            param_hint=f"--{flag}",
        )
    if no_outputs and not is_classifier(network_of(model)):
        raise typer.BadParameter(
            f"it is for classifiers, and {flags.source} is not one", param_hint="--no-outputs"
        )
    kind = output.suffix.lower() if output else "json" if json else "text"
    rows = RowFormat(kind, is_detector(model), not no_outputs, has_times=bool(videos))
    errors = ErrorCount(report_error)
    job = Job(model, rows, device, threads, precision, decoder, selection)
    work = Run(job, inputs, flags.files, to, errors, report_warning)
    with work.opened() as has_work_left:
        if has_work_left:
            _show_results(work, ray, prints_rows=output is None)
    raise typer.Exit(1 if errors.count else 0)


def _check_destinations(to: Destinations) -> None:
    flag = "--resume" if to.resume else "--overwrite"
    if (to.resume or to.overwrite) and not to:
        raise typer.BadParameter("it needs --output, --coco or --draw", param_hint=flag)
    if to.resume and to.overwrite:
        raise typer.BadParameter(
            "it cannot go with --overwrite, which starts from the beginning", param_hint=flag
        )
    if to.coco:
        options.require_suffix(to.coco, (".json",), "--coco")
    if to.output:
        options.require_suffix(to.output, (".jsonl", ".csv", ".parquet"), "--output")
        if to.output.suffix.lower() == ".parquet":
            require_extra("parquet", "pyarrow", "Parquet")


def _check_videos(inputs: int, draw: Path | None, ray: str | None) -> None:
    from popcnn.vision.videos import is_video, require_pyav

    require_pyav()
    if ray is not None:
        raise typer.BadParameter("it is for images and arrays, not videos", param_hint="--ray")
    if draw and is_video(draw):
        options.require_suffix(draw, (".mp4",), "--draw")
        if inputs > 1:
            raise typer.BadParameter("for several inputs, name a folder", param_hint="--draw")


def _show_results(work: Run, ray: str | None, prints_rows: bool) -> None:
    pipe = None if sys.stdout.isatty() else sys.stdout  # on a terminal, the bar replaces stdout
    with ExitStack() as stack:
        if ray and pipe:  # Ray prints a message when a worker is lost, which is no result
            stack.enter_context(redirect_stdout(sys.stderr))
        with options.opening_device():
            results = stack.enter_context(work.started(ray))
        show = stack.enter_context(progress_bar("Running"))  # its thread starts after the fork
        for result in results:
            if prints_rows:
                print(result.text, end="", file=pipe or sys.stdout, flush=True)
            show(work.inputs_done + work.video_share, work.listing.inputs)
