"""`--plot`: a run's loss and accuracy, by epoch."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from popcnn.files import reporting_failure, write_atomically

if TYPE_CHECKING:
    from popcnn.checkpoint import Epoch

_CREATOR = "popcnn train"  # in each plot, to tell it from a user's own file


def draw(history: Sequence[Epoch], epoch_steps: int, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title)
    epochs = [epoch.step / epoch_steps for epoch in history]
    curves = {
        "training loss": [epoch.loss for epoch in history],
        "test accuracy (%)": [100 * (epoch.accuracy or 0) for epoch in history],
    }
    for axes, (name, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot(epochs, values, marker=".")
        axes.set(xlabel="epoch", ylabel=name)
        axes.grid(alpha=0.3)
    kind, content = path.suffix[1:].lower(), io.BytesIO()
    if kind in ("jpg", "jpeg"):
        figure.savefig(content, format=kind, dpi=120, pil_kwargs={"comment": _CREATOR})
    else:
        figure.savefig(content, format=kind, dpi=120, metadata={"Creator": _CREATOR})
    with reporting_failure(path):
        write_atomically(path, content.getvalue())


def is_plot(path: Path) -> bool:
    """Whether `draw` wrote it."""
    return path.is_file() and _CREATOR.encode() in path.read_bytes()
