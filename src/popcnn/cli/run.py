"""`popcnn run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from popcnn import Model
from popcnn.cli import options
from popcnn.cli.inputs import InputFiles, Origin
from popcnn.cli.terminal import print_json, progress_bar
from popcnn.graph.tensor import Array
from popcnn.tables import printable


def run(
    source: options.Source,
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Pictures, folders of pictures, or .npy files.", readable=False),
    ],
    weights: options.Weights = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    resize: options.Resize = None,
    labels: options.Labels = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Classify pictures or arrays, and print a line for each."""
    model = options.open_model(source, weights, mean, scale, resize, labels)
    engine = options.compile_model(model, device, threads)

    def answer(origins: list[Origin], batch: Array) -> None:
        results = engine(batch)
        results = results if isinstance(results, tuple) else (results,)
        for origin, *outputs in zip(origins, *results, strict=True):
            if json:
                print_json(_record(model, origin, outputs))
            else:
                print(printable(f"{origin}: {_describe(model, outputs)}"))

    files = InputFiles(inputs, model)
    with progress_bar("Running") as show:
        files.feed(answer, show)
    raise typer.Exit(1 if files.failures else 0)


def _best_class(model: Model, output: Array) -> dict[str, Any]:
    """Empty unless the output has one finite score a class."""
    if output.size != len(output) or not np.isfinite(output).all():
        return {}
    class_id = int(output.argmax())
    label = model.labels[class_id] if model.labels else None
    return {"class_id": class_id, "label": label, "score": output.item(class_id)}


def _record(model: Model, origin: Origin, outputs: list[Array]) -> dict[str, Any]:
    # JSON has no NaN and no infinity.
    values = [np.where(np.isfinite(x), x.astype(object), np.array(None)).tolist() for x in outputs]
    best = _best_class(model, outputs[0])
    return {"path": str(origin.path), "index": origin.index, **best, "outputs": values}


def _describe(model: Model, outputs: list[Array]) -> str:
    if best := _best_class(model, outputs[0]):
        name = best["label"] or f"class {best['class_id']}"
        return f"{name} (score {best['score']:.4g})"
    return "; ".join(
        f"{'x'.join(map(str, x.shape))} values from {x.min():.4g} to {x.max():.4g}" for x in outputs
    )
