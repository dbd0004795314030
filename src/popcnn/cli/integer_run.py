"""Integer training's part in a run. Only several workers import PyTorch."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from popcnn import Model
from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.driver import gpu_count
from popcnn.checkpoint import Checkpoint
from popcnn.cli import options
from popcnn.cli.training_run import Flags, TrainingRun
from popcnn.data import Dataset
from popcnn.errors import require_extra
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.integer import Recipe, Trainer, zoo
from popcnn.integer.checkpoints import data_checksum
from popcnn.runtime.devices import choose_device

_USUAL_SIZE = (32, 32)
_SECONDS_BETWEEN_SAVES = 30


class IntegerRun(TrainingRun):
    _whose = "the trainer's"

    def __init__(self, flags: Flags, choices: Mapping[str, Any]) -> None:
        """`choices` are fields of the recipe."""
        super().__init__(dataclasses.replace(flags, net=zoo.require_known(flags.net)), _USUAL_SIZE)
        self._name, self._threads = flags.device, flags.threads
        self._group: AbstractContextManager[None] = nullcontext()
        self._tested: tuple[int, Array] | None = None
        with options.opening_device():
            self._recipe = Recipe(
                flags.steps or 1, flags.batch, flags.seed, shift=flags.shift or 0, **choices
            )
            choose_device(flags.device, flags.threads)
            if self._place.count > 1:
                self._take_place()

    def _take_place(self) -> None:
        """Each worker has its own GPU, or its share of the cores."""
        require_extra("train", "torch", "training with several workers")
        from popcnn.nn.training.workers import this_worker, working

        neighbours = self._place.local_count
        lacks_gpus = self._name.strip().lower() == "auto" and gpu_count() < neighbours
        worker = this_worker("cpu" if lacks_gpus else self._name)
        self._name, self._group = str(worker.device), working(worker)
        self._threads = self._threads or max(default_threads() // neighbours, 1)

    @property
    def _step(self) -> int:
        return self._trainer.step

    def _working(self) -> AbstractContextManager[None]:
        return self._group

    def _begin(self, shift: int) -> None:
        flags, data = self._flags, self._data
        self._epoch_steps = max(len(data.train) // flags.batch, 1)  # the trainer explains 0
        self._steps = flags.steps or flags.epochs * self._epoch_steps
        self._trainer = Trainer(
            zoo.build(flags.net, len(data.labels), data.input_shape),
            data.train.pixels,
            data.train.classes,
            dataclasses.replace(self._recipe, steps=self._steps, shift=shift, flip=flags.flip),
            self._name,
            self._threads,
            distributed=self._place.count > 1,
        )
        self._device = self._trainer.device

    def _train_epoch(self, progress: Progress) -> float:
        """A step's state is whole until the next one's is, so a run can be saved at any time."""
        start, before, saved = self._step, self._step % self._epoch_steps, time.monotonic()

        def between_steps(done: int, total: int) -> None:
            nonlocal saved
            progress(before + done, before + total)
            if done < total and time.monotonic() - saved >= _SECONDS_BETWEEN_SAVES:
                self._save()
                saved = time.monotonic()

        try:
            self._trainer.train(self._epoch_steps - before, between_steps)
        except KeyboardInterrupt:
            if self._step > start:
                self._save()
                self._warn(f"stopped after step {self._step:,}. Add --resume to continue")
            raise
        return self._loss_since_last_record()

    def _loss_since_last_record(self) -> float:
        """From the whole run's sum, so that it is the same for an epoch that was resumed."""
        total, last = self._trainer._summed_loss, 0
        for epoch in self._history:
            total, last = total - epoch.loss * (epoch.step - last), epoch.step
        return max(total, 0) / (self._step - last)

    def _answers(self, final: bool) -> Array:
        if not self._tested or self._tested[0] != self._step:
            self._tested = self._step, self._trainer.predict(self._data.test.pixels)
        return self._tested[1]

    def _checkpoint(self) -> Checkpoint:
        return self._trainer._checkpoints.of(self._trainer.state())

    def _is_trained_on(self, checkpoint: Checkpoint, data: Dataset) -> bool:
        checksum = data_checksum(data.train.pixels, data.train.classes)
        return checkpoint.settings.get("data_checksum") == checksum

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._trainer._restore(checkpoint, self._path)

    def _model(self) -> Model:
        return self._trainer.to_model().with_labels(self._data.labels)
