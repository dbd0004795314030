"""A `.weights` file: a header, then each layer's float32 values, with nothing between."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from popcnn.formats import Progress
from popcnn.formats.darknet.cfg import LocatedError, Section
from popcnn.graph.tensor import Array

_EPSILON = 1e-5
_NORM = ("scales", "means", "variances")
_VERSION = struct.Struct("<3i")
_LATEST_VERSION = 1000


class Weights:
    """Gives each layer its values in turn. This base has none, for a cfg that needs none."""

    def __init__(self) -> None:
        self._unusable: Section | None = None

    def take(self, section: Section, counts: Mapping[str, int]) -> dict[str, Array]:
        """The next values, in the order of `counts`."""
        raise LocatedError(
            f"{section} needs weights. Name the .weights file with --weights, or weights= in Python"
        )

    def filters(self, section: Section, count: int, fan_in: int, norm: bool) -> tuple[Array, Array]:
        """Weights of shape (count, fan_in) and biases, with any batch norm folded in."""
        weights, statistics = {"weights": count * fan_in}, dict.fromkeys(_NORM * norm, count)
        rest = weights | statistics if section.kind == "connected" else statistics | weights
        values = self.take(section, {"biases": count} | rest)
        return self._folded(section, values["weights"].reshape(count, fan_in), values)

    def norm(self, section: Section, count: int) -> tuple[Array, Array]:
        """A lone batch norm's scales and biases."""
        values = self.take(section, dict.fromkeys(("biases", *_NORM), count))
        return self._folded(section, np.ones((count, 1), np.float32), values)

    def _folded(
        self, section: Section, weights: Array, values: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        biases = values["biases"]
        if "scales" in values:
            with np.errstate(all="ignore"):  # in float64 and rounded once, as Darknet does it
                scales, means, variances = (values[part].astype(np.float64) for part in _NORM)
                factors = scales / np.sqrt(variances + _EPSILON)
                np.multiply(weights, factors[:, None], out=weights, casting="same_kind")
                biases = (biases - factors * means).astype(np.float32)
        if np.isfinite(weights).all() and np.isfinite(biases).all():
            return weights, biases
        # The likeliest cause is a file for another cfg, which only its length can tell. So go on.
        self._unusable = self._unusable or section
        return np.zeros_like(weights), np.zeros_like(biases)


class WeightsFile(Weights):
    def __init__(self, file: BinaryIO, progress: Progress | None) -> None:
        super().__init__()
        self._file, self._progress = file, progress
        self._size = os.fstat(file.fileno()).st_size
        major, minor, _ = _VERSION.unpack(file.read(_VERSION.size).ljust(_VERSION.size, b"\xff"))
        # After the version comes the number of images seen, in 64 bits since version 0.2.
        header = _VERSION.size + (8 if major * 10 + minor >= 2 else 4)
        if self._size < header or not all(0 <= n <= _LATEST_VERSION for n in (major, minor)):
            raise LocatedError(
                f"{file.name} ({self._size:,} bytes) does not start as Darknet's weights do. "
                f"Is it the .weights file, and did its download finish?"
            )
        file.seek(header)

    def take(self, section: Section, counts: Mapping[str, int]) -> dict[str, Array]:
        end = self._file.tell() + 4 * sum(counts.values())
        if end > self._size:
            raise LocatedError(
                f"{self._file.name} has {end - self._size:,} bytes too few for {section}. "
                f"Is it the file for this cfg?"
            )
        values = {part: np.fromfile(self._file, "<f4", count) for part, count in counts.items()}
        if self._progress:
            self._progress(end, self._size)
        return values

    def finish(self, last: Section) -> None:
        if left_over := self._size - self._file.tell():
            raise LocatedError(
                f"{self._file.name} has {left_over:,} bytes left over after the last layer, "
                f"{last}. Is it the file for this cfg?"
            )
        if self._unusable:
            raise LocatedError(
                f"{self._file.name} holds NaN, infinity or a negative variance for "
                f"{self._unusable}. Did training diverge?"
            )
