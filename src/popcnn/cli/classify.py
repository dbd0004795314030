"""`popcnn run` for a classifier, or any other model that is not a detector."""

from __future__ import annotations

from typing import Any

import numpy as np

from popcnn import Engine, Model
from popcnn.backends.devices import open_backend
from popcnn.cli.inputs import InputFiles, Origin
from popcnn.cli.options import opening_device
from popcnn.cli.terminal import print_json, progress_bar
from popcnn.graph.tensor import Array
from popcnn.tables import printable


def classify(
    model: Model, files: InputFiles, device: str, threads: int | None, precision: str, json: bool
) -> None:
    settings = model.preprocessing
    device_resizes = settings is not None and settings.interpolation != "antialiased"
    with opening_device():
        backend = open_backend(device, threads, precision)
    engine = Engine(model._network, backend, for_pictures=device_resizes)

    def answer(origins: list[Origin], batch: Array | list[Array]) -> None:
        results = engine.run_pictures(batch) if isinstance(batch, list) else engine(batch)
        results = results if isinstance(results, tuple) else (results,)
        for origin, *outputs in zip(origins, *results, strict=True):
            if json:
                print_json(_record(model, origin, outputs))
            else:
                print(printable(f"{origin}: {_describe(model, outputs)}"))

    with progress_bar("Running") as show:
        files.feed(answer, show, unfitted=device_resizes)


def _best_class(model: Model, output: Array) -> dict[str, Any]:
    """Empty unless the output has one finite score a class, or is the best class's number."""
    if output.size == 1 and output.dtype == np.int64:
        return {"class_id": output.item(), "label": None, "score": None}
    if output.ndim not in (1, 3) or output.size != len(output) or not np.isfinite(output).all():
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
        return name if best["score"] is None else f"{name} (score {best['score']:.4g})"
    return "; ".join(
        f"{'x'.join(map(str, x.shape))} values from {x.min():.4g} to {x.max():.4g}" for x in outputs
    )
