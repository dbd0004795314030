"""A detector's mean average precision, as COCO defines it. faster-coco-eval computes it."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from popcnn.bulk.inputs import Chunk, chunks_of
from popcnn.bulk.job import ChunkResult, ImageBoxes, Job
from popcnn.data.box_labels import LabelledBox, LabelledImage
from popcnn.data.box_sets import BoxSet, open_boxes
from popcnn.data.evaluation import with_input_numbers
from popcnn.data.examples import are_numbers, match_names
from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.families import head_advice
from popcnn.graph.images import fitting_of
from popcnn.graph.network import Network
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model, network_of
from popcnn.tables import format_table, printable
from popcnn.vision.arguments import Labels, labelled_network
from popcnn.vision.folders import OnError
from popcnn.vision.image_formats import open_image
from popcnn.vision.images import orientation_of

THRESHOLD = 0.001  # precision is measured out to the highest recall, which needs unsure boxes too
_MOST_BOXES = 100  # of one class in one image, as in COCO
_COCO_SPELLINGS = {  # of VOC's names, which Darknet's coco.names has too
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


@dataclass(frozen=True)
class ClassScore:
    label: str
    class_id: int | None  # the model's, if it has the class
    boxes: int  # labelled, without crowds and difficult objects
    map: float
    map50: float


@dataclass(frozen=True)
class DetectorScores:
    map: float  # the mean over the classes, and over IoU from 0.5 to 0.95
    map50: float  # at IoU 0.5
    classes: tuple[ClassScore, ...]  # those with labelled boxes
    data: dict[str, Any]  # what was used

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"classes": list(map(asdict, self.classes))}

    def __str__(self) -> str:
        rows = [(x.label, f"{x.boxes:,}", f"{x.map:.4f}", f"{x.map50:.4f}") for x in self.classes]
        used = (
            "{images:,} images ({empty:,} without objects) and {boxes:,} boxes "
            "({ignored:,} more ignored) from {source}, in {format} format"
        )
        lines = [f"mAP {self.map:.4f}, mAP50 {self.map50:.4f}", used.format_map(self.data)]
        if unused := self.data["unused"]:
            lines.append(f"not used: {', '.join(unused)}")
        table = format_table([("class", "boxes", "mAP", "mAP50"), *rows], "<>>>")
        return "\n".join([*map(printable, lines), "", table])


def evaluate_detector(
    model: Model,
    data: str | os.PathLike[str],
    *,
    labels: Labels = None,
    split: str | None = None,
    images: str | os.PathLike[str] | None = None,
    threshold: float = THRESHOLD,
    iou: float | None = None,
    distance_iou: bool | None = None,
    device: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    on_error: OnError = warnings.warn,
    progress: Progress | None = None,
) -> DetectorScores:
    """Scores a detector on COCO JSON, YOLO text or VOC XML labels, as `popcnn eval` does.

    `split` names the part of `data` to use, and `images` the folder of a COCO file's images.
    `on_error` gets the reason for each thing left out. The others are as for a `Detector`.
    """
    selection = {"threshold": threshold, "iou": iou, "distance_iou": distance_iou}
    model = Model(labelled_network(model, labels))
    job = Job(model, None, device, threads, precision, selection=selection)
    folder = None if images is None else Path(images)
    work = DetectorEvaluation(job, Path(data), split, folder, on_error, on_error)
    return work.score(map(work.job, work.chunks()), progress or (lambda done, total: None))


class DetectorEvaluation:
    """Reads the labels. Give `score` the results of its `job` for its `chunks`."""

    def __init__(
        self,
        job: Job,
        path: Path,
        split: str | None,
        images: Path | None,
        on_error: OnError,
        warn: OnError,
    ) -> None:
        network = network_of(job.model)
        if not network.heads:
            raise InputError(f"mAP is for detectors. {head_advice(network.graph)}")
        fitting_of(network)  # refuses a model that takes no images
        given = {name: value for name, value in job.selection.items() if value is not None}
        self.job = replace(job, selection={"threshold": THRESHOLD} | given, keeps_boxes=True)
        self._data = open_boxes(path, split, images, on_error)
        self._on_error, self._warn, self._labels = on_error, warn, network.labels
        for reason in self._data.skipped:
            warn(f"left out: {reason}")
        self._numbers = _class_numbers(self._data, network, warn)

    def chunks(self) -> Iterator[Chunk]:
        return chunks_of((image.path for image in self._data.images), self.job.reader)

    def score(self, results: Iterable[ChunkResult], progress: Progress) -> DetectorScores:
        truths = defaultdict[int | str, list[tuple[int, LabelledBox]]](list)
        found = defaultdict[int | str, list[tuple[int, Array]]](list)
        images = empty = 0
        for image, result in self._pairs(results, progress):
            try:
                boxes = _in_pixels(image, *result.extent[::-1])
            except InputError as error:
                self._on_error(str(error))
                continue
            images, empty = images + 1, empty + (not boxes)
            for box in boxes:
                truths[self._numbers.get(box.name, box.name)].append((images, box))
            for class_id, rows in _rows_by_class(result):
                found[class_id].append((images, rows))
        classes = []
        for key in sorted(truths, key=lambda key: (isinstance(key, str), key)):
            if count := sum(not (x.is_crowd or x.is_difficult) for _, x in truths[key]):
                number = key if isinstance(key, int) else None
                name = truths[key][0][1].name
                label = self._labels[number] if self._labels and number is not None else name
                precisions = _average_precisions(truths[key], found[key])
                classes.append(ClassScore(label, number, count, *precisions))
        if not classes:
            raise InputError(f"{self._data.origin} has no readable image with a box to find")
        counted = sum(x.boxes for x in classes)
        used = {"format": self._data.kind, "source": self._data.origin, "images": images}
        used |= {"empty": empty, "boxes": counted, "unused": list(self._data.unused)}
        used["ignored"] = sum(map(len, truths.values())) - counted
        means = np.mean([(x.map, x.map50) for x in classes], axis=0).tolist()
        return DetectorScores(means[0], means[1], tuple(classes), used)

    def _pairs(
        self, results: Iterable[ChunkResult], progress: Progress
    ) -> Iterator[tuple[LabelledImage, ImageBoxes]]:
        images = self._data.images
        numbered = with_input_numbers(results, len(images), self._on_error, self._warn, progress)
        for result, numbers in numbered:
            yield from zip((images[n] for n in numbers), result.boxes, strict=True)


def _class_numbers(data: BoxSet, network: Network, warn: OnError) -> dict[str, int]:
    """The model's number for each class of the labelled boxes that it has."""
    labels, count = network.labels or (), network.classes  # 0, if its head does not tell
    names = list(dict.fromkeys(box.name for image in data.images for box in image.boxes))
    order = list(data.names)
    if len(order) == count + 1 and (order[0] not in names or order[0] in order[1:]):
        del order[0]  # the background, or Roboflow's parent of all categories
    alike = match_names(map(_respelled, names), list(map(_respelled, labels)))
    numbers = {name: alike[_respelled(name)] for name in names if _respelled(name) in alike}
    numbers |= match_names(names, labels)
    is_numbered = data.kind == "YOLO" and not order
    if is_numbered or (are_numbers(names) and not numbers):
        numbers = {name: int(name) for name in names}
        if count and (highest := max(numbers.values(), default=0)) >= count:
            raise InputError(
                f"{data.origin} has the class {highest}, but the model's classes are numbered "
                f"from 0 to {count - 1}"
            )
    elif not labels and order and count in (0, len(order)):
        numbers = {name: order.index(name) for name in names}
    elif not labels and count == len(names) == 1:
        numbers = {names[0]: 0}
    if unknown := [name for name in names if name not in numbers]:
        lack = (
            f"the model, with {list(labels[:3])} and so on, lacks"
            if labels
            else "the model has no names for"
        )
        fault = f"{data.origin} has {len(unknown)} class(es) that {lack}: {unknown[:10]}"
        if not numbers:
            raise InputError(f"{fault}. List the names in the model's order with --labels")
        warn(f"{fault}. Each scores 0. If the model has other names for them, give --labels")
    return numbers


def _respelled(name: str) -> str:
    joined = re.sub(r"[\s_-]", "", name.casefold())
    return _COCO_SPELLINGS.get(joined, joined)


def _in_pixels(image: LabelledImage, width: int, height: int) -> list[LabelledBox]:
    """Those of the upright image, whose size is given."""
    if not image.in_fractions and image.size in (None, (width, height)):
        return image.boxes
    points = np.reshape([box.corners for box in image.boxes], (-1, 2, 2))
    if image.in_fractions:
        points = points * (width, height)
    elif image.size == (height, width) and (orientation := _orientation(image.path)) > 4:
        # The labels were drawn on the pixels as they are stored, without EXIF's turn.
        is_mirrored = (orientation in (6, 7), orientation in (7, 8))
        points = points[..., ::-1]
        points = np.sort(np.where(is_mirrored, (width, height) - points, points), axis=1)
    else:
        stated = "x".join(f"{side:g}" for side in image.size or ())
        raise InputError(
            f"{image.path} is {width}x{height}, but its labels are for an image of {stated}. "
            f"Use that image, or correct the labels"
        )
    corners = points.reshape(-1, 4).tolist()
    return [box._replace(corners=x) for box, x in zip(image.boxes, corners, strict=True)]


def _orientation(path: Path) -> int:
    with path.open("rb") as file, open_image(file, str(path)) as image:
        return orientation_of(image)


def _rows_by_class(result: ImageBoxes) -> Iterator[tuple[int, Array]]:
    """Corners and score, best first. Boxes are clipped to the image, as in `run --coco`."""
    found = result.detections
    rows = np.column_stack([found.boxes.clip(0, result.extent[::-1] * 2), found.scores])
    class_ids = found.class_ids
    for class_id in np.unique(class_ids).tolist():
        yield class_id, rows[class_ids == class_id][:_MOST_BOXES].astype(np.float32)


def _average_precisions(
    truths: Sequence[tuple[int, LabelledBox]], found: Sequence[tuple[int, Array]]
) -> tuple[float, float]:
    """Over all overlaps and at 0.5, for one class: the library takes a kilobyte for each box."""
    from faster_coco_eval import COCO, COCOeval_faster

    def dataset(entries: Iterable[tuple[int, Sequence[float], dict[str, Any]]]) -> Any:
        annotations = [
            {"id": number, "image_id": image, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            | {"area": 1.0, "iscrowd": 0}
            | more
            for number, (image, (x0, y0, x1, y1), more) in enumerate(entries, 1)
        ]
        return COCO({"images": images, "categories": [{"id": 1}], "annotations": annotations})

    images = [{"id": image} for image in {image for image, _ in (*truths, *found)}]
    # An object outside the range of areas is ignored, and so is a box that finds it. That is VOC's
    # rule for a difficult one. A crowd would excuse any box inside it.
    wanted = dataset(
        (image, x.corners, {"iscrowd": int(x.is_crowd), "area": 3.0 if x.is_difficult else 1.0})
        for image, x in truths
    )
    given = dataset((n, row[:4], {"score": row[4]}) for n, rows in found for row in rows.tolist())
    scorer = COCOeval_faster(wanted, given, "bbox", print_function=lambda *text: None)
    scorer.params.areaRng, scorer.params.areaRngLbl = [[0, 2]], ["all"]
    scorer.params.maxDets = [_MOST_BOXES]
    scorer.evaluate()
    scorer.accumulate()
    precisions = scorer.eval["precision"]  # by overlap, first 0.5, and by recall
    return float(precisions.mean()), float(precisions[0].mean())
