"""`popcnn run`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from popcnn.cli import options
from popcnn.cli.model_flags import ModelFlags, takes_model

if TYPE_CHECKING:
    from popcnn import Model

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
) -> None:
    """Classify pictures or arrays, or find the objects in them."""
    from popcnn.cli.classify import classify
    from popcnn.cli.inputs import InputFiles

    model = flags.open()
    given = {"threshold": threshold, "iou": iou, "distance_iou": distance_iou}
    selection = {name: value for name, value in given.items() if value is not None}
    finds_boxes = bool(model._network.heads and model.preprocessing)
    if not finds_boxes and (selection or coco or draw):
        flag = next(iter(selection), "coco" if coco else "draw").replace("_", "-")
        raise typer.BadParameter(
            f"it is for detectors that take pictures, and {flags.source} is not one",
            param_hint=f"--{flag}",
        )
    files = InputFiles(inputs, model, skipped_folder=draw)
    if finds_boxes:
        from popcnn.cli.detect import detect

        settings = {"device": device, "threads": threads, "precision": precision, **selection}
        detect(model, files, settings, json, coco, draw)
    else:
        classify(_with_one_row_an_image(model), files, device, threads, precision, json)
    raise typer.Exit(1 if files.failures else 0)


def _with_one_row_an_image(model: Model) -> Model:
    from popcnn import Model

    network = model._network
    if network.interface is None:
        return model
    return Model(replace(network, interface=network.interface.with_rows(network.graph)))
