"""The arguments that several commands share, and the engine that they name."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from popcnn.cli.terminal import show_warning
from popcnn.errors import InputError

if TYPE_CHECKING:
    from popcnn import Engine, Model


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
    str, option("--precision", "NAME", "float32; or fp16, for a GPU's float layers.")
]
Batch = Annotated[int, option("--batch", "N", "How many random inputs.", min=1, max=2**20)]
Json = Annotated[bool, option("--json", None, "Print JSON.")]
Overwrite = Annotated[bool, option("--overwrite", None, "Replace files that exist already.")]


def compile_model(
    model: Model, device: str, threads: int | None, precision: str = "float32"
) -> Engine:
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


def parse_shape(text: str, any_rank: bool = False) -> tuple[int, ...]:
    lengths = re.split(r"[\s,;xX]+", text.strip("[]() "))
    has_rank = any_rank or len(lengths) == 3
    if not has_rank or not all(re.fullmatch("[0-9]{1,9}", length) for length in lengths):
        raise typer.BadParameter(
            f"{text!r} is not channels, height and width, such as 3,416,416",
            param_hint="--input-shape",
        )
    return tuple(map(int, lengths))


def require_suffix(path: Path, suffixes: tuple[str, ...], argument: str) -> None:
    """A slip such as `convert net.toml weights.csv` must not overwrite the weights."""
    if path.suffix.lower() not in suffixes:
        wanted = f"one of {', '.join(suffixes)}" if len(suffixes) > 1 else suffixes[0]
        raise typer.BadParameter(f"{str(path)!r} must end in {wanted}", param_hint=argument)
