"""Detections as the JSON file that COCO's evaluation reads."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from popcnn import InputError
from popcnn.bulk.reading import Origin
from popcnn.cli.options import require_suffix
from popcnn.cli.terminal import report_warning
from popcnn.files import write_atomically
from popcnn.vision import Detections
from popcnn.writing import reporting_failure

_NEVER_LABELLED = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
_COCO_IDS = [number for number in range(1, 91) if number not in _NEVER_LABELLED]
# Lists of COCO's names differ in their spelling ("motorbike", "sofa"), but not in these.
_LANDMARKS = {
    1: "person",
    27: "backpack",
    31: "handbag",
    70: "toilet",
    84: "book",
    90: "toothbrush",
}


class CocoResults:
    def __init__(self, path: Path, labels: Sequence[str] | None) -> None:
        require_suffix(path, (".json",), "--coco")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        self._path, self._is_coco = path, _are_cocos(labels or ())
        self._results: list[dict[str, Any]] = []
        self._origins: dict[int | str, Origin] = {}
        if not self._is_coco:
            report_warning(
                f"the labels are not COCO's 80, so the category ids in {path} count from 0. "
                f"For COCO's own, give --labels coco.names"
            )

    def add(self, origin: Origin, detections: Detections) -> None:
        image_id = _image_id(origin)
        if (first := self._origins.setdefault(image_id, origin)) is not origin:
            report_warning(f"{first} and {origin} have the same image id, {image_id}")
        for (x0, y0, x1, y1), score, class_id, _ in detections:
            self._results.append(
                {
                    "image_id": image_id,
                    "category_id": _COCO_IDS[class_id] if self._is_coco else class_id,
                    "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
                    "score": round(score, 6),
                }
            )

    def write(self) -> None:
        lines = ",\n".join(map(json.dumps, self._results))
        with reporting_failure(self._path):
            write_atomically(self._path, f"[\n{lines}\n]\n".encode())


def _are_cocos(labels: Sequence[str]) -> bool:
    names = dict(zip(_COCO_IDS, map(str.lower, labels), strict=False))
    return len(labels) == len(_COCO_IDS) and _LANDMARKS.items() <= names.items()


def _image_id(origin: Origin) -> int | str:
    stem = Path(origin.path).stem
    if origin.row is not None:
        return f"{stem}[{origin.row}]"
    number = re.fullmatch(r"(?:COCO_\w+_)?([0-9]+)", stem)
    return int(number[1]) if number else stem
