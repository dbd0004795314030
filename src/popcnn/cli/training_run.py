"""The course of `popcnn train`, and what it prints. It imports PyTorch."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch

from popcnn import InputError, load
from popcnn.cli import options
from popcnn.cli.terminal import print_json, progress_bar, report_warning
from popcnn.data import Dataset, read_dataset
from popcnn.formats import Progress
from popcnn.nn import zoo
from popcnn.nn.exporting import require_exporter
from popcnn.nn.training.checkpoint import require_no_unfinished_run
from popcnn.nn.training.recipe import Recipe
from popcnn.nn.training.trainer import Trainer
from popcnn.nn.training.workers import this_worker, working
from popcnn.tables import printable
from popcnn.vision.labels import read_labels

_ENGINE_BATCH = 256


class TrainingRun:
    """What can be refused is refused here, before any long work."""

    def __init__(
        self, net: str, out: Path, device: str, threads: int | None, resume: bool, json: bool
    ) -> None:
        self._usual_size = zoo.default_input_shape(net)[1:]
        self._out, self._checkpoint = out, out.with_suffix(".checkpoint")
        self._threads, self._resume, self._json = threads, resume, json
        with options.opening_device():
            self._worker = this_worker(device)
        require_exporter()
        if not resume:
            require_no_unfinished_run(self._checkpoint)
        out.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(out.parent, os.W_OK):
            raise InputError(f"cannot write in {out.parent}. Choose another --out")
        if threads:
            torch.set_num_threads(threads)

    def read(self, path: Path, shape: tuple[int, ...] | None, labels: Path | None) -> Dataset:
        with self._progress("Reading pictures") as show:
            return read_dataset(
                path,
                input_shape=shape,
                largest_size=self._usual_size,
                labels=None if labels is None else read_labels(labels),
                on_error=self._warn,
                progress=show,
            )

    def train(self, data: Dataset, recipe: Recipe, epochs: int, steps: int | None) -> None:
        torch.manual_seed(recipe.seed)
        network = zoo.build(recipe.net, len(data.labels), data.input_shape)
        with working(self._worker):
            trainer = Trainer(network, data, recipe, self._worker, epochs, steps)
            if self._resume:
                trainer.resume(self._checkpoint)
            self._introduce(data, recipe, trainer)
            while trainer.step < trainer.steps:
                self._run_epoch(data, trainer)
            if self._worker.leads:
                answers = trainer.test_answers(exact=True)
        if self._worker.leads:
            trainer.finish().save(self._out)
            self._conclude(data, answers)

    def _introduce(self, data: Dataset, recipe: Recipe, trainer: Trainer) -> None:
        worker = self._worker
        self._say(
            f"{recipe.net} on {worker.device}"
            f"{f' with {worker.count} workers' if worker.count > 1 else ''}: "
            f"{len(data.train):,} training and {len(data.test):,} test pictures of "
            f"{'x'.join(map(str, data.input_shape))}, in {len(data.labels):,} classes"
        )
        if self._resume:
            self._say(f"resuming from {self._checkpoint}, after step {trainer.step:,}")

    def _run_epoch(self, data: Dataset, trainer: Trainer) -> None:
        with self._progress("Training") as show:
            loss = trainer.train_epoch(show)
        if not self._worker.leads:
            return
        trainer.save(self._checkpoint)
        accuracy = float(np.mean(trainer.test_answers() == data.test.classes))
        self._say(
            f"epoch {trainer.epoch}/{trainer.epochs}: "
            f"loss {loss:.4f}, test accuracy {accuracy:.2%}",
            {"epoch": trainer.epoch, "step": trainer.step, "loss": loss, "accuracy": accuracy},
        )

    def _conclude(self, data: Dataset, pytorchs: np.ndarray) -> None:
        """Runs the file itself, on the CPU, which every install can."""
        engine = load(self._out).compile("cpu", self._threads)
        count, size = len(data.test), self._out.stat().st_size
        parts = np.split(data.test.pixels, range(_ENGINE_BATCH, count, _ENGINE_BATCH))
        answers = np.concatenate([engine(part).argmax(axis=1) for part in parts])
        accuracy, agreed = np.mean(answers == data.test.classes), np.sum(answers == pytorchs)
        self._say(f"wrote {self._out} ({size:,} bytes)")
        self._say(
            f"its test accuracy is {accuracy:.2%}, and it gives PyTorch's label on "
            f"{agreed:,} of {count:,} pictures ({agreed / count:.2%})",
            {
                "path": str(self._out),
                "bytes": size,
                "accuracy": float(accuracy),
                "agreement": float(agreed / count),
            },
        )

    def _say(self, line: str, record: dict[str, object] | None = None) -> None:
        if self._worker.leads and not self._json:
            print(printable(line))
        elif self._worker.leads and record:
            print_json(record)
        sys.stdout.flush()  # a log file should follow the run

    def _warn(self, reason: str) -> None:
        if self._worker.leads:
            report_warning(f"left out: {reason}")

    def _progress(self, title: str) -> AbstractContextManager[Progress]:
        return progress_bar(title) if self._worker.leads else nullcontext(lambda done, total: None)
