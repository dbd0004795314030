"""`popcnn train`."""

from __future__ import annotations

import importlib.util
import math
from pathlib import Path
from typing import Annotated

import typer

from popcnn import InputError, PopcnnError
from popcnn.cli import options
from popcnn.cli.options import option

Out = Annotated[Path, option("--out", "FILE", "The .popcnn file to write.", readable=False)]
Net = Annotated[str, option("--net", "NAME", "A network of popcnn.nn.zoo.")]
Epochs = Annotated[
    int | None, option("--epochs", "N", "Passes over the data; by default, 20.", min=1)
]
Steps = Annotated[int | None, option("--steps", "N", "Batches, in place of --epochs.", min=1)]
Batch = Annotated[int, option("--batch", "N", "Pictures a step, over all workers.", min=2)]
LearningRate = Annotated[float, option("--learning-rate", "RATE", "Adam's, at its peak.")]
Shift = Annotated[
    int | None,
    option("--shift", "N", "Move pictures by up to N pixels; by default, 1/16.", min=0, max=2**16),
]
Flip = Annotated[bool, option("--flip", None, "Mirror half of the training pictures.")]
Seed = Annotated[int, option("--seed", "N", "Of the weights and the order.", min=0, max=2**63 - 1)]
InputShape = Annotated[
    str | None, option("--input-shape", "C,H,W", "The shape that pictures are stretched to.")
]
Device = Annotated[str, option("--device", "NAME", "auto, cpu, cuda or cuda:N.")]
Resume = Annotated[bool, option("--resume", None, "Continue from the checkpoint beside --out.")]

_USUAL_EPOCHS = 20


def train(
    data: options.Data,
    out: Out,
    net: Net = "reactnet-tiny",
    epochs: Epochs = None,
    steps: Steps = None,
    batch: Batch = 128,
    learning_rate: LearningRate = 0.005,
    shift: Shift = None,
    flip: Flip = False,
    seed: Seed = 0,
    input_shape: InputShape = None,
    labels: options.Labels = None,
    device: Device = "auto",
    threads: options.Threads = None,
    resume: Resume = False,
    json: options.Json = False,
) -> None:
    """Train a binary classifier, and save it as a .popcnn file."""
    if out.suffix.lower() != ".popcnn":
        raise typer.BadParameter(f"{str(out)!r} must end in .popcnn", param_hint="--out")
    if epochs and steps:
        raise typer.BadParameter("give --epochs or --steps, not both")
    if not 0 < learning_rate < math.inf:
        raise typer.BadParameter("it must be above 0", param_hint="--learning-rate")
    shape = None if input_shape is None else options.parse_shape(input_shape)
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file with --out")
    if importlib.util.find_spec("torch") is None:
        raise PopcnnError("training needs PyTorch. Install popcnn with its train extra")

    from popcnn.cli.training_run import TrainingRun
    from popcnn.nn.training.recipe import Recipe

    run = TrainingRun(net, out, device, threads, resume, json)
    dataset = run.read(data, shape, labels)
    if shift is None:
        shift = min(dataset.input_shape[1:]) // 16
    recipe = Recipe(net, batch, learning_rate, shift, flip, seed)
    run.train(dataset, recipe, epochs or _USUAL_EPOCHS, steps)
