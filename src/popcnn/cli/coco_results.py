"""Detections as the JSON file that COCO's evaluation reads."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from popcnn.bulk.job import Done, Found
from popcnn.bulk.reading import Origin
from popcnn.bulk.result_file import Request, ResultFile
from popcnn.cli.terminal import report_warning
from popcnn.disk_dict import DiskDict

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


class CocoResults(ResultFile):
    """JSON Lines until the end, when they become one list."""

    def __init__(self, path: Path, request: Request, labels: Sequence[str] | None) -> None:
        super().__init__(path, request, convert=_write_list)
        self._is_coco = _are_cocos(labels or ())
        self._owners = DiskDict()  # for each id, the first image whose name gives it

    def begin(self) -> None:
        super().begin()
        if not self._is_coco:
            report_warning(
                f"the labels are not COCO's 80, so the category ids in {self.path} count from 0. "
                f"For COCO's own, give --labels coco.names"
            )
        for origin in self._request.listing.origins():
            if not self._owners.get(image_id := str(_image_id(origin))):
                self._owners[image_id] = str(origin)

    def _text(self, done: Done) -> str:
        return "".join(f"{json.dumps(x)}\n" for found in done.found for x in self._results(found))

    def _results(self, found: Found) -> Iterator[dict[str, object]]:
        """Boxes are clipped to the image, as in Darknet's own results."""
        image_id, (height, width) = _image_id(found.origin), found.extent
        if self._owners.get(str(image_id)) != str(found.origin):
            image_id = str(found.origin)
        boxes = found.detections.boxes.clip(0, [width, height, width, height]).tolist()
        for (x0, y0, x1, y1), (_, score, class_id, _) in zip(boxes, found.detections, strict=True):
            yield {
                "image_id": image_id,
                "category_id": _COCO_IDS[class_id] if self._is_coco else class_id,
                "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
                "score": round(score, 6),
            }


def _write_list(lines: BinaryIO, target: BinaryIO) -> None:
    target.write(b"[\n")
    for number, line in enumerate(lines):
        target.write((b",\n" if number else b"") + line.rstrip())
    target.write(b"\n]\n")


def _are_cocos(labels: Sequence[str]) -> bool:
    names = dict(zip(_COCO_IDS, map(str.lower, labels), strict=False))
    return len(labels) == len(_COCO_IDS) and _LANDMARKS.items() <= names.items()


def _image_id(origin: Origin) -> int | str:
    stem = Path(origin.path).stem
    if origin.row is not None:
        return f"{stem}[{origin.row}]"
    number = re.fullmatch(r"(?:COCO_\w+_)?([0-9]+)", stem)
    return int(number[1]) if number else stem
