"""`popcnn train`: its flags and its printing. The runs are in `training` and `nn.finetuning`."""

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
        "timm:NAME, to fine-tune pretrained weights, or a network of popcnn.nn.zoo; by default, a "
        "resnet11 with --bits 1,3. With --integer: mlp, lenet, resnet8 or, by default, resnet20.",
    ),
]
Bits = Annotated[
    str | None,
    option("--bits", "W,A", "Widths of weights and activations: 1 to 4, 8 or ternary."),
]
MaxDrop = Annotated[
    float | None,
    option("--max-drop", "POINTS", "With timm: the fastest bits that lose at most this accuracy."),
]
DistillEpochs = Annotated[
    int | None, option("--distill-epochs", "N", "With timm: passes for a low-bit copy.", min=1)
]
Teacher = Annotated[
    Path | None,
    option("--teacher", "FILE", "Learn from this checkpoint of a run on the same data."),
]
CutMix = Annotated[bool, option("--cutmix", None, "Paste boxes between images; for long runs.")]
TestEvery = Annotated[
    int, option("--test-every", "N", "Test and save after every N epochs.", min=1)
]
Epochs = Annotated[
    int | None, option("--epochs", "N", "Passes over the data; from scratch, 20 by default.", min=1)
]
Steps = Annotated[int | None, option("--steps", "N", "Batches, in place of --epochs.", min=1)]
Batch = Annotated[
    int | None, option("--batch", "N", "Images a step, over all workers; from scratch, 128.", min=2)
]
LearningRate = Annotated[
    float | None, option("--learning-rate", "RATE", "At its peak; from scratch, 0.005 by default.")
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

_USUAL_EPOCHS, _USUAL_BATCH, _USUAL_LEARNING_RATE = 20, 128, 0.005
_OWN_SUFFIXES = (".popcnn", ".checkpoint")


def train(
    data: options.Data,
    out: Out,
    integer: Integer = False,
    net: Net = None,
    bits: Bits = None,
    max_drop: MaxDrop = None,
    epochs: Epochs = None,
    distill_epochs: DistillEpochs = None,
    steps: Steps = None,
    batch: Batch = None,
    learning_rate: LearningRate = None,
    shift: Shift = None,
    flip: Flip = False,
    cutmix: CutMix = False,
    teacher: Teacher = None,
    seed: Seed = 0,
    input_shape: InputShape = None,
    labels: options.Labels = None,
    device: Device = "auto",
    threads: options.Threads = None,
    test_every: TestEvery = 1,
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
    """Fine-tune or train a low-bit, binary or int8 classifier."""
    from popcnn.integer import network, trainer
    from popcnn.training import loop
    from popcnn.training.report import Report
    from popcnn.training.workers import device_of, this_worker

    is_pretrained = not integer and (net or "").lower().startswith("timm:")
    if integer:
        _refuse(
            {"--learning-rate": learning_rate},
            "not for --integer, where --rate-divisor 10 means 0.1",
        )
        float_flags = {"--bits": bits, "--cutmix": cutmix, "--teacher": teacher}
        _refuse(float_flags, "not for integer training. Leave out one of them")
    else:
        integer_flags = {
            "--rate-divisor": rate,
            "--momentum-percent": momentum,
            "--decay-divisor": decay,
            "--exponents": exponents,
            "--generator": generator,
            "--weight-type": weights,
            f"--net {net}": net in network.NAMES,
        }
        _refuse(integer_flags, "for integer training. Add --integer")
    if is_pretrained:
        scratch_flags = {
            "--steps": steps,
            "--shift": shift,
            "--cutmix": cutmix,
            "--teacher": teacher,
            "--test-every": test_every > 1,
            "--plot": plot,
        }
        _refuse(scratch_flags, "for training from scratch. Leave it out")
    else:
        tuning_flags = {"--max-drop": max_drop, "--distill-epochs": distill_epochs}
        _refuse(tuning_flags, "for fine-tuning. Add --net timm:NAME, without --integer")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise typer.BadParameter("it must be above 0", param_hint="--learning-rate")
    if epochs and steps:
        raise typer.BadParameter("give --epochs or --steps, not both")
    shape = None if input_shape is None else options.parse_shape(input_shape)
    options.require_suffix(out, (".popcnn",), "--out")
    if plot:
        options.require_suffix(plot, (".png", ".svg", ".pdf", ".jpg", ".jpeg"), "--plot")
        require_extra("plot", "matplotlib", "--plot")
    if teacher and teacher.suffix.lower() == ".popcnn":
        teacher = loop.checkpoint_path(teacher)
    if teacher and teacher.resolve() == loop.checkpoint_path(out).resolve():
        raise typer.BadParameter("the run would replace its --teacher. Choose another --out")
    _require_replaceable(out, plot, data, labels, resume, overwrite)
    if integer:
        net = network.require_known("resnet20" if net is None else net)
    else:
        require_extra("train", "torch", "training without --integer")
        from popcnn.nn import training

        if net is None:
            with options.opening_device():
                net, bits = training.usual_network(out, resume, device, bits)
    run = loop.Options(
        data=data,
        out=out,
        net=net,
        epochs=epochs or _USUAL_EPOCHS,
        steps=steps,
        batch=batch or _USUAL_BATCH,
        shift=shift,
        flip=flip,
        seed=seed,
        input_shape=shape,
        labels=labels,
        device=device,
        threads=threads,
        resume=resume,
        plot=plot,
        test_every=test_every,
    )
    warn, progress = terminal.report_warning, terminal.progress_bar
    if json:
        report = Report(record=_print_record, warn=warn, progress=progress)
    else:
        report = Report(say=_print_line, warn=warn, progress=progress)
    if is_pretrained:
        require_extra("timm", "timm", f"--net {net}")
        from popcnn.nn.finetuning.command import Tuning, finetune_files

        tuning = Tuning(bits, max_drop, epochs, distill_epochs, batch, learning_rate)
        with options.opening_device():
            training_device = device_of(this_worker(), device)
        finetune_files(run, tuning, training_device, report)
        return
    with options.opening_device():
        if integer:
            choices = {
                "rate": rate,
                "momentum": momentum,
                "decay": decay,
                "exponents": exponents,
                "generator": generator,
                "weights": weights,
            }
            given = {name: value for name, value in choices.items() if value is not None}
            method = trainer.integer_method(run, given)
        else:
            peak = learning_rate or _USUAL_LEARNING_RATE
            method = training.scratch_method(run, peak, bits, cutmix, teacher)
    loop.train(run, method, report)


def _refuse(flags: Mapping[str, object], reason: str) -> None:
    """A flag that was not given has the value None or False."""
    for flag, value in flags.items():
        if value is not None and value is not False:
            raise typer.BadParameter(f"{flag} is {reason}")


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
