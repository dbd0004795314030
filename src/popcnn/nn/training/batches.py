"""Batches, drawn and augmented on the device that holds the images."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from popcnn.data import Dataset
from popcnn.nn.training.recipe import Recipe
from popcnn.nn.training.workers import Worker


class Batches:
    """Inputs are normalised floats, (N, C, H, W), with their channels last in memory."""

    def __init__(self, data: Dataset, recipe: Recipe, worker: Worker) -> None:
        self._recipe, self._worker = recipe, worker
        self._mean, self._scale = data.normalization()
        self._home = _home(data.train.pixels.nbytes + data.test.pixels.nbytes, worker.device)
        self._train, self._classes, self._test = (
            torch.as_tensor(array, device=self._home)
            for array in (data.train.pixels, data.train.classes, data.test.pixels)
        )
        self._rows, self._columns = (
            torch.arange(length, device=self._home) for length in data.input_shape[1:]
        )
        self.size = min(recipe.batch, len(data.train))
        self.per_epoch = len(data.train) // self.size

    def training(self, epoch: int, first: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's share of an epoch's batches. Only the seed and the epoch decide them."""
        count, shift = len(self._train), self._recipe.shift
        random = np.random.default_rng([self._recipe.seed, epoch])
        columns = [
            random.permutation(count),
            *random.integers(-shift, shift + 1, (2, count)),
            random.integers(0, 1 + self._recipe.flip, count),
        ]
        draws = torch.as_tensor(np.stack(columns, axis=1), device=self._home)
        for start in range(first * self.size, stop * self.size, self.size):
            share = draws[start + self._worker.rank : start + self.size : self._worker.count]
            chosen, down, across, flipped = torch.unbind(share[:, :, None], dim=1)
            classes = self._classes[chosen[:, 0]].to(self._worker.device)
            yield self._inputs(self._moved(chosen, down, across, flipped)), classes

    def test(self) -> Iterator[Tensor]:
        size = max(self.size // self._worker.count, 1)
        return map(self._inputs, torch.split(self._test, size))

    def _moved(self, chosen: Tensor, down: Tensor, across: Tensor, flipped: Tensor) -> Tensor:
        """One gather shifts and mirrors each image. Its edge fills the gap."""
        bottom, right = len(self._rows) - 1, len(self._columns) - 1
        rows = (self._rows + down).clamp_(0, bottom)
        columns = (self._columns + across).clamp_(0, right).sub_(flipped, alpha=right).abs_()
        return self._train[chosen[:, :, None], rows[:, :, None], columns[:, None, :]]

    def _inputs(self, pixels: Tensor) -> Tensor:
        floats = pixels.to(self._worker.device).float()
        return floats.sub_(self._mean).mul_(self._scale).permute(0, 3, 1, 2)


def _home(size: int, device: torch.device) -> torch.device:
    """The GPU, if the images leave half of its free memory."""
    if device.type == "cuda" and size > torch.cuda.mem_get_info(device)[0] / 2:
        return torch.device("cpu")
    return device
