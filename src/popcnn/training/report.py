"""What a run tells its user: lines of progress, and the plot of its loss and accuracy."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from popcnn.data import Dataset
from popcnn.data.dataset import DataSummary
from popcnn.files import reporting_failure, write_atomically
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.training.checkpoint import Epoch

_PLOT_CREATOR = "popcnn train"  # in each plot, to tell it from a user's own file


def _ignore(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Report:
    """Words each event, and gives it to the functions that show it. By default it is silent."""

    say: Callable[[str], None] = _ignore  # takes each line of text
    record: Callable[[Mapping[str, object]], None] = _ignore  # takes the results, fit for JSON
    warn: Callable[[str], None] = _ignore
    progress: Callable[[str], AbstractContextManager[Progress]] = lambda _: nullcontext(_ignore)

    def started(
        self, net: str, device: str, workers: int, data: Dataset, summary: DataSummary
    ) -> None:
        self.say(
            f"{net} on {device}{f' with {workers} workers' if workers > 1 else ''}: "
            f"{len(data.train):,} training and {len(data.test):,} test images of "
            f"{'x'.join(map(str, data.input_shape))}, in {len(data.labels):,} classes"
        )
        for line in summary.lines():
            self.say(line)

    def resumed(self, path: Path, step: int) -> None:
        self.say(f"resuming from {path}, after step {step:,}")

    def tested(self, number: int, count: int, epoch: Epoch) -> None:
        step, loss, accuracy = epoch
        self.say(f"epoch {number}/{count}: loss {loss:.4f}, test accuracy {accuracy:.2%}")
        self.record({"epoch": number, "step": step, "loss": loss, "accuracy": accuracy})

    def finished(
        self, path: Path, is_right: Array, agrees: Array, trainer: str, summary: DataSummary
    ) -> None:
        """The arrays say whether the file gives each test image its class, and the trainer's."""
        size, accuracy, agreement = path.stat().st_size, is_right.mean(), agrees.mean()
        self.say(f"wrote {path} ({size:,} bytes)")
        self.say(
            f"its test accuracy is {accuracy:.2%}, and it gives {trainer}'s label on "
            f"{agrees.sum():,} of {len(agrees):,} images ({agreement:.2%})"
        )
        self.record(
            {
                "path": str(path),
                "bytes": size,
                "accuracy": float(accuracy),
                "agreement": float(agreement),
                "data": summary.record(),
            }
        )


def draw_plot(history: Sequence[Epoch], epoch_steps: int, title: str, path: Path) -> None:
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
        figure.savefig(content, format=kind, dpi=120, pil_kwargs={"comment": _PLOT_CREATOR})
    else:
        figure.savefig(content, format=kind, dpi=120, metadata={"Creator": _PLOT_CREATOR})
    with reporting_failure(path):
        write_atomically(path, content.getvalue())


def is_plot(path: Path) -> bool:
    """Whether `draw_plot` wrote it."""
    return path.is_file() and _PLOT_CREATOR.encode() in path.read_bytes()
