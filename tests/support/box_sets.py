"""Labels in COCO's, VOC's and YOLO's formats. A box is (name, x0, y0, x1, y1), in pixels."""

import json
from pathlib import Path


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def write_coco(path, images, names, size=(0, 0)):
    """`images` has the boxes for each file's name."""
    boxes = [(n, *box) for n, boxes in enumerate(images.values()) for box in boxes]
    content = {
        "info": {},
        "images": [
            {"id": n, "file_name": name, "width": size[0], "height": size[1]}
            for n, name in enumerate(images)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, 1)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": names.index(name) + 1, "iscrowd": 0}
            | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            for n, (image, name, x0, y0, x1, y1) in enumerate(boxes, 1)
        ],
    }
    write(path, json.dumps(content))


def write_voc(path, boxes, size=(0, 0)):
    """A box with a sixth value is difficult."""
    objects = "".join(
        f"<object><name>{name}</name><difficult>{len(difficult)}</difficult><bndbox><xmin>{x0 + 1}"
        f"</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, x0, y0, x1, y1, *difficult in boxes
    )
    extent = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    write(path, f"<annotation>{extent}{objects}</annotation>")


def write_yolo(path, boxes, names, size):
    width, height = size
    lines = (
        f"{names.index(name)} {(x0 + x1) / 2 / width} {(y0 + y1) / 2 / height} "
        f"{(x1 - x0) / width} {(y1 - y0) / height}\n"
        for name, x0, y0, x1, y1 in boxes
    )
    write(path, "".join(lines))
