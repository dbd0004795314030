"""The course of `popcnn train`, and what it prints, for both kinds of training."""

from __future__ import annotations

import math
import os
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from popcnn import InputError, Model, load
from popcnn.checkpoint import Checkpoint, Epoch
from popcnn.cli import curves
from popcnn.cli.terminal import print_json, progress_bar, report_warning
from popcnn.data import Dataset
from popcnn.data.dataset import in_order, load_dataset
from popcnn.data.summary import DataSummary
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.tables import printable
from popcnn.torchrun import this_place
from popcnn.vision.labels import read_labels

_ENGINE_BATCH = 256


@dataclass(frozen=True)
class Flags:
    """Those that both kinds of training take."""

    data: Path
    out: Path
    net: str
    epochs: int
    steps: int | None
    batch: int
    shift: int | None
    flip: bool
    seed: int
    input_shape: tuple[int, ...] | None
    labels: Path | None
    device: str
    threads: int | None
    resume: bool
    plot: Path | None
    json: bool


class TrainingRun(ABC):
    """What can be refused is refused before any long work, and by every worker alike."""

    _whose: str  # answers the file is compared with
    _device: str
    _steps: int
    _epoch_steps: int

    def __init__(self, flags: Flags, usual_size: tuple[int, ...]) -> None:
        self._flags, self._usual_size, self._place = flags, usual_size, this_place()
        self._path = flags.out.with_suffix(".checkpoint")
        self._history: list[Epoch] = []

    def run(self) -> None:
        flags = self._flags
        self._require_files()
        resumed = Checkpoint.read(self._path) if flags.resume else None
        self._data, self._used = self._read(resumed)
        data = self._data
        with self._working():
            self._begin(min(data.input_shape[1:]) // 16 if flags.shift is None else flags.shift)
            if resumed:
                self._restore(resumed)
                self._history = list(resumed.history)
            self._introduce()
            self._test()  # the run may have been stopped in a test pass
            while self._step < self._steps:
                with self._progress(f"Epoch {self._step // self._epoch_steps + 1}") as show:
                    loss = self._train_epoch(show)
                self._history.append(Epoch(self._step, loss))
                self._test()
            if not self._place.leads:
                return
            answers = self._answers(final=True)
        self._model().save(flags.out)
        if flags.plot:
            curves.draw(self._history, self._epoch_steps, flags.net, flags.plot)
        self._conclude(answers)

    @property
    @abstractmethod
    def _step(self) -> int: ...

    @abstractmethod
    def _working(self) -> AbstractContextManager[None]:
        """Joins the other workers, if there are any."""

    @abstractmethod
    def _begin(self, shift: int) -> None:
        """Makes the trainer, and sets `_device`, `_steps` and `_epoch_steps`."""

    @abstractmethod
    def _train_epoch(self, progress: Progress) -> float:
        """To the end of the epoch or of the run. Gives the mean loss."""

    @abstractmethod
    def _answers(self, final: bool) -> Array:
        """The trainer's class for each test image."""

    @abstractmethod
    def _checkpoint(self) -> Checkpoint: ...

    @abstractmethod
    def _is_trained_on(self, checkpoint: Checkpoint, data: Dataset) -> bool:
        """With its classes in this order."""

    @abstractmethod
    def _restore(self, checkpoint: Checkpoint) -> None: ...

    @abstractmethod
    def _model(self) -> Model: ...

    def _require_files(self) -> None:
        for flag, path in {"--out": self._flags.out, "--plot": self._flags.plot}.items():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                if not os.access(path.parent, os.W_OK):
                    raise InputError(f"cannot write in {path.parent}. Choose another {flag}")

    def _read(self, resumed: Checkpoint | None) -> tuple[Dataset, DataSummary]:
        flags = self._flags
        with self._progress("Reading images") as show:
            data, origins = load_dataset(
                flags.data,
                input_shape=flags.input_shape,
                largest_size=self._usual_size,
                labels=None if flags.labels is None else read_labels(flags.labels),
                on_error=lambda reason: self._warn(f"left out: {reason}"),
                progress=show,
            )
        if resumed and not origins.is_numbered and not self._is_trained_on(resumed, data):
            # A checkpoint may have numbered folders in text order, and its outputs keep that order.
            as_text = in_order(data, sorted(data.labels))
            data = as_text if self._is_trained_on(resumed, as_text) else data
        train, test = (
            np.bincount(split.classes, minlength=len(data.labels))
            for split in (data.train, data.test)
        )
        splits = {"train": (origins.train, train), "test": (origins.test, test)}
        return data, DataSummary(data.labels, splits, origins.unused)

    def _introduce(self) -> None:
        data, workers = self._data, self._place.count
        self._say(
            f"{self._flags.net} on {self._device}"
            f"{f' with {workers} workers' if workers > 1 else ''}: "
            f"{len(data.train):,} training and {len(data.test):,} test images of "
            f"{'x'.join(map(str, data.input_shape))}, in {len(data.labels):,} classes"
        )
        for line in self._used.lines():
            self._say(line)
        if self._flags.resume:
            self._say(f"resuming from {self._path}, after step {self._step:,}")

    def _test(self) -> None:
        """Completes the last epoch's record, and saves the run."""
        if not self._place.leads or not self._history or self._history[-1].accuracy is not None:
            return
        step, loss, _ = self._history[-1]
        try:
            accuracy = float(np.mean(self._answers(final=False) == self._data.test.classes))
            self._history[-1] = Epoch(step, loss, accuracy)
        finally:
            self._save()
        epoch, epochs = (math.ceil(count / self._epoch_steps) for count in (step, self._steps))
        self._say(
            f"epoch {epoch}/{epochs}: loss {loss:.4f}, test accuracy {accuracy:.2%}",
            {"epoch": epoch, "step": step, "loss": loss, "accuracy": accuracy},
        )

    def _save(self) -> None:
        if self._place.leads:
            replace(self._checkpoint(), history=tuple(self._history)).write(self._path)

    def _conclude(self, trainers: Array) -> None:
        """Runs the file itself, on the CPU, which every install can."""
        out, test = self._flags.out, self._data.test
        engine = load(out).compile("cpu", self._flags.threads)
        count, size = len(test), out.stat().st_size
        parts = np.split(test.pixels, range(_ENGINE_BATCH, count, _ENGINE_BATCH))
        answers = np.concatenate([engine(part).argmax(axis=1) for part in parts])
        accuracy, agreed = np.mean(answers == test.classes), np.sum(answers == trainers)
        self._say(f"wrote {out} ({size:,} bytes)")
        self._say(
            f"its test accuracy is {accuracy:.2%}, and it gives {self._whose} label on "
            f"{agreed:,} of {count:,} images ({agreed / count:.2%})",
            {
                "path": str(out),
                "bytes": size,
                "accuracy": float(accuracy),
                "agreement": float(agreed / count),
                "data": self._used.record(),
            },
        )

    def _say(self, line: str, record: dict[str, object] | None = None) -> None:
        if self._place.leads and not self._flags.json:
            print(printable(line))
        elif self._place.leads and record:
            print_json(record)
        sys.stdout.flush()  # a log file should follow the run

    def _warn(self, message: str) -> None:
        if self._place.leads:
            report_warning(message)

    def _progress(self, title: str) -> AbstractContextManager[Progress]:
        return progress_bar(title) if self._place.leads else nullcontext(lambda done, total: None)
