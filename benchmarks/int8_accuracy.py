"""What calibrated int8 costs the trained detectors, on photographs that it was not calibrated on.

    python -m benchmarks.int8_accuracy [DETECTOR ...] [--calibrate FOLDER] [--score FOLDER]

A detector is one of the trained Darknet ones in --shared, or HEAD=FILE, such as
yolox=yolox_nano.onnx. benchmarks.int8_classifiers does the same for classifiers.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import popcnn
from benchmarks import coco, darknet
from popcnn.tables import format_table
from popcnn.vision import Detector
from popcnn.vision.folders import images_at

_CLASS_NAMES = {"yolo-fastest-1.1": "coco.names", "tiny-yolov2-trial3": "voc.names"}
_PHOTOS = "data/darknet/photos"
_CONFIDENT, _MARGIN, _SAME_BOX = 0.25, 0.05, 0.5


def labelled_map(shared: Path, name: str, found: list) -> tuple[float, float] | None:
    """Against COCO's labels, for the classes that the detector knows. COCO labels no faces."""
    if name not in _CLASS_NAMES:
        return None
    every, own = (
        (shared / "data/darknet" / file).read_text().splitlines()
        for file in ("coco.names", _CLASS_NAMES[name])
    )
    ids = [every.index(label) for label in own]
    truths = [coco.true_boxes(path) for path in coco.photographs(shared)]
    renumbered = [[x._replace(class_id=ids[x.class_id]) for x in xs] for xs in found]
    return coco.score([truth[np.isin(truth[:, 4], ids)] for truth in truths], renumbered)


def kept_share(floats: list, found: list, least_score: float) -> float:
    """Of float32's confident boxes, those that overlap one of their class with such a score."""

    def is_kept(box, others) -> bool:
        rivals = [x.box for x in others if x.class_id == box.class_id and x.score > least_score]
        return bool(rivals) and coco.overlaps(np.array(box.box), np.array(rivals)).max() > _SAME_BOX

    pairs = zip(floats, found, strict=True)
    return np.mean([is_kept(x, others) for xs, others in pairs for x in xs if x.score > _CONFIDENT])


def compare(name: str, options: argparse.Namespace) -> tuple[str, ...]:
    shared, device, (head, _, file) = options.shared, options.device, name.partition("=")
    model = popcnn.load(file).with_head(head) if file else darknet.trained(shared, name)
    result = popcnn.quantize(model, options.calibrate or shared / _PHOTOS, device=device)
    photos = list(images_at(options.score, print)) if options.score else coco.photographs(shared)
    threshold = _CONFIDENT - _MARGIN if options.score else coco.THRESHOLD
    floats, found = (
        list(map(Detector(x, threshold=threshold, distance_iou=False, device=device), photos))
        for x in (model, result.model)
    )
    stages = [stage for stage in result.model.compile("reference").summary().stages if stage.macs]
    int8 = [stage.macs for stage in stages if "int8" in stage.precision]
    maps = [None if options.score else labelled_map(shared, name, x) for x in (floats, found)]
    return (
        Path(file).stem or name,
        f"{len(int8)} of {len(stages)}",
        f"{sum(int8) / sum(stage.macs for stage in stages):.0%}",
        str(sum(x.score > _CONFIDENT for xs in floats for x in xs)),
        *(f"{kept_share(floats, found, _CONFIDENT - margin):.1%}" for margin in (0, _MARGIN)),
        *(f"{pair[0]:.3f}, {pair[1]:.3f}" if pair else "-" for pair in maps),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", default=darknet.TRAINED)
    parser.add_argument("--calibrate", type=Path, help="by default, Darknet's sample photographs")
    parser.add_argument("--score", type=Path, help="by default, labelled photographs of COCO")
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    headings = ("detector", "int8 layers", "int8 MACs", "boxes", "kept", "nearly kept")
    rows = [compare(name, options) for name in options.detectors]
    print(format_table([(*headings, "float32 mAP .5, .5:.95", "int8 mAP"), *rows], "<>>>>>>>"))


if __name__ == "__main__":
    main()
