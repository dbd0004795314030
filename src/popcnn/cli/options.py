"""The arguments that several commands share, and the model and the engine that they name."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import popcnn
from popcnn.cli.terminal import progress_bar, show_warning
from popcnn.errors import InputError, naming

if TYPE_CHECKING:
    from popcnn import Engine, Model

Command = Callable[..., None]


def option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **settings)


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
    str, option("--precision", "NAME", "Of float layers: float32, fp16 (GPU) or bf16 (CPU).")
]
Batch = Annotated[int, option("--batch", "N", "How many random inputs.", min=1, max=2**20)]
Json = Annotated[bool, option("--json", None, "Print JSON.")]
Overwrite = Annotated[bool, option("--overwrite", None, "Replace files that exist already.")]

# Random inputs need none of these.
OF_IMAGES = ("resize", "crop_fraction", "interpolation", "bgr", "head", "labels")


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """The arguments that name a model, and say how images reach it."""

    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A .popcnn, .onnx or .tflite file, timm:NAME or zoo:NAME; or, with --weights, "
            "a Darknet .cfg, SBNN .toml or name.",
        ),
    ]
    weights: Annotated[
        Path | None,
        option("--weights", "FILE", "Darknet's .weights, or SBNN's flat text.", readable=False),
    ] = None
    input_shape: Annotated[
        list[str] | None,
        option(
            "--input-shape",
            "C,H,W",
            "Another input size, for ONNX, timm or a cfg. For several inputs, repeat NAME=C,H,W.",
        ),
    ] = None
    pad_value: Annotated[
        int | None,
        option("--pad-value", "-1|0", "What a cfg's xnor layers pad with.", min=-1, max=0),
    ] = None
    zero_sign: Annotated[
        int | None,
        option("--zero-sign", "+1|-1", "What an ONNX model's Sign gives for 0.", min=-1, max=1),
    ] = None
    mean: Annotated[
        str | None,
        option("--mean", "M", "The input is (pixel - mean) * scale. One number, or R,G,B."),
    ] = None
    scale: Annotated[str | None, option("--scale", "S", "Such as 0.017 or 1/255, or R,G,B.")] = None
    resize: Annotated[
        Literal["stretch", "crop", "letterbox"] | None,
        option("--resize", None, "How images of another size are fitted.", case_sensitive=False),
    ] = None
    crop_fraction: Annotated[
        float | None,
        option("--crop-fraction", "SHARE", "Keep this much of a resized image, such as 0.875."),
    ] = None
    interpolation: Annotated[
        Literal["antialiased", "bicubic", "half_pixel", "align_corners", "asymmetric"] | None,
        option("--interpolation", None, "The resize that the model knows.", case_sensitive=False),
    ] = None
    bgr: Annotated[
        bool | None, option("--bgr/--rgb", None, "The order of channels that the network wants.")
    ] = None
    head: Annotated[
        Literal["yolov5", "yolov8", "yolox", "nanodet", "final"] | None,
        option("--head", None, "How a detector's outputs become boxes.", case_sensitive=False),
    ] = None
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
        changes, model = self._preprocessing(), self._load()
        if self.head:
            with naming(self.source):
                model = model.with_head(self.head)
        model = self._with_preprocessing(model, changes)
        if self.labels is None:
            return model
        from popcnn.vision.arguments import with_labels_from

        return with_labels_from(model, self.labels)

    def _preprocessing(self) -> dict[str, Any]:
        given = {
            "resize": self.resize,
            "crop_fraction": self.crop_fraction,
            "interpolation": self.interpolation,
            "bgr": self.bgr,
            "mean": None if self.mean is None else _numbers(self.mean, "--mean"),
            "scale": None if self.scale is None else _numbers(self.scale, "--scale"),
        }
        return {name: value for name, value in given.items() if value is not None}

    def _load(self) -> Model:
        shape = _input_shape(self.input_shape, self.is_onnx) if self.input_shape else None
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
        if own := model.preprocessing:
            if changes.get("resize", own.resize) != own.resize:  # the fraction is part of it
                own = dataclasses.replace(own, crop_fraction=None)
            return model.with_preprocessing(**dataclasses.asdict(own) | changes)
        if changes.keys() & {"mean", "scale"}:
            return model.with_preprocessing(**changes)
        if changes:
            first = next(iter(changes)).replace("_", "-")
            flag = "--rgb" if changes == {"bgr": False} else f"--{first}"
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


def compile_model(model: Model, device: str, threads: int | None, precision: str) -> Engine:
    with opening_device():
        return model.compile(device, threads, precision=precision)


@contextmanager
def opening_device() -> Iterator[None]:
    """A bad setting is bad usage, and a warning is one plain line."""
    with plain_warnings():
        try:
            yield
        except InputError as error:
            raise typer.BadParameter(str(error)) from None


@contextmanager
def plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show_warning
        yield


def _input_shape(
    texts: Sequence[str], any_rank: bool
) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    """Of one flag's several values the last counts, as for any flag; but each name has its own."""
    parts = [text.rpartition("=") for text in texts]
    shapes = {name: parse_shape(lengths, any_rank) for name, _, lengths in parts}
    if "" in shapes and len(shapes) > 1:
        raise typer.BadParameter(
            "give each shape its input's name, as in mask=1,64,64", param_hint="--input-shape"
        )
    return shapes.get("", shapes)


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


def files_in(paths: Sequence[Path]) -> Iterator[Path]:
    """The files among `paths`, and the images in the folders."""
    from popcnn.vision.folders import images_at

    for path in paths:
        yield from images_at(path)


def require_suffix(path: Path, suffixes: tuple[str, ...], argument: str) -> None:
    """A slip such as `convert net.toml weights.csv` must not overwrite the weights."""
    if path.suffix.lower() not in suffixes:
        wanted = f"one of {', '.join(suffixes)}" if len(suffixes) > 1 else suffixes[0]
        raise typer.BadParameter(f"{str(path)!r} must end in {wanted}", param_hint=argument)
