"""The arguments that name a model and say how images reach it, for every command that has one."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import popcnn
from popcnn.cli.options import Labels, option, parse_shape, plain_warnings
from popcnn.cli.terminal import progress_bar
from popcnn.errors import InputError

if TYPE_CHECKING:
    from popcnn import Model

Command = Callable[..., None]


class Fit(str, Enum):
    STRETCH = "stretch"
    CROP = "crop"
    LETTERBOX = "letterbox"


class Blend(str, Enum):
    ANTIALIASED = "antialiased"
    HALF_PIXEL = "half_pixel"
    ALIGN_CORNERS = "align_corners"
    ASYMMETRIC = "asymmetric"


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
    option("--resize", None, "How images of another size are fitted.", case_sensitive=False),
]
Interpolation = Annotated[
    Blend | None,
    option("--interpolation", None, "The resize that the model knows.", case_sensitive=False),
]
Bgr = Annotated[
    bool | None, option("--bgr/--rgb", None, "The order of channels that the network wants.")
]

OF_IMAGES = ("resize", "interpolation", "bgr", "labels")  # random inputs need none of these


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    source: Source
    weights: Weights = None
    input_shape: InputShape = None
    pad_value: PadValue = None
    zero_sign: ZeroSign = None
    mean: Mean = None
    scale: Scale = None
    resize: Resize = None
    interpolation: Interpolation = None
    bgr: Bgr = None
    labels: Labels = None

    @property
    def is_onnx(self) -> bool:
        from popcnn.formats.readers import is_onnx

        return is_onnx(Path(self.source))

    def files(self) -> Iterator[Path]:
        """All that `open` reads."""
        yield from filter(None, (Path(self.source), self.weights, self.labels))
        if self.is_onnx and os.path.isfile(self.source):  # noqa: PTH113 (raises for some names)
            from popcnn.formats.onnx.file import external_files

            yield from external_files(Path(self.source))

    def open(self) -> Model:
        changes = self._preprocessing()
        model = self._with_preprocessing(self._load(), changes)
        if self.labels is None:
            return model
        from popcnn.vision.arguments import with_labels_from

        return with_labels_from(model, self.labels)

    def _preprocessing(self) -> dict[str, Any]:
        given = {
            "resize": self.resize and self.resize.value,
            "interpolation": self.interpolation and self.interpolation.value,
            "bgr": self.bgr,
            "mean": None if self.mean is None else _numbers(self.mean, "--mean"),
            "scale": None if self.scale is None else _numbers(self.scale, "--scale"),
        }
        return {name: value for name, value in given.items() if value is not None}

    def _load(self) -> Model:
        shape = None if self.input_shape is None else parse_shape(self.input_shape, self.is_onnx)
        if self.zero_sign == 0:
            raise typer.BadParameter("it is +1 or -1", param_hint="--zero-sign")
        with plain_warnings(), progress_bar("Reading weights") as show:
            return popcnn.load(
                self.source,
                weights=self.weights,
                input_shape=shape,
                pad_value=self.pad_value,
                zero_sign=self.zero_sign,
                progress=show,
            )

    def _with_preprocessing(self, model: Model, changes: dict[str, Any]) -> Model:
        """Each flag replaces its own part of the model's preprocessing, and keeps the rest."""
        if model.preprocessing:
            return model.with_preprocessing(**dataclasses.asdict(model.preprocessing) | changes)
        if changes.keys() & {"mean", "scale"}:
            return model.with_preprocessing(**changes)
        if changes:
            flag = "--rgb" if changes == {"bgr": False} else f"--{next(iter(changes))}"
            raise InputError(
                f"{self.source} has no preprocessing, so {flag} needs --mean or --scale too"
            )
        return model


def takes_model(without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Shows Typer the fields of `ModelFlags` in place of a command's first parameter."""

    def decorate(command: Command) -> Command:
        shared = [p for p in _parameters(ModelFlags) if p.name not in without]
        parameters = shared + _parameters(command)[1:]

        def spread(**given: Any) -> None:
            command(ModelFlags(**{p.name: given.pop(p.name) for p in shared}), **given)

        spread.__name__, spread.__doc__ = command.__name__, command.__doc__
        spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return spread

    return decorate


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]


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
