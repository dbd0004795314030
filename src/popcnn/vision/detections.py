"""What a detector finds in an image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np

from popcnn.graph.boxes import CLASS, SCORE
from popcnn.graph.tensor import Array


class Detection(NamedTuple):
    box: tuple[float, float, float, float]  # x0, y0, x1, y1 in the image's pixels
    score: float
    class_id: int
    label: str | None


class Detections(Sequence[Detection]):
    """One image's detections, best first: a sequence of them, and the same values as arrays."""

    __slots__ = ("_labels", "_rows")

    def __init__(self, rows: Array, labels: Sequence[str] | None) -> None:
        self._rows, self._labels = rows, labels

    @property
    def boxes(self) -> Array:
        return self._rows[:, :SCORE]

    @property
    def scores(self) -> Array:
        return self._rows[:, SCORE]

    @property
    def class_ids(self) -> Array:
        return self._rows[:, CLASS].astype(np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Detection]:
        return map(self._detection, self._rows.tolist())

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice) -> Detections: ...
    def __getitem__(self, index: int | slice) -> Detection | Detections:
        rows = self._rows[index]
        return self._detection(rows.tolist()) if rows.ndim == 1 else Detections(rows, self._labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Detections, list)) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def _detection(self, row: list[float]) -> Detection:
        x0, y0, x1, y1, score, class_number = row
        class_id = int(class_number)
        label = self._labels[class_id] if self._labels else None
        return Detection((x0, y0, x1, y1), score, class_id, label)
