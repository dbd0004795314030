"""The arguments that several commands share, and the model and engine that they name."""

from __future__ import annotations

import dataclasses
import re
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from popcnn import Engine, InputError, Model, ModelError, load
from popcnn.cli.terminal import progress_bar


class Fit(str, Enum):
    STRETCH = "stretch"
    CROP = "crop"


def _option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **settings)


Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A .popcnn file; or an SBNN .toml file or name, with --weights."
    ),
]
Weights = Annotated[
    Path | None, _option("--weights", "FILE", "An SBNN network's flat text.", readable=False)
]
Mean = Annotated[
    str | None,
    _option("--mean", "M", "The input is (pixel - mean) * scale. One number, or R,G,B."),
]
Scale = Annotated[str | None, _option("--scale", "S", "Such as 0.017 or 1/255, or R,G,B.")]
Resize = Annotated[
    Fit | None,
    _option("--resize", None, "How pictures of another size are fitted.", case_sensitive=False),
]
Labels = Annotated[
    Path | None, _option("--labels", "FILE", "Class names, one a line.", readable=False)
]
Device = Annotated[str, _option("--device", "NAME", "auto, cpu, cuda, cuda:N or reference.")]
Threads = Annotated[
    int | None, _option("--threads", "N", "CPU threads; by default, one a core.", min=1)
]
Batch = Annotated[int, _option("--batch", "N", "How many random inputs.", min=1, max=2**20)]
Json = Annotated[bool, _option("--json", None, "Print JSON.")]


def open_model(
    source: str,
    weights: Path | None,
    mean: str | None,
    scale: str | None,
    resize: Fit | None = None,
    labels: Path | None = None,
) -> Model:
    """Each flag replaces its own part of the model's preprocessing, and keeps the rest."""
    changes: dict[str, Any] = {"resize": resize.value} if resize else {}
    for name, text in (("mean", mean), ("scale", scale)):
        if text is not None:
            changes[name] = _numbers(text, f"--{name}")
    with progress_bar("Reading weights") as show:
        model = load(source, weights=weights, progress=show)
    if model.preprocessing:
        model = model.with_preprocessing(**dataclasses.asdict(model.preprocessing) | changes)
    elif mean is not None or scale is not None:
        model = model.with_preprocessing(**changes)
    elif resize:
        raise InputError(f"{source} has no preprocessing, so --resize needs --mean or --scale too")
    return _with_labels(model, labels) if labels else model


def compile_model(model: Model, device: str, threads: int | None) -> Engine:
    try:
        return model.compile(device, threads)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def _with_labels(model: Model, path: Path) -> Model:
    from popcnn.vision.labels import read_labels

    labels = read_labels(path)
    try:
        return model.with_labels(labels)
    except ModelError as error:
        raise ModelError(f"{path}: {error}, each on its own line, with no header") from None


def _numbers(text: str, flag: str) -> list[float]:
    words = re.split(r"[\s,;]+", re.sub(r"\s*/\s*", "/", text).strip("[]() "))
    try:
        parts = [word.partition("/") for word in words]
        return [float(top) / float(bottom if slash else 1) for top, slash, bottom in parts]
    except (ValueError, ZeroDivisionError):
        raise typer.BadParameter(
            f"{text!r} is not a number such as 0.5 or 1/255, or several with commas between",
            param_hint=flag,
        ) from None
