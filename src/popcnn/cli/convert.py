"""`popcnn convert`."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from popcnn.cli import options
from popcnn.cli.model_flags import ModelFlags, takes_model
from popcnn.cli.terminal import print_json, progress_bar
from popcnn.files import require_folder_for, require_replaceable
from popcnn.tables import printable

if TYPE_CHECKING:
    from popcnn import Model, Quantized

Int8 = Annotated[bool, options.option("--int8", None, "Turn float layers and shortcuts into int8.")]
Calibrate = Annotated[
    list[Path] | None,
    options.option(
        "--calibrate", "IMAGES", "A folder, image or .npy file. Repeatable.", readable=False
    ),
]
MaxNoise = Annotated[
    float | None,
    options.option("--max-noise", "SHARE", "A layer that int8 disturbs more stays float32."),
]


@takes_model()
def convert(
    flags: ModelFlags,
    output: Annotated[Path, typer.Argument(help="The .popcnn file to write.", readable=False)],
    int8: Int8 = False,
    calibrate: Calibrate = None,
    max_noise: MaxNoise = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Save a model, its preprocessing and labels as one .popcnn file."""
    options.require_suffix(output, (".popcnn",), "OUTPUT")
    if int8 != bool(calibrate) or (max_noise is not None and not int8):
        raise typer.BadParameter(
            "--int8 and --calibrate IMAGES go together, and --max-noise needs both"
        )
    from popcnn.cli.inputs import files_in

    require_folder_for(output)
    require_replaceable([output], chain(flags.files(), files_in(calibrate or [])), overwrite)
    model = flags.open()
    result, failures = (
        _quantized(model, calibrate, max_noise, device, threads) if calibrate else (None, 0)
    )
    (result.model if result else model).save(output)
    size = output.stat().st_size
    if json:
        print_json({"path": str(output), "bytes": size, **(_record(result) if result else {})})
    else:
        for line in [*(_account(result) if result else []), f"wrote {output} ({size:,} bytes)"]:
            print(printable(line))
    raise typer.Exit(1 if failures else 0)


def _quantized(
    model: Model, paths: list[Path], max_noise: float | None, device: str, threads: int | None
) -> tuple[Quantized, int]:
    """The result, and how many of the files failed."""
    from popcnn.cli.inputs import InputFiles
    from popcnn.quantization import MAX_NOISE, Calibration

    files = InputFiles(paths, model)
    with options.opening_device():
        noise = MAX_NOISE if max_noise is None else max_noise
        calibration = Calibration(model, device, threads, noise)
    with progress_bar("Calibrating") as show:
        files.feed(lambda origins, batch: calibration.observe(batch), show)
    return calibration.finish(), files.failures


def _record(result: Quantized) -> dict[str, object]:
    return {key: getattr(result, key) for key in ("inputs", "int8_layers", "float_layers")}


def _account(result: Quantized) -> list[str]:
    int8, floats = len(result.int8_layers), result.float_layers
    return [
        f"{int8:,} of {int8 + len(floats):,} float layers are now int8, "
        f"calibrated on {result.inputs:,} input(s)",
        *(f"{name} stays float32: {reason}" for name, reason in floats.items()),
    ]
