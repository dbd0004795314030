"""What fine-tuning gives, with the accuracy, size and time of each model's saved file."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from popcnn.graph.file import read_network
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.nn.quantizing import Bits
from popcnn.runtime.model import Model
from popcnn.tables import format_table
from popcnn.timing import median_seconds

_TIMING_ROUNDS = 2
_EQUAL_TIMES = 1.05
_UNMOVED = ((0, 0),)
# A shift changes which values round up, so a mean over shifts has less of that noise.
SHIFTS = (*_UNMOVED, (-1, -1), (-1, 1), (1, -1), (1, 1))
_SHIFT_SHARE = 1 / 16  # of an image's side


@dataclass(frozen=True)
class Measurement:
    """Of a saved file, on this machine's CPU."""

    accuracy: float | None  # on the test images, if there are any
    bytes: int
    seconds: float  # for one image on one core

    def beats(self, other: Measurement) -> bool:
        """Whether it is faster, or as fast and smaller."""
        is_as_fast = self.seconds <= _EQUAL_TIMES * other.seconds
        return _EQUAL_TIMES * self.seconds < other.seconds or (
            is_as_fast and self.bytes < other.bytes
        )


@dataclass(frozen=True)
class Drop:
    """The accuracy that a model loses against another on the same images, in points."""

    mean: float
    standard_error: float

    @classmethod
    def between(cls, before: Array, after: Array) -> Drop:
        """From each model's `hits`."""
        losses = (100 * (before - after)).round(9)  # so that equal shares cancel exactly
        return cls(float(losses.mean()), float(losses.std()) / math.sqrt(len(losses)))

    def is_within(self, points: float) -> bool:
        """With a margin, since a search would otherwise stop at a model that was lucky."""
        return self.mean + self.standard_error <= points


@dataclass(frozen=True)
class FineTuned:
    """What `finetune` made. It prints as a table."""

    model: Model
    module: nn.Module  # the tuned float network
    bits: dict[str, Bits]  # of the layers that are narrower than int8
    measurements: Mapping[str, Measurement]  # of "float", "int8", and "low-bit" if that is `model`

    def __str__(self) -> str:
        rows = [("model", "test accuracy", "bytes", "ms on one core")]
        for name, x in self.measurements.items():
            accuracy = "-" if x.accuracy is None else f"{x.accuracy:.2%}"
            rows.append((name, accuracy, f"{x.bytes:,}", f"{1000 * x.seconds:.3f}"))
        return format_table(rows, "<>>>")


def measure(
    models: Mapping[str, Model], image: Any, test: Iterable[Any] | None, threads: int | None
) -> dict[str, Measurement]:
    """Saves each and reads it back. `image` is a batch of one, to time them on."""
    saved, sizes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.items():
            model.save(path := Path(folder, f"{name}.popcnn"))
            saved[name], sizes[name] = Model(read_network(path)), path.stat().st_size
    calls = [partial(model.compile("cpu", 1), image) for model in saved.values()]
    # In turns, so that a busy moment does not count against one model.
    times = np.min([[median_seconds(call) for call in calls] for _ in range(_TIMING_ROUNDS)], 0)
    return {
        name: Measurement(
            None if test is None else float(hits(model, test, threads).mean()), sizes[name], time
        )
        for (name, model), time in zip(saved.items(), times.tolist(), strict=True)
    }


def hits(
    model: Model, loader: Iterable[Any], threads: int | None, shifts: Sequence[Pair] = _UNMOVED
) -> Array:
    """For each image, the share of its shifted copies that the model labels correctly."""
    engine, shares = model.compile("cpu", threads), []
    for batch in loader:
        images, classes = (x.cpu().numpy() for x in batch)
        answers = [engine(_shifted(images, shift)).argmax(1) for shift in shifts]
        shares.append(np.equal(answers, classes).mean(axis=0))
    return np.concatenate(shares)


def _shifted(images: Array, shift: Pair) -> Array:
    """Pixels have their channels last, and floats first. The edge fills the gap."""
    for axis, direction in enumerate(shift, 1 if images.dtype == np.uint8 else 2):
        side = images.shape[axis]
        places = np.arange(side) + direction * round(side * _SHIFT_SHARE)
        images = images.take(places, axis, mode="clip")
    return images
