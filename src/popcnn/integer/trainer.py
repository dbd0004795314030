"""The public trainer. It checks its data, and hands the steps to a runner on its device."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import InputError, ModelError
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.integer.compiled import CompiledRunner
from popcnn.integer.exporting import to_model
from popcnn.integer.layers import Layer, Wiring
from popcnn.integer.network import Network
from popcnn.integer.program.kernel import Machine
from popcnn.integer.recipe import Feed, Recipe
from popcnn.integer.reference.step import ReferenceRunner
from popcnn.integer.state import Checkpoints, State, initial_state, loss_in_nats
from popcnn.runtime.devices import Device, choose_device
from popcnn.runtime.model import Model

# A runner takes at most this many steps before progress is reported.
_STEPS_AT_ONCE = 16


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
        numbers = _checked_classes(classes, len(images), self._wiring.logits.channels)
        if len(images) < recipe.batch:
            raise InputError(
                f"{len(images):,} images do not fill a batch of {recipe.batch:,}. "
                f"Use a smaller batch"
            )
        self._feed = Feed(images, numbers, recipe)
        self._checkpoints = Checkpoints(network, images, numbers, recipe)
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
        self._set_state(self._checkpoints.read_state(Path(path), like=self.state()))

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
    numbers = np.asarray(classes)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise InputError(
            f"labels are one whole number an image, not {numbers.dtype} of {numbers.shape}"
        )
    if len(numbers) != images:
        raise InputError(f"there are {images:,} images but {len(numbers):,} labels")
    if (outside := np.flatnonzero((numbers < 0) | (numbers >= count))).size:
        raise InputError(
            f"image {outside[0]} has the label {numbers[outside[0]]}, which is out of range for "
            f"the network's {count} classes. Number them from 0 to {count - 1}"
        )
    return numbers.astype(np.int32)
