"""The trainer: the public class, and then the same as `popcnn train --integer` runs it.

It checks its data, and hands the steps to a runner on its device.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.driver import gpu_count
from popcnn.data import Dataset
from popcnn.errors import InputError, ModelError, require_extra
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.integer.compiled import CompiledRunner
from popcnn.integer.exporting import to_model
from popcnn.integer.layers import Layer, State, Wiring
from popcnn.integer.network import Network, build
from popcnn.integer.program.kernel import Machine
from popcnn.integer.recipe import Feed, Recipe
from popcnn.integer.reference import ReferenceRunner
from popcnn.integer.state import Checkpoints, data_checksum, initial_state, loss_in_nats
from popcnn.runtime.devices import Device, choose_device
from popcnn.runtime.model import Model
from popcnn.training.checkpoint import Checkpoint, Epoch
from popcnn.training.loop import Method, Options
from popcnn.training.workers import device_of, this_worker, working

# A runner takes at most this many steps before progress is reported.
_STEPS_AT_ONCE = 16
_LARGEST_SIZE = (32, 32)  # that the command keeps of image files


class Trainer:
    """Trains a network on `uint8` images, (N, H, W, C) or grey (N, H, W), and their classes.

    Its weights depend on the network, the data and the recipe alone. With `distributed`, the
    processes of `torch.distributed`'s default group share each batch. Each is given all the data.
    """

    def __init__(
        self,
        network: Network,
        pixels: ArrayLike,
        classes: ArrayLike,
        recipe: Recipe,
        device: str = "auto",
        threads: int | None = None,
        distributed: bool = False,
    ) -> None:
        self.recipe, self._wiring = recipe, Wiring(network.layers)
        self._wiring.require_room(recipe.batch)
        images = _checked_images(pixels, self._wiring.input)
        labels = _checked_classes(classes, len(images), self._wiring.logits.channels)
        if len(images) < recipe.batch:
            raise InputError(
                f"{len(images):,} images do not fill a batch of {recipe.batch:,}. "
                f"Use a smaller batch"
            )
        self._feed = Feed(images, labels, recipe)
        self._checkpoints = Checkpoints(self._wiring, self._feed)
        state = initial_state(self._wiring, recipe)
        self._runner = _open_runner(self._wiring, self._feed, state, device, threads, distributed)
        self._set_state(state)
        self._epoch = -1  # whose order the runner has

    @property
    def device(self) -> str:
        return self._runner.description

    @property
    def step(self) -> int:
        """How many it has taken."""
        return self._step

    @property
    def epoch_steps(self) -> int:
        return self._feed.epoch_steps

    def train(self, steps: int | None = None, progress: Progress | None = None) -> float:
        """Takes that many of the recipe's steps, or all the rest. Returns their mean loss."""
        start, start_loss, left = self._step, self._loss, self.recipe.steps - self._step
        if steps is not None and not (hasattr(steps, "__index__") and steps >= 0):
            raise InputError(f"steps is a whole number, at least 0, not {steps!r}")
        stop = start + (left if steps is None else min(int(steps), left))
        try:
            while self._step < stop:
                self._advance(stop)
                if progress:
                    progress(self._step - start, stop - start)
        except KeyboardInterrupt:
            self._set_state(self.state())  # the runner may be some steps ahead
            raise
        added = loss_in_nats(self._loss, self.recipe) - loss_in_nats(start_loss, self.recipe)
        return added / (stop - start) if stop > start else math.nan

    def logits(self, pixels: ArrayLike) -> Array:
        """`float64`, (N, classes): exactly the integer results, times their power of two."""
        images = _checked_images(pixels, self._wiring.input)
        self._require_a_step()
        if not len(images):
            return np.zeros((0, self._wiring.logits.channels))
        integers, exponent = self._runner.logits(images)
        return np.asarray(np.ldexp(integers.astype(np.float64), -exponent))

    def predict(self, pixels: ArrayLike) -> Array:
        """Each image's class. It does not depend on the other images."""
        return np.asarray(self.logits(pixels).argmax(axis=1))

    def state(self) -> State:
        """A copy of the weights, momenta, statistics and exponents, by name."""
        return self._runner.state()

    def to_model(self) -> Model:
        """The network as it is now. It takes `uint8` pixels, and gives what `logits` gives."""
        self._require_a_step()
        return to_model(self._wiring, self.recipe, self.state())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint. If that fails, an earlier file at `path` stays as it was."""
        self._checkpoints.of(self.state()).write(Path(path))

    def resume(self, path: str | os.PathLike[str]) -> None:
        """Continues from a checkpoint of the same network, data and recipe, made on any device."""
        found = Checkpoint.read(Path(path))
        self._set_state(self._checkpoints.state_in(found, Path(path), like=self.state()))

    def _advance(self, stop: int) -> None:
        epoch, position = divmod(self._step, self.epoch_steps)
        if epoch != self._epoch:
            self._runner.set_order(self._feed.order(epoch))
            self._epoch = epoch
        count = min(stop - self._step, self.epoch_steps - position, _STEPS_AT_ONCE)
        self._loss = self._runner.take_steps(count)
        self._step += count

    def _set_state(self, state: State) -> None:
        self._runner.set_state(state)
        self._step, self._loss = int(state["step"][0]), int(state["loss"][0])

    def _require_a_step(self) -> None:
        if not self._step:
            raise ModelError("the network has no exponents yet. Train it for at least one step")


def _open_runner(
    wiring: Wiring, feed: Feed, like: State, name: str, threads: int | None, distributed: bool
) -> ReferenceRunner | CompiledRunner:
    device = choose_device(name, threads)
    if device.kind != "reference":
        return CompiledRunner(wiring, feed, like, open_machine(device, threads), distributed)
    if distributed:
        raise InputError("the reference runs in one process. Use the device cpu or cuda")
    return ReferenceRunner(wiring, feed)


def open_machine(device: Device, threads: int | None) -> Machine:
    """A back end is imported only when it is asked for."""
    if device.kind == "cpu":
        from popcnn.integer.cpu.machine import CpuMachine

        return CpuMachine(threads)
    from popcnn.integer.cuda.machine import CudaMachine

    return CudaMachine(device.index)


def _checked_images(pixels: ArrayLike, first: Layer) -> Array:
    """Returns them as a contiguous array of (N, H, W, C)."""
    given = np.asarray(pixels)
    images = given[..., None] if given.ndim == 3 and first.channels == 1 else given
    if images.dtype != np.uint8 or images.shape[1:] != first.shape:
        raise InputError(
            f"the network takes uint8 images of (N, {', '.join(map(str, first.shape))}), "
            f"with their channels last, not {given.dtype} of {given.shape}"
        )
    return np.ascontiguousarray(images)


def _checked_classes(classes: ArrayLike, images: int, count: int) -> Array:
    labels = np.asarray(classes)
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise InputError(
            f"labels are one whole number an image, not {labels.dtype} of {labels.shape}"
        )
    if len(labels) != images:
        raise InputError(f"there are {images:,} images but {len(labels):,} labels")
    if (outside := np.flatnonzero((labels < 0) | (labels >= count))).size:
        raise InputError(
            f"image {outside[0]} has the label {labels[outside[0]]}, which is out of range for "
            f"the network's {count} classes. Number them from 0 to {count - 1}"
        )
    return labels.astype(np.int32)


def integer_method(options: Options, choices: Mapping[str, Any]) -> Method:
    """Trains a named network. Only several workers need PyTorch.

    `choices` are the fields of the recipe that `options` lacks.
    """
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

    def make_trainer(data: Dataset) -> _LoopTrainer:
        epoch_steps = max(len(data.train) // options.batch, 1)  # `Trainer` refuses too few images
        steps = options.steps or options.epochs * epoch_steps
        whole = replace(recipe, steps=steps, shift=options.shift_for(data), flip=options.flip)
        network = build(options.net, len(data.labels), data.input_shape)
        return _LoopTrainer(
            network, data, whole, device=device, threads=threads, distributed=worker.count > 1
        )

    return Method(_LARGEST_SIZE, workers, make_trainer, _is_trained_on)


def _is_trained_on(checkpoint: Checkpoint, data: Dataset) -> bool:
    checksum = data_checksum(data.train.pixels, data.train.classes)
    return checkpoint.settings.get("data_checksum") == checksum


class _LoopTrainer(Trainer):
    """With all else that `popcnn.training.loop` needs of a trainer."""

    name = "the trainer"
    saves_within_epochs = True  # a step leaves the state that it read as it was

    def __init__(self, network: Network, data: Dataset, recipe: Recipe, **options: Any) -> None:
        super().__init__(network, data.train.pixels, data.train.classes, recipe, **options)
        self._data, self.steps = data, recipe.steps
        self.history: list[Epoch] = []
        self._tested: tuple[int, Array] | None = None  # the last test's step and answers

    def train_epoch(self, progress: Progress) -> None:
        before = self.step % self.epoch_steps
        left = self.epoch_steps - before
        self.train(left, lambda done, total: progress(before + done, before + total))

    @property
    def epoch_loss(self) -> float:
        # From the whole run's sum, so that an epoch's loss is the same if it was resumed midway.
        total, start = loss_in_nats(self._loss, self.recipe), 0
        for epoch in self.history:
            total, start = total - epoch.loss * (epoch.step - start), epoch.step
        return max(total, 0) / (self.step - start)

    def test_answers(self, exact: bool = False) -> Array:
        """They are always exact, so the last epoch's test serves as the final one."""
        if not self._tested or self._tested[0] != self.step:
            self._tested = self.step, self.predict(self._data.test.pixels)
        return self._tested[1]

    def checkpoint(self) -> Checkpoint:
        return self._checkpoints.of(self.state())

    def restore(self, checkpoint: Checkpoint, path: Path) -> None:
        self._set_state(self._checkpoints.state_in(checkpoint, path, like=self.state()))

    def finish(self) -> Model:
        return self.to_model().with_labels(self._data.labels)
