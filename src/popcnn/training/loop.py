"""A training run, from a data set on disk to a model file. It is the same for every trainer.

`train` reads the data, and then trains, tests and saves a checkpoint, an epoch at a time. A
`Method` stands for one kind of training, and makes the `Trainer` that takes the steps.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from popcnn.data import Dataset
from popcnn.data.dataset import DataSummary, in_order, load_dataset
from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.file import read_network
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model
from popcnn.training.checkpoint import Checkpoint, Epoch
from popcnn.training.report import Report, draw_plot
from popcnn.training.workers import this_worker
from popcnn.vision.arguments import read_labels

SECONDS_BETWEEN_SAVES = 30  # within an epoch
_ENGINE_BATCH = 256


@dataclass(frozen=True)
class Options:
    """Those that every kind of training takes. Each is named for its flag of `popcnn train`."""

    data: Path
    out: Path
    net: str
    epochs: int
    steps: int | None  # in place of `epochs`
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
    test_every: int = 1  # epochs

    def shift_for(self, data: Dataset) -> int:
        return min(data.input_shape[1:]) // 16 if self.shift is None else self.shift


class Trainer(Protocol):
    """What the loop needs of a trainer."""

    name: str  # in "it gives PyTorch's label"
    saves_within_epochs: bool  # whether it has a whole state at any time, even after an interrupt
    steps: int  # of the whole run
    history: list[Epoch]  # which the loop fills

    @property
    def device(self) -> str: ...

    @property
    def epoch_steps(self) -> int: ...

    @property
    def step(self) -> int:
        """How many it has taken."""

    @property
    def epoch_loss(self) -> float:
        """The mean loss of the epoch that has just ended."""

    def train_epoch(self, progress: Progress) -> None:
        """To the end of the epoch or of the run."""

    def test_answers(self, exact: bool = False) -> Array:
        """The class of each test image. If `exact`, in the precision of the model file."""

    def checkpoint(self) -> Checkpoint:
        """Without the history."""

    def restore(self, checkpoint: Checkpoint, path: Path) -> None:
        """Continues from the checkpoint at `path`. One from another run is a `ModelError`."""

    def finish(self) -> Model:
        """The network, with its preprocessing and labels. Training cannot go on after this."""


@dataclass(frozen=True)
class Method:
    """A kind of training, with options that it has already checked."""

    largest_size: tuple[int, ...]  # larger image files are stretched to this height and width
    workers: AbstractContextManager[None]  # within which this process has joined the others
    make_trainer: Callable[[Dataset], Trainer]
    is_trained_on: Callable[[Checkpoint, Dataset], bool]  # with the classes in this order


def train(options: Options, method: Method, report: Report) -> None:
    """Bad options, data and checkpoints are refused before training, by every worker alike."""
    worker = this_worker()
    report = report if worker.leads else Report()
    make_folders(options)
    path = checkpoint_path(options.out)
    resumed = Checkpoint.read(path) if options.resume else None
    data, summary = _read_data(options, method, resumed, report)

    with method.workers:
        trainer = method.make_trainer(data)
        if resumed:
            trainer.restore(resumed, path)
            trainer.history = list(resumed.history)
        report.started(options.net, trainer.device, worker.count, data, summary)
        if resumed:
            report.resumed(path, trainer.step)
        _Epochs(trainer, data.test.classes, options.test_every, path, report, worker.leads).run()
        if not worker.leads:
            return
        expected = trainer.test_answers(exact=True)

    trainer.finish().save(options.out)
    if options.plot:
        draw_plot(trainer.history, trainer.epoch_steps, options.net, options.plot)
    answers = _answers_of_file(options.out, data.test.pixels, options.threads)
    is_right, agrees = answers == data.test.classes, answers == expected
    report.finished(options.out, is_right, agrees, trainer.name, summary)


def checkpoint_path(out: Path) -> Path:
    return out.with_suffix(".checkpoint")


def make_folders(options: Options) -> None:
    for flag, path in {"--out": options.out, "--plot": options.plot}.items():
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path.parent, os.W_OK):
                raise InputError(f"cannot write in {path.parent}. Choose another {flag}")


def _read_data(
    options: Options, method: Method, resumed: Checkpoint | None, report: Report
) -> tuple[Dataset, DataSummary]:
    with report.progress("Reading images") as show:
        data, origins = load_dataset(
            options.data,
            input_shape=options.input_shape,
            largest_size=method.largest_size,
            labels=None if options.labels is None else read_labels(options.labels),
            on_error=lambda reason: report.warn(f"left out: {reason}"),
            progress=show,
        )
    if resumed and not origins.is_numbered and not method.is_trained_on(resumed, data):
        # Released checkpoints have folders with numeric names in text order: 1, 10, 2.
        in_text_order = in_order(data, sorted(data.labels))
        if method.is_trained_on(resumed, in_text_order):
            data = in_text_order
    splits = {
        "train": (origins.train, np.bincount(data.train.classes, minlength=len(data.labels))),
        "test": (origins.test, np.bincount(data.test.classes, minlength=len(data.labels))),
    }
    return data, DataSummary(data.labels, splits, origins.unused)


@dataclass(frozen=True)
class _Epochs:
    """Every worker trains. Only the leader tests and saves."""

    trainer: Trainer
    test_classes: Array
    test_every: int
    path: Path  # of the checkpoint
    report: Report
    leads: bool

    def run(self) -> None:
        trainer = self.trainer
        if trainer.history and trainer.history[-1].accuracy is None:
            self._test()  # the run was stopped during this test
        while trainer.step < trainer.steps:
            number = trainer.step // trainer.epoch_steps + 1
            with self.report.progress(f"Epoch {number}") as show:
                if trainer.saves_within_epochs:
                    self._train_and_save(show)
                else:
                    trainer.train_epoch(show)
            if number % self.test_every == 0 or trainer.step == trainer.steps:
                trainer.history.append(Epoch(trainer.step, trainer.epoch_loss))
                self._test()

    def _train_and_save(self, show: Progress) -> None:
        """An epoch, with a checkpoint now and then, and one at Ctrl-C."""
        trainer = self.trainer
        start, saved_at = trainer.step, time.monotonic()

        def between_steps(done: int, total: int) -> None:
            nonlocal saved_at
            show(done, total)
            if done < total and time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
                self._save()
                saved_at = time.monotonic()

        try:
            trainer.train_epoch(between_steps)
        except KeyboardInterrupt:
            if (step := trainer.step) > start:
                if step % trainer.epoch_steps == 0 or step == trainer.steps:
                    trainer.history.append(Epoch(step, trainer.epoch_loss))  # resuming tests it
                self._save()
                self.report.warn(f"stopped after step {step:,}. Add --resume to continue")
            raise

    def _test(self) -> None:
        """Adds the accuracy to the last epoch's record. The run is saved even if that fails."""
        if not self.leads:
            return
        trainer = self.trainer
        step, loss, _ = trainer.history[-1]
        try:
            accuracy = float(np.mean(trainer.test_answers() == self.test_classes))
            trainer.history[-1] = Epoch(step, loss, accuracy)
        finally:
            self._save()
        number, count = (math.ceil(x / trainer.epoch_steps) for x in (step, trainer.steps))
        self.report.tested(number, count, trainer.history[-1])

    def _save(self) -> None:
        if self.leads:
            history = tuple(self.trainer.history)
            replace(self.trainer.checkpoint(), history=history).write(self.path)


def _answers_of_file(path: Path, pixels: Array, threads: int | None) -> Array:
    """On the CPU, which every install can use."""
    engine = Model(read_network(path)).compile("cpu", threads)
    batches = np.split(pixels, range(_ENGINE_BATCH, len(pixels), _ENGINE_BATCH))
    return np.concatenate([engine(batch).argmax(axis=1) for batch in batches])
