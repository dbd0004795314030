"""`popcnn run`."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from popcnn.cli import options
from popcnn.cli.model_flags import ModelFlags, takes_model
from popcnn.extras import require_extra

Threshold = Annotated[
    float | None,
    options.option("--threshold", "T", "Least score of a box; by default, 0.25.", min=0, max=1),
]
Iou = Annotated[
    float | None,
    options.option("--iou", "X", "Most overlap with a better box; by default, 0.45.", min=0, max=1),
]
DistanceIou = Annotated[
    bool | None, options.option("--distance-iou", None, "Suppress as Darknet's greedynms does.")
]
Coco = Annotated[
    Path | None,
    options.option("--coco", "FILE", "Write the boxes as COCO results.", readable=False),
]
Draw = Annotated[
    Path | None,
    options.option("--draw", "DIR", "Write each picture with its boxes drawn.", readable=False),
]
Output = Annotated[
    Path | None,
    options.option("--output", "FILE", "Write a .jsonl, .csv or .parquet file.", readable=False),
]
Resume = Annotated[bool, options.option("--resume", None, "Continue an unfinished --output.")]
Overwrite = Annotated[bool, options.option("--overwrite", None, "Replace an earlier --output.")]
Ray = Annotated[
    str | None, options.option("--ray", "ADDRESS", "Run on a Ray cluster; local starts one.")
]


@takes_model()
def run(
    flags: ModelFlags,
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Pictures, folders of pictures, or .npy files.", readable=False),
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
    overwrite: Overwrite = False,
    ray: Ray = None,
) -> None:
    """Classify pictures or arrays, or find the objects in them."""
    from popcnn.bulk.answerer import finds_boxes
    from popcnn.bulk.job import Job
    from popcnn.bulk.result_file import open_result_file
    from popcnn.cli.bulk_run import Run, encoder

    _check_output(output, resume, overwrite, has_other_files=bool(coco or draw))
    if ray is not None:
        if not ray.strip():
            raise typer.BadParameter("it is HOST:PORT, auto or local", param_hint="--ray")
        require_extra("ray", "ray", "--ray")
    model = flags.open()
    given = {"threshold": threshold, "iou": iou, "distance_iou": distance_iou}
    selection = {name: value for name, value in given.items() if value is not None}
    if not finds_boxes(model) and (selection or coco or draw):
        flag = next(iter(selection), "coco" if coco else "draw").replace("_", "-")
        raise typer.BadParameter(
            f"it is for detectors that take pictures, and {flags.source} is not one",
            param_hint=f"--{flag}",
        )
    encode = encoder(output, json, finds_boxes(model))
    job = Job(model, encode, device, threads, precision, selection, bool(coco or draw), bool(draw))
    with ExitStack() as stack:
        file = stack.enter_context(open_result_file(output, resume, overwrite)) if output else None
        failures = Run(job, inputs, file, coco, draw, ray).to_the_end()
    raise typer.Exit(1 if failures else 0)


def _check_output(
    output: Path | None, resume: bool, overwrite: bool, has_other_files: bool
) -> None:
    flag = "--resume" if resume else "--overwrite"
    if output is None:
        if resume or overwrite:
            raise typer.BadParameter("it needs --output", param_hint=flag)
        return
    options.require_suffix(output, (".jsonl", ".csv", ".parquet"), "--output")
    if resume and (overwrite or has_other_files):
        raise typer.BadParameter(
            "it cannot go with --overwrite, --coco or --draw, which start from the beginning",
            param_hint=flag,
        )
    if output.suffix.lower() == ".parquet":
        require_extra("parquet", "pyarrow", "Parquet")
