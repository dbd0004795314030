"""`popcnn export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from popcnn.cli import options
from popcnn.cli.model_flags import ModelFlags, takes_model
from popcnn.cli.terminal import print_json
from popcnn.files import require_folder_for, require_replaceable
from popcnn.tables import printable


@takes_model()
def export(
    flags: ModelFlags,
    output: Annotated[Path, typer.Argument(help="The .onnx file to write.", readable=False)],
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a model as plain ONNX, for any other runtime."""
    options.require_suffix(output, (".onnx",), "OUTPUT")
    require_folder_for(output)
    require_replaceable([output], flags.files(), overwrite)
    model = flags.open()
    from popcnn.formats.onnx.export import OPSET, write_onnx
    from popcnn.runtime.model import network_of

    write_onnx(network_of(model), output)
    size = output.stat().st_size
    if json:
        print_json({"path": str(output), "bytes": size, "opset": OPSET})
    else:
        print(printable(f"wrote {output} ({size:,} bytes, opset {OPSET})"))
