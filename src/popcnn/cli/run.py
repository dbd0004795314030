"""`popcnn run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from popcnn.cli import options
from popcnn.cli.model_flags import ModelFlags, takes_model
from popcnn.errors import require_extra

Threshold = Annotated[
    float | None,
    options.option("--threshold", "T", "Least score of a box; by default, 0.25.", min=0, max=1),
]
Iou = Annotated[
    float | None,
    options.option("--iou", "X", "Most overlap with a better box; by default, 0.45.", min=0, max=1),
]
DistanceIou = Annotated[
    bool | None,
    options.option(
        "--distance-iou/--no-distance-iou",
        None,
        "Take the distance between centres off the overlap; by default, as the model says.",
    ),
]
Coco = Annotated[
    Path | None,
    options.option("--coco", "FILE", "Write the boxes as COCO results.", readable=False),
]
Draw = Annotated[
    Path | None,
    options.option("--draw", "DIR", "Write each image with its boxes drawn.", readable=False),
]
Output = Annotated[
    Path | None,
    options.option("--output", "FILE", "Write a .jsonl, .csv or .parquet file.", readable=False),
]
Resume = Annotated[
    bool, options.option("--resume", None, "Continue an unfinished --output, --coco or --draw.")
]
Ray = Annotated[
    str | None, options.option("--ray", "ADDRESS", "Run on a Ray cluster; local starts one.")
]


@takes_model()
def run(
    flags: ModelFlags,
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Images, folders of images, or .npy files.", readable=False),
    ],
    threshold: Threshold = None,
    iou: Iou = None,
    distance_iou: DistanceIou = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    json: options.Json = False,
    coco: Coco = None,
    draw: Draw = None,
    output: Output = None,
    resume: Resume = False,
    overwrite: options.Overwrite = False,
    ray: Ray = None,
) -> None:
    """Classify images or arrays, or find the objects in them."""
    from popcnn.bulk.answerer import finds_boxes
    from popcnn.bulk.job import Job
    from popcnn.cli.bulk_run import Run, encoder

    _check_outputs(output, coco, draw, resume, overwrite)
    if ray is not None:
        if not ray.strip():
            raise typer.BadParameter("it is HOST:PORT, auto or local", param_hint="--ray")
        require_extra("ray", "ray", "--ray")
    model = flags.open()
    given = {"threshold": threshold, "iou": iou, "distance_iou": distance_iou}
    selection = {name: value for name, value in given.items() if value is not None}
    if not finds_boxes(model) and (selection or coco or draw):
        flag = next(iter(selection), "coco" if coco else "draw").replace("_", "-")
        if flag == "distance-iou" and not distance_iou:
            flag = "no-distance-iou"
        raise typer.BadParameter(
            f"it is for detectors that take images, and {flags.source} is not one",
            param_hint=f"--{flag}",
        )
    encode = encoder(output, json, finds_boxes(model))
    job = Job(model, encode, device, threads, precision, selection, bool(coco or draw), bool(draw))
    work = Run(job, inputs, flags.files, output, coco, draw, resume, overwrite, ray)
    raise typer.Exit(1 if work.to_the_end() else 0)


def _check_outputs(
    output: Path | None, coco: Path | None, draw: Path | None, resume: bool, overwrite: bool
) -> None:
    flag = "--resume" if resume else "--overwrite"
    if (resume or overwrite) and not (output or coco or draw):
        raise typer.BadParameter("it needs --output, --coco or --draw", param_hint=flag)
    if resume and overwrite:
        raise typer.BadParameter(
            "it cannot go with --overwrite, which starts from the beginning", param_hint=flag
        )
    if coco:
        options.require_suffix(coco, (".json",), "--coco")
    if output:
        options.require_suffix(output, (".jsonl", ".csv", ".parquet"), "--output")
        if output.suffix.lower() == ".parquet":
            require_extra("parquet", "pyarrow", "Parquet")
