"""The public `Predictor`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from popcnn.bulk.answerer import Answerer, finds_boxes, reader_for
from popcnn.bulk.answers import Record
from popcnn.errors import InputError
from popcnn.graph.images import fitting_of
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model
from popcnn.vision.arguments import as_arrays, labelled_network

_CLASS_COLUMNS = ("class_id", "label", "score", "outputs")
_BOX_COLUMNS = ("width", "height", "detections")


class Predictor:
    """For Ray Data's `map_batches`. Each worker compiles the model for its own hardware.

    `column` holds images, as (H, W, C) arrays or paths. The other arguments are those of
    `Model.compile`, and a `Detector`'s `threshold`, `iou` and `distance_iou`, where `None` is the
    default.
    """

    def __init__(
        self,
        model: Model,
        column: str = "image",
        *,
        device: str = "auto",
        threads: int | None = 1,
        precision: str = "float32",
        **selection: Any,
    ) -> None:
        self._column, self._fitting = column, fitting_of(labelled_network(model, None))
        self._answerer = Answerer(model, device, threads, precision, **selection)
        self._batch = reader_for(model).largest_batch
        self._columns = _BOX_COLUMNS if finds_boxes(model) else _CLASS_COLUMNS

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the columns of `popcnn run --json`. Pixels are dropped; all other columns stay."""
        if self._column not in batch:
            raise InputError(f"there is no column {self._column!r}. The batch has {list(batch)}")
        images, records = batch[self._column], []
        for start in range(0, len(images), self._batch):
            records += self._records(list(images[start : start + self._batch]))
        kept = dict(batch)
        if not all(isinstance(image, (str, os.PathLike)) for image in images):
            del kept[self._column]
        return kept | {name: _objects([x.get(name) for x in records]) for name in self._columns}

    def _records(self, images: list[Any]) -> list[Record]:
        # NumPy's strings have an `ndim`, and would pass for arrays.
        plain = [str(image) if isinstance(image, str) else image for image in images]
        answers = self._answerer(as_arrays(plain, self._fitting, bgr=False)[0])
        return answers.records()


def _objects(values: list[Any]) -> Array:
    """One element a row, which Ray would otherwise take for a tensor."""
    return np.fromiter(values, object, len(values))
