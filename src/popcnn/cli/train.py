"""`popcnn train`: its flags and its printing. The run itself is `popcnn.training.loop`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from popcnn.cli import options, terminal
from popcnn.cli.options import option
from popcnn.errors import require_extra
from popcnn.files import require_replaceable
from popcnn.tables import printable


def _integer_option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return option(name, metavar, f"With --integer: {text}", case_sensitive=False, **settings)


Out = Annotated[Path, option("--out", "FILE", "The .popcnn file to write.", readable=False)]
Integer = Annotated[bool, option("--integer", None, "Train an int8 network with integers alone.")]
Net = Annotated[
    str | None,
    option(
        "--net",
        "NAME",
        "A network of popcnn.nn.zoo; by default, reactnet-tiny. With --integer: mlp, lenet, "
        "resnet8 or, by default, resnet20.",
    ),
]
Epochs = Annotated[
    int | None, option("--epochs", "N", "Passes over the data; by default, 20.", min=1)
]
Steps = Annotated[int | None, option("--steps", "N", "Batches, in place of --epochs.", min=1)]
Batch = Annotated[int, option("--batch", "N", "Images a step, over all workers.", min=2)]
LearningRate = Annotated[
    float | None, option("--learning-rate", "RATE", "Adam's, at its peak; by default, 0.005.")
]
Shift = Annotated[
    int | None,
    option("--shift", "N", "Move images by up to N pixels; by default, 1/16.", min=0, max=2**16),
]
Flip = Annotated[bool, option("--flip", None, "Mirror half of the training images.")]
Seed = Annotated[int, option("--seed", "N", "Of the weights and the order.", min=0, max=2**63 - 1)]
InputShape = Annotated[
    str | None, option("--input-shape", "C,H,W", "The shape that images are stretched to.")
]
Device = Annotated[
    str, option("--device", "NAME", "auto, cpu, cuda or cuda:N; with --integer, also reference.")
]
Resume = Annotated[bool, option("--resume", None, "Continue from the checkpoint beside --out.")]
Plot = Annotated[
    Path | None, option("--plot", "FILE", "Draw the loss and accuracy by epoch.", readable=False)
]
RateDivisor = Annotated[
    int | None,
    _integer_option("--rate-divisor", "N", "the first learning rate is 1/N; by default, 10."),
]
Momentum = Annotated[int | None, _integer_option("--momentum-percent", "N", "by default, 90.")]
DecayDivisor = Annotated[
    int | None,
    _integer_option("--decay-divisor", "N", "weight decay is 1/N (0: none); by default, 2000."),
]
Exponents = Annotated[
    Literal["exact", "lagging"] | None,
    _integer_option("--exponents", None, "from this step's values (the default), or the last's."),
]
Generator = Annotated[
    Literal["counter", "lfsr"] | None,
    _integer_option("--generator", None, "of stochastic rounding; by default, counter."),
]
Weights = Annotated[
    Literal["int32", "int8"] | None,
    _integer_option("--weight-type", None, "int32 masters (the default), or int8 weights alone."),
]

_USUAL_EPOCHS, _USUAL_LEARNING_RATE = 20, 0.005
_OWN_SUFFIXES = (".popcnn", ".checkpoint")


def train(
    data: options.Data,
    out: Out,
    integer: Integer = False,
    net: Net = None,
    epochs: Epochs = None,
    steps: Steps = None,
    batch: Batch = 128,
    learning_rate: LearningRate = None,
    shift: Shift = None,
    flip: Flip = False,
    seed: Seed = 0,
    input_shape: InputShape = None,
    labels: options.Labels = None,
    device: Device = "auto",
    threads: options.Threads = None,
    resume: Resume = False,
    overwrite: options.Overwrite = False,
    plot: Plot = None,
    json: options.Json = False,
    rate: RateDivisor = None,
    momentum: Momentum = None,
    decay: DecayDivisor = None,
    exponents: Exponents = None,
    generator: Generator = None,
    weights: Weights = None,
) -> None:
    """Train a binary or an int8 classifier into a .popcnn file."""
    from popcnn.integer import network, trainer
    from popcnn.training import loop
    from popcnn.training.report import Report

    integer_flags = {
        ("--rate-divisor", "rate"): rate,
        ("--momentum-percent", "momentum"): momentum,
        ("--decay-divisor", "decay"): decay,
        ("--exponents", "exponents"): exponents,
        ("--generator", "generator"): generator,
        ("--weight-type", "weights"): weights,
    }
    given = {names: value for names, value in integer_flags.items() if value is not None}
    if not integer and (given or net in network.NAMES):
        flag = next(iter(given))[0] if given else f"--net {net}"
        raise typer.BadParameter(f"{flag} is for integer training. Add --integer")
    if integer and learning_rate is not None:
        raise typer.BadParameter(
            "--learning-rate is for binary training. With --integer, --rate-divisor 10 means 0.1"
        )
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise typer.BadParameter("it must be above 0", param_hint="--learning-rate")
    if epochs and steps:
        raise typer.BadParameter("give --epochs or --steps, not both")
    shape = None if input_shape is None else options.parse_shape(input_shape)
    options.require_suffix(out, (".popcnn",), "--out")
    if plot:
        options.require_suffix(plot, (".png", ".svg", ".pdf", ".jpg", ".jpeg"), "--plot")
        require_extra("plot", "matplotlib", "--plot")
    _require_replaceable(out, plot, data, labels, resume, overwrite)
    if net is None:
        net = "resnet20" if integer else "reactnet-tiny"
    run = loop.Options(
        data=data,
        out=out,
        net=network.require_known(net) if integer else net,
        epochs=epochs or _USUAL_EPOCHS,
        steps=steps,
        batch=batch,
        shift=shift,
        flip=flip,
        seed=seed,
        input_shape=shape,
        labels=labels,
        device=device,
        threads=threads,
        resume=resume,
        plot=plot,
    )
    with options.opening_device():
        if integer:
            choices = {field: value for (_, field), value in given.items()}
            method = trainer.integer_method(run, choices)
        else:
            require_extra("train", "torch", "training without --integer")
            from popcnn.nn.training import binary_method

            method = binary_method(run, learning_rate or _USUAL_LEARNING_RATE)
    warn, progress = terminal.report_warning, terminal.progress_bar
    if json:
        report = Report(record=_print_record, warn=warn, progress=progress)
    else:
        report = Report(say=_print_line, warn=warn, progress=progress)
    loop.train(run, method, report)


def _print_line(line: str) -> None:
    print(printable(line), flush=True)  # a log file should follow the run


def _print_record(record: Mapping[str, object]) -> None:
    terminal.print_json(record)
    sys.stdout.flush()


def _require_replaceable(
    out: Path, plot: Path | None, data: Path, labels: Path | None, resume: bool, overwrite: bool
) -> None:
    from popcnn.training.checkpoint import require_no_unfinished_run
    from popcnn.training.loop import checkpoint_path
    from popcnn.training.report import is_plot

    checkpoint = checkpoint_path(out)
    if not (resume or overwrite):
        require_no_unfinished_run(checkpoint)
    require_replaceable([out, checkpoint], _inputs(data, labels), overwrite, lambda path: resume)
    if plot and not (is_plot(plot) and (resume or overwrite)):
        require_replaceable([plot], _inputs(data, labels), overwrite)


def _inputs(data: Path, labels: Path | None) -> Iterator[Path]:
    """The files that the run may read, which it must never replace."""
    yield from options.files_in([data, labels] if labels else [data])
    # IDX and CIFAR-10 files, beside which a run may keep its own.
    for pattern in ("*", "*/*"):
        yield from (x for x in data.glob(pattern) if x.suffix.lower() not in _OWN_SUFFIXES)
    yield from data.parent.glob("*ubyte*")  # one IDX file stands for its whole set
