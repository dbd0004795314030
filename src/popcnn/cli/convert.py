"""The commands that write a model in another format: `convert` and `export`."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from popcnn.cli import options
from popcnn.cli.options import ModelFlags, option, takes_model
from popcnn.cli.terminal import print_result, progress_bar, report_error
from popcnn.files import EXPORT_SUFFIXES, OBJECT_SUFFIXES, require_folder_for, require_replaceable

if TYPE_CHECKING:
    from popcnn.runtime.model import Model

_EXPORTED = ("target", "flash_bytes", "ram_bytes", "workspace_bytes", "stack_bytes")
_REPORTED = ("inputs", "int8_layers", "float_layers", "compared", "error", "agreement")

Int8 = Annotated[bool, option("--int8", None, "Turn float layers and shortcuts into int8.")]
Calibrate = Annotated[
    list[Path] | None,
    option("--calibrate", "IMAGES", "A folder, image or .npy file. Repeatable.", readable=False),
]
MaxNoise = Annotated[
    float | None,
    option("--max-noise", "SHARE", "Keep float32 where a layer's own noise is more than this."),
]
TargetName = Annotated[
    str | None, option("--target", "NAME", "An object file's CPU, if not this one: aarch64, say.")
]
Exact = Annotated[
    bool, option("--exact", None, "Write int8 layers bit for bit, not in the faster QDQ form.")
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
    require_folder_for(output)
    require_replaceable(
        [output], chain(flags.files(), options.files_in(calibrate or [])), overwrite
    )
    model, failures, record, lines = flags.open(), 0, {}, []
    if calibrate:
        from popcnn.bulk.inputs import for_each_batch
        from popcnn.quantization import Calibration

        with options.opening_device():
            calibration = Calibration(model, device, threads, max_noise)
        with progress_bar("Calibrating") as show:
            failures = for_each_batch(calibrate, model, calibration.observe, report_error, show)
        with progress_bar("Measuring layers") as show:
            result = calibration.finish(show=show)
        model, count, floats = result.model, len(result.int8_layers), result.float_layers
        record = {key: getattr(result, key) for key in _REPORTED}
        agreement = result.agreement
        same = "" if agreement is None else f", and {agreement:.1%} keep their top class"
        lines = [
            f"{count:,} of {count + len(floats):,} float layers are now int8, "
            f"calibrated on {result.inputs:,} input(s)",
            *(f"{name} stays float32: {reason}" for name, reason in floats.items()),
            f"on {result.compared:,} of those inputs, the outputs differ from float32's by "
            f"{result.error:.1%} of their spread{same}",
        ]
    model.save(output)
    size = output.stat().st_size
    lines.append(f"wrote {output} ({size:,} bytes)")
    print_result(json, {"path": str(output), "bytes": size, **record}, lines)
    raise typer.Exit(1 if failures else 0)


@takes_model()
def export(
    flags: ModelFlags,
    output: Annotated[Path, typer.Argument(help="The .o, .wasm or .onnx file.", readable=False)],
    target: TargetName = None,
    exact: Exact = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a model for C programs, for web pages, or as plain ONNX."""
    options.require_suffix(output, (".onnx", *EXPORT_SUFFIXES), "OUTPUT")
    is_onnx = output.suffix.lower() == ".onnx"
    if is_onnx and target is not None:
        raise typer.BadParameter("--target is for object files, such as net.o")
    if exact and not is_onnx:
        raise typer.BadParameter("--exact is for ONNX files. An object file is always exact")
    require_folder_for(output)
    headers = [output.with_suffix(".h")] if output.suffix.lower() in OBJECT_SUFFIXES else []
    require_replaceable([output, *headers], flags.files(), overwrite)
    model = flags.open()
    if is_onnx:
        print_result(json, *_export_onnx(model, output, exact))
    else:
        print_result(json, *_export_object(model, output, target))


def _export_onnx(model: Model, path: Path, exact: bool) -> tuple[dict[str, object], list[str]]:
    from popcnn.formats.onnx.export import write_onnx
    from popcnn.runtime.model import network_of

    opset = write_onnx(network_of(model), path, exact)
    size = path.stat().st_size
    record = {"path": str(path), "bytes": size, "opset": opset}
    return record, [f"wrote {path} ({size:,} bytes, opset {opset})"]


def _export_object(
    model: Model, path: Path, target: str | None
) -> tuple[dict[str, object], list[str]]:
    result = model.export(path, target)
    header = result.header and str(result.header)
    record = {"path": str(path), "bytes": path.stat().st_size, "header": header}
    record |= {key: getattr(result, key) for key in _EXPORTED}
    stack = "" if result.stack_bytes is None else f", {result.stack_bytes:,} the stack,"
    return record, [
        f"wrote {path}{f' and {header}' if header else ''}, for {result.summary.device}",
        f"flash: {result.flash_bytes:,} bytes of code and weights",
        f"RAM: {result.ram_bytes:,} bytes, of which {result.workspace_bytes:,} are the workspace"
        f"{stack} and the rest inputs and outputs",
        *(f"{stage.name}: {stage.note}" for stage in result.summary.stages if stage.note),
    ]
