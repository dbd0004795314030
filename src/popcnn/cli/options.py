"""The arguments that several commands share, and the model and engine that they name."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from popcnn import Engine, InputError, Model, load
from popcnn.cli.terminal import progress_bar, report_warning
from popcnn.loading import is_onnx


class Fit(str, Enum):
    STRETCH = "stretch"
    CROP = "crop"
    LETTERBOX = "letterbox"


class Blend(str, Enum):
    ANTIALIASED = "antialiased"
    HALF_PIXEL = "half_pixel"
    ALIGN_CORNERS = "align_corners"
    ASYMMETRIC = "asymmetric"


def option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **settings)


Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .popcnn or .onnx file; or, with --weights, a Darknet .cfg, SBNN .toml or name.",
    ),
]
Weights = Annotated[
    Path | None,
    option("--weights", "FILE", "Darknet's .weights, or SBNN's flat text.", readable=False),
]
InputShape = Annotated[
    str | None, option("--input-shape", "C,H,W", "Another input size, for ONNX or a cfg.")
]
PadValue = Annotated[
    int | None,
    option("--pad-value", "-1|0", "What a cfg's xnor layers pad with.", min=-1, max=0),
]
ZeroSign = Annotated[
    int | None,
    option("--zero-sign", "+1|-1", "What an ONNX model's Sign gives for 0.", min=-1, max=1),
]
Mean = Annotated[
    str | None,
    option("--mean", "M", "The input is (pixel - mean) * scale. One number, or R,G,B."),
]
Scale = Annotated[str | None, option("--scale", "S", "Such as 0.017 or 1/255, or R,G,B.")]
Resize = Annotated[
    Fit | None,
    option("--resize", None, "How pictures of another size are fitted.", case_sensitive=False),
]
Interpolation = Annotated[
    Blend | None,
    option("--interpolation", None, "The resize that the model knows.", case_sensitive=False),
]
Bgr = Annotated[
    bool | None, option("--bgr/--rgb", None, "The order of channels that the network wants.")
]
Labels = Annotated[
    Path | None, option("--labels", "FILE", "Class names, one a line.", readable=False)
]
Data = Annotated[
    Path,
    option("--data", "PATH", "A folder of images, IDX or CIFAR-10 files; or .npz.", readable=False),
]
Device = Annotated[str, option("--device", "NAME", "auto, cpu, cuda, cuda:N or reference.")]
Threads = Annotated[
    int | None, option("--threads", "N", "CPU threads; by default, one a core.", min=1)
]
Precision = Annotated[
    str, option("--precision", "NAME", "float32; or fp16, for a GPU's float layers.")
]
Batch = Annotated[int, option("--batch", "N", "How many random inputs.", min=1, max=2**20)]
Json = Annotated[bool, option("--json", None, "Print JSON.")]


def open_model(
    source: str,
    weights: Path | None,
    mean: str | None,
    scale: str | None,
    resize: Fit | None = None,
    labels: Path | None = None,
    *,
    interpolation: Blend | None = None,
    bgr: bool | None = None,
    input_shape: str | None = None,
    pad_value: int | None = None,
    zero_sign: int | None = None,
) -> Model:
    """Each flag replaces its own part of the model's preprocessing, and keeps the rest."""
    given = {
        "resize": resize and resize.value,
        "interpolation": interpolation and interpolation.value,
        "bgr": bgr,
        "mean": None if mean is None else _numbers(mean, "--mean"),
        "scale": None if scale is None else _numbers(scale, "--scale"),
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    shape = None if input_shape is None else parse_shape(input_shape, is_onnx(Path(source)))
    if zero_sign == 0:
        raise typer.BadParameter("it is +1 or -1", param_hint="--zero-sign")
    settings: dict[str, Any] = {
        "input_shape": shape,
        "pad_value": pad_value,
        "zero_sign": zero_sign,
    }
    with _plain_warnings(), progress_bar("Reading weights") as show:
        model = load(source, weights=weights, progress=show, **settings)
    if model.preprocessing:
        model = model.with_preprocessing(**dataclasses.asdict(model.preprocessing) | changes)
    elif mean is not None or scale is not None:
        model = model.with_preprocessing(**changes)
    elif changes:
        flag = "--rgb" if changes == {"bgr": False} else f"--{next(iter(changes))}"
        raise InputError(f"{source} has no preprocessing, so {flag} needs --mean or --scale too")
    if labels is None:
        return model
    from popcnn.vision.labels import with_labels_from

    return with_labels_from(model, labels)


def compile_model(
    model: Model, device: str, threads: int | None, precision: str = "float32"
) -> Engine:
    with opening_device():
        return model.compile(device, threads, precision=precision)


@contextmanager
def opening_device() -> Iterator[None]:
    """A bad setting is bad usage, and a warning is one plain line."""
    with _plain_warnings():
        try:
            yield
        except InputError as error:
            raise typer.BadParameter(str(error)) from None


@contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *details, **more: report_warning(str(message))
        yield


def parse_shape(text: str, any_rank: bool = False) -> tuple[int, ...]:
    lengths = re.split(r"[\s,;xX]+", text.strip("[]() "))
    has_rank = any_rank or len(lengths) == 3
    if not has_rank or not all(re.fullmatch("[0-9]{1,9}", length) for length in lengths):
        raise typer.BadParameter(
            f"{text!r} is not channels, height and width, such as 3,416,416",
            param_hint="--input-shape",
        )
    return tuple(map(int, lengths))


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
