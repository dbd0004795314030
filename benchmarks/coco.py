"""Mean average precision on the COCO photographs of the shared folder, as pycocotools scores it.

detector = Detector(model, threshold=THRESHOLD, distance_iou=False)
map50, map50_95 = mean_average_precision(shared, detector(photographs(shared)))
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

THRESHOLD = 0.005
MOST_DETECTIONS = 100  # of one class in one photograph
OVERLAPS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)


def photographs(shared):
    return sorted((Path(shared) / "data/coco-val/images").glob("*.jpg"))


def recorded_map50(shared):
    text = (Path(shared) / "data/coco-val/expected.json").read_text()
    return json.loads(text)["yolo-fastest-1.1"]["map50"]


def true_boxes(photograph):
    """Rows of (x0, y0, x1, y1, class), in pixels."""
    text = (photograph.parents[1] / "labels" / f"{photograph.stem}.txt").read_text()
    classes, centres, sizes = np.hsplit(np.array(text.split(), float).reshape(-1, 5), [1, 3])
    with Image.open(photograph) as image:
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (image.size * 2)
    return np.hstack([corners, classes])


def mean_average_precision(shared, detections):
    """At an overlap of 0.5, and over 0.5 to 0.95. There are `detections` for each photograph."""
    return score([true_boxes(path) for path in photographs(shared)], detections)


def score(truths, detections):
    precisions = []
    for class_id in np.unique(np.concatenate(truths)[:, 4]):
        scores, hits, objects = [], [], 0
        for truth, found in zip(truths, detections, strict=True):
            wanted = truth[truth[:, 4] == class_id, :4]
            best = [one for one in found if one.class_id == class_id][:MOST_DETECTIONS]
            scores += [one.score for one in best]
            hits += _hits([one.box for one in best], wanted)
            objects += len(wanted)
        hits = np.reshape(hits, (-1, len(OVERLAPS)))[np.argsort(np.negative(scores), kind="stable")]
        precisions.append([_average_precision(column, objects) for column in hits.T])
    return float(np.mean(precisions, axis=0)[0]), float(np.mean(precisions))


def overlaps(box, others):
    """Intersection over union, of one box with rows of them."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = np.subtract(box[2:], box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
    return shared / (areas - shared)


def _hits(boxes, wanted):
    """For each box and each least overlap: whether it finds an object that no better box has."""
    if not len(wanted):
        return [np.zeros(len(OVERLAPS), bool)] * len(boxes)
    is_free, hits = np.ones((len(OVERLAPS), len(wanted)), bool), []
    for box in boxes:
        left = is_free * overlaps(box, wanted)
        hits.append(left.max(axis=1) >= OVERLAPS)
        is_free[hits[-1], left.argmax(axis=1)[hits[-1]]] = False
    return hits


def _average_precision(hits, objects):
    found = np.cumsum(hits)
    precision = np.append(found / np.arange(1, len(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[np.searchsorted(found / objects, RECALLS)].mean()
