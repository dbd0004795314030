"""What calibrated int8 costs the trained detectors, on photographs that it was not calibrated on.

python -m benchmarks.int8_accuracy [--shared ../shared] [--device cpu]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import popcnn
from popcnn.tables import format_table
from popcnn.vision import Detector
from tests.support import coco, darknet

_CLASS_NAMES = {"yolo-fastest-1.1": "coco.names", "tiny-yolov2-trial3": "voc.names"}
_CONFIDENT = 0.25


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


def agreement(floats: list, found: list) -> tuple[float, float]:
    """With float32's confident boxes as the truth."""
    rows = ([(*x.box, x.class_id) for x in xs if x.score > _CONFIDENT] for xs in floats)
    return coco.score([np.reshape(boxes, (-1, 5)) for boxes in rows], found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    shared, device = arguments.shared, arguments.device
    photos = shared / "data/darknet/photos"

    rows = [("detector", "form", "int8 layers", "int8 MACs", "mAP .5, .5:.95", "agreement")]
    for name in darknet.TRAINED:
        model = darknet.trained(shared, name)
        forms = {
            "float32": model,
            "int8": popcnn.quantize(model, photos, device=device).model,
            "int8, max_noise=1": popcnn.quantize(model, photos, device=device, max_noise=1).model,
        }
        found = {
            form: Detector(x, threshold=coco.THRESHOLD, distance_iou=False, device=device)(
                coco.photographs(shared)
            )
            for form, x in forms.items()
        }
        for form, variant in forms.items():
            stages = [
                stage for stage in variant.compile("reference").summary().stages if stage.macs
            ]
            int8 = [stage.macs for stage in stages if "int8" in stage.precision]
            share = sum(int8) / sum(stage.macs for stage in stages)
            scores = (
                labelled_map(shared, name, found[form]),
                agreement(found["float32"], found[form]),
            )
            texts = (f"{pair[0]:.3f}, {pair[1]:.3f}" if pair else "-" for pair in scores)
            rows.append((name, form, f"{len(int8)} of {len(stages)}", f"{share:.0%}", *texts))
        confident = sum(x.score > _CONFIDENT for xs in found["float32"] for x in xs)
        print(f"{name}: float32 finds {confident} boxes above {_CONFIDENT}")
    print(format_table(rows, "<<>>>>"))


if __name__ == "__main__":
    main()
