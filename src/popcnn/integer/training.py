"""Integer training as `popcnn train --integer` runs it. Only several workers need PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.driver import gpu_count
from popcnn.data import Dataset
from popcnn.errors import require_extra
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.integer.network import Network, build
from popcnn.integer.recipe import Recipe
from popcnn.integer.state import Checkpoints, data_checksum, loss_in_nats
from popcnn.integer.trainer import Trainer
from popcnn.runtime.devices import choose_device
from popcnn.runtime.model import Model
from popcnn.training.checkpoint import Checkpoint, Epoch
from popcnn.training.loop import Method, Options
from popcnn.training.workers import device_of, this_worker, working

_LARGEST_SIZE = (32, 32)


def integer_method(options: Options, choices: Mapping[str, Any]) -> Method:
    """Trains a named network. `choices` are the fields of the recipe that `options` lacks."""
    # Made now, to refuse bad values. The data decides the length and the usual shift.
    recipe = Recipe(
        options.steps or 1, options.batch, options.seed, shift=options.shift or 0, **choices
    )
    worker, device, threads = this_worker(), options.device, options.threads
    choose_device(device, threads)
    workers: AbstractContextManager[None] = nullcontext()
    if worker.count > 1:  # each takes a GPU, or its share of the cores
        require_extra("train", "torch", "training with several workers")
        lacks_gpus = device.strip().lower() == "auto" and gpu_count() < worker.local_count
        own = device_of(worker, "cpu" if lacks_gpus else device)
        device, workers = str(own), working(worker, own)
        threads = threads or max(default_threads() // worker.local_count, 1)

    def make_trainer(data: Dataset) -> IntegerTrainer:
        epoch_steps = max(len(data.train) // options.batch, 1)  # `Trainer` refuses too few images
        steps = options.steps or options.epochs * epoch_steps
        whole = replace(recipe, steps=steps, shift=options.shift_for(data), flip=options.flip)
        network = build(options.net, len(data.labels), data.input_shape)
        return IntegerTrainer(network, data, whole, device, threads, worker.count > 1)

    return Method(_LARGEST_SIZE, workers, make_trainer, _is_trained_on)


def _is_trained_on(checkpoint: Checkpoint, data: Dataset) -> bool:
    checksum = data_checksum(data.train.pixels, data.train.classes)
    return checkpoint.settings.get("data_checksum") == checksum


class IntegerTrainer:
    """The public `Trainer`, in the form that the loop takes."""

    name = "the trainer"
    saves_within_epochs = True  # a step leaves the state that it read as it was

    def __init__(
        self,
        network: Network,
        data: Dataset,
        recipe: Recipe,
        device: str,
        threads: int | None,
        distributed: bool,
    ) -> None:
        run = network, data.train.pixels, data.train.classes, recipe
        self._trainer = Trainer(*run, device, threads, distributed)
        self._checkpoints, self._data = Checkpoints(*run), data
        self.device_name = self._trainer.device
        self.steps, self.epoch_steps = recipe.steps, self._trainer.epoch_steps
        self.history: list[Epoch] = []
        self._tested: tuple[int, Array] | None = None  # the last test's step and answers

    @property
    def step(self) -> int:
        return self._trainer.step

    def train_epoch(self, progress: Progress) -> float:
        trainer, before = self._trainer, self.step % self.epoch_steps
        trainer.train(
            self.epoch_steps - before, lambda done, total: progress(before + done, before + total)
        )
        # From the whole run's sum, so that an epoch's loss is the same if it was resumed midway.
        total, start = loss_in_nats(int(trainer.state()["loss"][0]), trainer.recipe), 0
        for epoch in self.history:
            total, start = total - epoch.loss * (epoch.step - start), epoch.step
        return max(total, 0) / (self.step - start)

    def test_answers(self, exact: bool = False) -> Array:
        """They are always exact, so the last epoch's test serves as the final one."""
        if not self._tested or self._tested[0] != self.step:
            self._tested = self.step, self._trainer.predict(self._data.test.pixels)
        return self._tested[1]

    def checkpoint(self) -> Checkpoint:
        return self._checkpoints.of(self._trainer.state())

    def restore(self, checkpoint: Checkpoint, path: Path) -> None:
        self._trainer.resume(path)

    def finish(self) -> Model:
        return self._trainer.to_model().with_labels(self._data.labels)
