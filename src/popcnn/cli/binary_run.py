"""Binary training's part in a run. It imports PyTorch."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch

from popcnn import Model
from popcnn.checkpoint import Checkpoint
from popcnn.cli import options
from popcnn.cli.training_run import Flags, TrainingRun
from popcnn.data import Dataset
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.nn import zoo
from popcnn.nn.exporting import require_exporter
from popcnn.nn.training.recipe import Recipe
from popcnn.nn.training.trainer import Trainer
from popcnn.nn.training.workers import this_worker, working


class BinaryRun(TrainingRun):
    _whose = "PyTorch's"

    def __init__(self, flags: Flags, learning_rate: float) -> None:
        super().__init__(flags, zoo.default_input_shape(flags.net)[1:])
        self._learning_rate = learning_rate
        with options.opening_device():
            self._worker = this_worker(flags.device)
        require_exporter()
        if flags.threads:
            torch.set_num_threads(flags.threads)

    @property
    def _step(self) -> int:
        return self._trainer.step

    def _working(self) -> AbstractContextManager[None]:
        return working(self._worker)

    def _begin(self, shift: int) -> None:
        flags, data = self._flags, self._data
        recipe = Recipe(flags.net, flags.batch, self._learning_rate, shift, flags.flip, flags.seed)
        torch.manual_seed(recipe.seed)
        network = zoo.build(recipe.net, len(data.labels), data.input_shape)
        self._trainer = Trainer(network, data, recipe, self._worker, flags.epochs, flags.steps)
        self._device = str(self._worker.device)
        self._steps, self._epoch_steps = self._trainer.steps, self._trainer.epoch_steps

    def _train_epoch(self, progress: Progress) -> float:
        return self._trainer.train_epoch(progress)

    def _answers(self, final: bool) -> Array:
        return self._trainer.test_answers(final)

    def _checkpoint(self) -> Checkpoint:
        return self._trainer.checkpoint()

    def _is_trained_on(self, checkpoint: Checkpoint, data: Dataset) -> bool:
        return checkpoint.settings.get("list_of_classes") == list(data.labels)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._trainer.restore(checkpoint, self._path)

    def _model(self) -> Model:
        return self._trainer.finish()
