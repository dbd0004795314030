"""Batches of images with their classes: from a user's loader, or from a data set's files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from popcnn.backends.cores import default_threads
from popcnn.backends.host_images import resize_antialiased
from popcnn.data.examples import Examples, decoded
from popcnn.errors import InputError
from popcnn.graph.images import Fitting
from popcnn.graph.tensor import Array
from popcnn.training.report import Report

MOST_BYTES_IN_MEMORY = 2**31  # of one split's pixels

Batch = tuple[Tensor, Tensor]


class Loader(Protocol):
    """Such as a `DataLoader`. Each pass gives all batches of images and their classes."""

    def __iter__(self) -> Iterator[Any]: ...

    def __len__(self) -> int: ...


def endless(loader: Loader, device: torch.device) -> Iterator[Batch]:
    """One pass after another. A batch of one image is left out, since batch norm needs two."""
    while True:
        is_empty = True
        for images, classes in loader:
            if len(images) > 1:
                is_empty = False
                images = images.to(device, torch.float32, memory_format=torch.channels_last)
                yield images, classes.to(device, torch.int64)
        if is_empty:
            raise InputError("training needs batches of 2 or more images, on every pass")


def count_images(loader: Loader) -> int:
    """Roughly, since the last batch may be short."""
    return len(loader) * len(next(iter(loader))[0])


class Pixels:
    """A `Loader` of one split's `uint8` pixels, (N, H, W, C), in order.

    They are decoded once and kept on `device`. If there are too many for that, each batch is read
    from disk while the one before it is used. An unreadable image is reported once, and left out.
    """

    def __init__(
        self,
        examples: Examples,
        fitting: Fitting,
        batch: int,
        device: torch.device,
        report: Report,
        threads: int | None = None,
    ) -> None:
        self.fitting, self.device = fitting, device
        self._examples, self._report, self._threads = examples, report, threads or default_threads()
        self.classes, self.batch = examples.classes, batch
        self._unreadable: set[int] = set()
        self._kept: Batch | None = None
        if len(examples) * math.prod(fitting.shape) <= MOST_BYTES_IN_MEMORY:
            self._keep()

    def __len__(self) -> int:
        return math.ceil(len(self.classes) / self.batch)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches(torch.arange(len(self.classes)))

    def batches(self, order: Tensor) -> Iterator[Batch]:
        if self._kept is None:
            return self._read(torch.split(order, self.batch))
        pixels, classes = self._kept
        return ((pixels[x], classes[x]) for x in torch.split(order.to(self.device), self.batch))

    def _keep(self) -> None:
        shape = (len(self.classes), *self.fitting.extent, self.fitting.channels)
        pixels, done = torch.empty(shape, dtype=torch.uint8, device=self.device), 0
        with self._report.progress("Reading images") as show:
            for images, _ in self:
                pixels[done : done + len(images)] = images
                show(done := done + len(images), len(pixels))
        self.classes = np.delete(self.classes, list(self._unreadable))
        self._kept = pixels[:done], torch.as_tensor(self.classes, device=self.device)

    def _read(self, batches: Iterable[Tensor]) -> Iterator[Batch]:
        with ThreadPoolExecutor(self._threads) as pool:
            waiting: dict[int, Future[Array]] = {}
            for numbers in batches:
                started = {number: pool.submit(self._fitted, number) for number in numbers.tolist()}
                yield from self._collected(waiting)
                waiting = started
            yield from self._collected(waiting)

    def _fitted(self, number: int) -> Array:
        image = decoded(self._examples.images[number], self.fitting)
        return resize_antialiased(image, self.fitting)

    def _collected(self, waiting: dict[int, Future[Array]]) -> Iterator[Batch]:
        images = {}
        for number, future in waiting.items():
            try:
                images[number] = future.result()
            except InputError as error:
                if number not in self._unreadable:
                    self._report.warn(f"left out: {error}")
                self._unreadable.add(number)
        if len(self._unreadable) == len(self._examples):
            raise InputError(f"none of the images of {self._examples.origin} can be read")
        if images:
            pixels, classes = np.stack(list(images.values())), self.classes[list(images)]
            yield torch.as_tensor(pixels, device=self.device), torch.as_tensor(classes)


class Shuffled:
    """A `Loader` of normalised images for training: whole batches, in a new order each pass."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels, fitting = pixels, pixels.fitting
        self._mean, self._scale = (
            torch.as_tensor(x, device=pixels.device) for x in (fitting.mean, fitting.scale)
        )

    def __len__(self) -> int:
        return max(len(self._pixels.classes) // self._pixels.batch, 1)

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self._pixels.classes))[: len(self) * self._pixels.batch]
        for pixels, classes in self._pixels.batches(order):
            yield ((pixels - self._mean) * self._scale).permute(0, 3, 1, 2), classes
