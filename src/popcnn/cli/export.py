"""`popcnn export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from popcnn.cli import options
from popcnn.cli.terminal import print_json
from popcnn.tables import printable


def export(
    source: options.Source,
    output: Annotated[Path, typer.Argument(help="The .onnx file to write.", readable=False)],
    weights: options.Weights = None,
    input_shape: options.InputShape = None,
    pad_value: options.PadValue = None,
    zero_sign: options.ZeroSign = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    resize: options.Resize = None,
    interpolation: options.Interpolation = None,
    bgr: options.Bgr = None,
    labels: options.Labels = None,
    json: options.Json = False,
) -> None:
    """Write a model as plain ONNX, for any other runtime."""
    # A slip such as `export yolo.cfg yolo.weights` must not overwrite the weights.
    if output.suffix.lower() != ".onnx":
        raise typer.BadParameter(f"{str(output)!r} must end in .onnx", param_hint="OUTPUT")
    model = options.open_model(
        source,
        weights,
        mean,
        scale,
        resize,
        labels,
        interpolation=interpolation,
        bgr=bgr,
        input_shape=input_shape,
        pad_value=pad_value,
        zero_sign=zero_sign,
    )
    from popcnn.formats.onnx_export import OPSET, write_onnx

    write_onnx(model._network, output)
    size = output.stat().st_size
    if json:
        print_json({"path": str(output), "bytes": size, "opset": OPSET})
    else:
        print(printable(f"wrote {output} ({size:,} bytes, opset {OPSET})"))
