"""The three formats of labelled boxes: COCO JSON, VOC XML and YOLO text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from popcnn.errors import InputError
from popcnn.formats import read_text


class LabelledBox(NamedTuple):
    corners: Sequence[float]  # x0, y0, x1, y1, from the image's top left edge
    name: str  # of its class; or the class's number, where the files name none
    is_crowd: bool = False
    is_difficult: bool = False


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    boxes: list[LabelledBox] = field(default_factory=list)
    size: tuple[float, float] | None = None  # the width and height that the labels state
    in_fractions: bool = False  # of the image's width and height, in place of pixels


def read_coco(path: Path) -> tuple[list[LabelledImage], list[str]]:
    """The images, each with its `file_name` as its path, and the classes, both in order of id."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    place = "it"
    try:
        names = {x["id"]: str(x["name"]).strip() for x in _by_id(content["categories"])}
        images = {
            x["id"]: LabelledImage(portable_path(x["file_name"]), size=_size(x.get))
            for x in _by_id(content["images"])
        }
        for number, entry in enumerate(content["annotations"]):
            place = f"annotations[{number}]"
            if entry["image_id"] not in images or entry["category_id"] not in names:
                raise ValueError("its image_id or category_id is not listed")
            x, y, width, height = map(float, entry["bbox"])
            corners, name = _checked((x, y, x + width, y + height)), names[entry["category_id"]]
            is_crowd = bool(int(entry.get("iscrowd") or 0))
            images[entry["image_id"]].boxes.append(LabelledBox(corners, name, is_crowd))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"{place} lacks {error}" if isinstance(error, KeyError) else f"in {place}, {error}"
        raise InputError(
            f"cannot read {path}: {fault}. COCO labels have images, categories, and annotations "
            f"with a bbox of x, y, width and height"
        ) from None
    return list(images.values()), list(names.values())


def _by_id(entries: Iterable[Any]) -> list[Any]:
    """pycocotools breaks ties between scores in this order."""
    ordered = sorted(entries, key=lambda x: (isinstance(x["id"], str), x["id"]))
    if len({x["id"] for x in ordered}) < len(ordered):
        raise ValueError("two images or two categories have the same id")
    return ordered


def read_voc(path: Path, image: Path) -> LabelledImage:
    """VOC counts pixels from 1 and includes both ends, so 1 to W is the whole width."""
    try:
        root, boxes = ElementTree.parse(path).getroot(), []
        if root.tag.lower() != "annotation":
            raise ValueError(f"it holds <{root.tag}>, not <annotation>")
        for entry in root.findall("object"):  # not its parts, such as a head, which have boxes too
            x0, y0, x1, y1 = (
                float(_text(entry, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            corners = _checked((max(x0 - 1, 0), max(y0 - 1, 0), x1, y1))
            is_difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
            boxes.append(LabelledBox(corners, _text(entry, "name"), is_difficult=is_difficult))
        return LabelledImage(image, boxes, _size(lambda tag: root.findtext(f"size/{tag}")))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"cannot read {path} as VOC XML: {error}") from None


def _text(entry: ElementTree.Element, tag: str) -> str:
    if not (text := entry.findtext(tag, "").strip()):
        raise ValueError(f"an <object> has no {tag}")
    return text


def read_yolo(path: Path, image: Path, names: Sequence[str], has_keypoints: bool) -> LabelledImage:
    """A line has a class, and then a centre and a size or the points of a polygon."""
    boxes = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if words := line.partition("#")[0].replace(",", ".").split():  # some tools write 0,5
            try:
                boxes.append(_yolo_box(words[:5] if has_keypoints else words, names))
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number}: {error}. A line of YOLO labels is a class's number "
                    f"and then x, y, width and height or a polygon, with spaces between"
                ) from None
    return LabelledImage(image, boxes, in_fractions=True)


def _yolo_box(words: Sequence[str], names: Sequence[str]) -> LabelledBox:
    if len(words) < 5 or len(words) % 2 == 0:
        raise ValueError(f"it has {len(words)} value(s)")
    kind, *values = map(float, words)
    if not (kind.is_integer() and 0 <= kind < (len(names) or math.inf)):
        raise ValueError(f"there is no class {words[0]}" + f" among {len(names)}" * bool(names))
    if not all(-1 < value < 2 for value in values):  # an object may reach past the edge
        raise ValueError("its values are not fractions of the image's width and height")
    xs, ys = values[::2], values[1::2]
    if len(values) == 4:
        x, y, width, height = values
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        corners = (min(xs), min(ys), max(xs), max(ys))
    return LabelledBox(_checked(corners), names[int(kind)] if names else str(int(kind)))


def _checked(corners: Sequence[float]) -> Sequence[float]:
    x0, y0, x1, y1 = corners
    if not (0 <= x1 - x0 < math.inf and 0 <= y1 - y0 < math.inf):
        raise ValueError(f"a box is {x1 - x0:g} wide and {y1 - y0:g} high")
    return corners


def _size(get: Any) -> tuple[float, float] | None:
    """Some tools write 0 for a size that they do not know."""
    width, height = float(get("width") or 0), float(get("height") or 0)
    return (width, height) if width and height else None


def portable_path(text: str) -> Path:
    """From a file that may have been written on Windows."""
    return Path(text.strip().replace("\\", "/"))
