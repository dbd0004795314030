"""What a model says about a batch: as records for programs, and as text for people."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.tables import format_table, printable
from popcnn.vision import Detections
from popcnn.vision.box_drawing import caption_of

Record = dict[str, Any]


@dataclass
class Outputs:
    """Of a classifier, or of any other model that is not a detector."""

    arrays: Sequence[Array]
    labels: Sequence[str] | None
    is_flat: bool = False  # whether a record has each output as one list, whatever its shape

    def records(self) -> list[Record]:
        records = self._best_classes()
        arrays = map(_flat, self.arrays) if self.is_flat else self.arrays
        for record, *values in zip(records, *map(_without_nan, arrays), strict=True):
            record["outputs"] = values
        return records

    def descriptions(self) -> list[str]:
        return [
            _name_and_score(best) if best else "; ".join(map(_range_of, outputs))
            for best, *outputs in zip(self._best_classes(), *self.arrays, strict=True)
        ]

    def _best_classes(self) -> list[Record]:
        """Empty unless the output has one finite score a class, or is the best class's number."""
        first, labels = self.arrays[0], self.labels
        rows = _flat(first)
        if rows.shape[1] == 1 and rows.dtype == np.int64:
            return [{"class_id": n, "label": None, "score": None} for (n,) in rows.tolist()]
        if first.ndim not in (2, 4) or first.shape[1] != rows.shape[1]:
            return [{} for _ in rows]
        columns = rows.argmax(1), rows.max(1), np.isfinite(rows).all(1)
        return [
            {"class_id": n, "label": labels[n] if labels else None, "score": score} if valid else {}
            for n, score, valid in zip(*(column.tolist() for column in columns), strict=True)
        ]


@dataclass
class Boxes:
    """Of a detector."""

    found: Sequence[Detections]
    sizes: Sequence[Pair]

    def records(self) -> list[Record]:
        return [
            {"width": width, "height": height, "detections": _rounded(found)}
            for found, (height, width) in zip(self.found, self.sizes, strict=True)
        ]

    def descriptions(self) -> list[str]:
        return list(map(_count_and_table, self.found))


def _flat(array: Array) -> Array:
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    return rows.view(np.uint8) if rows.dtype == np.bool_ else rows


def _without_nan(array: Array) -> Any:
    """Nested lists. JSON has no NaN and no infinity."""
    if (finite := np.isfinite(array)).all():
        return array.tolist()
    return np.where(finite, array.astype(object), np.array(None)).tolist()


def _name_and_score(best: Record) -> str:
    name = printable(best["label"] or f"class {best['class_id']}")
    return name if best["score"] is None else f"{name} (score {best['score']:.4g})"


def _range_of(x: Array) -> str:
    return f"{'x'.join(map(str, x.shape))} values from {x.min():.4g} to {x.max():.4g}"


def _rounded(found: Detections) -> list[Record]:
    return [
        {
            "box": [round(at, 2) for at in box],
            "score": round(score, 6),
            "class_id": class_id,
            "label": label,
        }
        for box, score, class_id, label in found
    ]


def _count_and_table(found: Detections) -> str:
    count = f"{len(found) or 'no'} object{'' if len(found) == 1 else 's'}"
    rows = [
        ["", caption_of(one), f"{one.score:.3f}", "box", *(str(round(at)) for at in one.box)]
        for one in found
    ]
    return f"{count}\n{format_table(rows, '<<>>>>>>')}" if rows else count
