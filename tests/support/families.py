"""Small ONNX files of the form of each family's exports, and their boxes worked out one by one."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.detectors import overlap

HEIGHT, WIDTH, CLASSES = 32, 96, 5
# Each form, with the head that reads it
FORMS = {
    "yolov5": "yolov5",
    "yolov8": "yolov8",
    "yolov8_pose": "yolov8",
    "final": "final",
    "final_top_k": "final",
    "yolox": "yolox",
    "yolox_p6": "yolox",
    "yolox_decoded": "yolox",
    "nanodet": "nanodet",
    "nanodet_by_stride": "nanodet",
    "nanodet_plus": "nanodet",
}


class _Export:
    def __init__(self, form):
        self.strides = (8, 16, 32, 64) if form in ("yolox_p6", "nanodet_plus") else (8, 16, 32)
        self.random, self.nodes, self.constants = np.random.default_rng(0), [], []
        takes_bytes = form.startswith("yolox")
        self.image = self.node("Mul", "images", np.float32(1 / 255 if takes_bytes else 1))
        if form.startswith("nanodet"):
            self.image = self.node("Mul", self.image, np.float32(0.25))

    def node(self, op_type, *inputs, **attributes):
        names = []
        for x in inputs:
            if not isinstance(x, str):
                self.constants.append(numpy_helper.from_array(x, f"c{len(self.constants)}"))
            names.append(x if isinstance(x, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(op_type, names, [f"n{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def fields(self, count, gain=1.0, bias=0.0, function=None, strides=None):
        """(1, count, cells), from a convolution at each stride."""
        levels = []
        for stride in strides or self.strides:
            filters = self.random.normal(size=(count, 3, 2, 2))
            filters -= filters.mean((1, 2, 3), keepdims=True)
            constants = np.float32(gain * filters), np.float32(self.random.normal(bias, 0.1, count))
            level = self.node("Conv", self.image, *constants, strides=[stride] * 2)
            levels.append(self.node("Reshape", level, np.int64([0, count, -1])))
        whole = self.node("Concat", *levels, axis=2)
        return self.node(function, whole) if function else whole

    def scores(self, count, **settings):
        return self.fields(count, 2.0, function="Sigmoid", **settings)

    def placed(self, offsets, sizes):
        """Centres and sizes in pixels."""
        columns, rows, strides = np.float32(cells_of(self.strides)).T
        centres = self.node("Add", offsets, np.stack([columns, rows]))
        return self.node("Mul", centres, strides), self.node("Mul", sizes, strides)

    def rows(self, *parts):
        return self.node("Transpose", self.node("Concat", *parts, axis=1), perm=[0, 2, 1])

    def outputs(self, form):
        if form == "nanodet_by_stride":  # with 11 bins, as its larger models have
            scores = [self.rows(self.scores(CLASSES, strides=[s])) for s in self.strides]
            return scores + [self.rows(self.fields(44, 3.0, strides=[s])) for s in self.strides]
        if form.startswith("nanodet"):
            return [self.rows(self.scores(CLASSES), self.fields(24, 3.0))]
        if form in ("yolox", "yolox_p6"):
            return [self.rows(self.fields(2), self.fields(2, 0.3, 1.0), self.scores(1 + CLASSES))]
        if form == "yolov5":
            anchors = [self.rows(*self.boxes(), self.scores(1 + CLASSES)) for _ in range(3)]
            return [self.node("Concat", *anchors, axis=1)]
        if form == "yolox_decoded":
            return [self.rows(*self.boxes(), self.scores(1 + CLASSES))]
        if form == "final_top_k":  # as YOLOv10 picks its best pairs of a box and a class
            scores = self.node("Reshape", self.rows(self.scores(CLASSES)), np.int64([0, -1, 1]))
            best = self.node("TopK", scores, np.int64([40]), axis=1)
            self.nodes[-1].output.append("places")
            boxes = self.node("Div", "places", np.int64(CLASSES))
            numbers = self.node("Add", "places", self.node("Mul", boxes, np.int64(-CLASSES)))
            rows = self.node("Tile", boxes, np.int64([1, 1, 4]))
            corners = self.node("GatherElements", self.rows(*self.corners()), rows, axis=1)
            numbers = self.node("Cast", numbers, to=onnx.TensorProto.FLOAT)
            return [self.node("Concat", corners, best, numbers, axis=2)]
        if form == "final":
            corners = self.corners()
            numbers = self.node(
                "Floor", self.node("Mul", self.scores(1), np.float32(CLASSES - 0.1))
            )
            return [self.rows(*corners, self.scores(1), numbers)]
        keypoints = [self.fields(2), self.scores(1)] * (form == "yolov8_pose")
        return [self.node("Concat", *self.boxes(), self.scores(CLASSES), *keypoints, axis=1)]

    def corners(self):
        centres, sizes = self.boxes()
        return self.node("Sub", centres, sizes), self.node("Add", centres, sizes)

    def boxes(self):
        return self.placed(self.fields(2), self.fields(2, 0.3, 1.3, "Exp"))


def write_export(folder, form, **metadata):
    export = _Export(form)
    outputs = [onnx.ValueInfoProto(name=name) for name in export.outputs(form)]
    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, (1, 3, HEIGHT, WIDTH))
    graph = helper.make_graph(export.nodes, form, [images], outputs, export.constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, folder / f"{form}.onnx")
    return folder / f"{form}.onnx"


def cells_of(strides):
    return [
        (column, row, stride)
        for stride in strides
        for row in range(math.ceil(HEIGHT / stride))
        for column in range(math.ceil(WIDTH / stride))
    ]


def published_boxes(form, outputs, size, threshold, iou=None):
    """Rows of (x0, y0, x1, y1, score, class) in an image of this size, from its raw outputs."""
    head, (height, width) = FORMS[form], size
    ratio = min(HEIGHT / height, WIDTH / width)
    rows, columns = (int(n * ratio) if head == "nanodet" else round(n * ratio) for n in size)
    rows, columns = (HEIGHT, WIDTH) if form == "nanodet_plus" else (rows, columns)
    start, scale = [(WIDTH - columns) // 2, (HEIGHT - rows) // 2], [width / columns, height / rows]
    if head == "yolox":
        start, scale = [0, 0], [1 / ratio] * 2
    elif head == "yolov5":
        start, scale = [(WIDTH - width * ratio) / 2, (HEIGHT - height * ratio) / 2], [1 / ratio] * 2
    iou = {"yolov8": 0.7, "nanodet": 0.6, "final": 1}.get(head, 0.45) if iou is None else iou
    extra = np.array([0, 0, 1, 1]) * (head == "yolox")
    kept = []
    for box, score, class_id in sorted(_candidates(form, outputs), key=lambda found: -found[1]):
        box = np.subtract(box, start * 2) * (scale * 2)
        rivals = (row[:4] for row in kept if head == "yolox" or row[5] == class_id)
        if score > threshold and all(overlap(box + extra, x + extra) <= iou for x in rivals):
            kept.append(np.array([*box, score, class_id]))
    found = np.reshape(kept, (-1, 6))
    if head != "yolox":
        found[:, :4] = found[:, :4].clip(0, [width, height] * 2)
    return found


def _candidates(form, outputs):
    """Each box in the input's pixels, with its score and class."""
    head, cells = FORMS[form], cells_of((8, 16, 32, 64))
    rows = outputs[0].T if head == "yolov8" else outputs[0]
    if form == "nanodet_by_stride":
        rows = np.hstack([np.vstack(outputs[:3]), np.vstack(outputs[3:])])
    for number, row in enumerate(rows.astype(np.float64)):
        if head == "final":
            yield row[:4], row[4], row[5]
        elif head == "nanodet":
            *cell, stride = cells[number]
            powers = np.exp(row[CLASSES:].reshape(4, -1))
            sides = [np.average(range(len(side)), weights=side) for side in powers]
            point = np.add(cell * 2, 0 if form == "nanodet_plus" else 0.5)
            box = ((point + np.multiply(sides, [-1, -1, 1, 1])) * stride).clip(
                0, [WIDTH, HEIGHT] * 2
            )
            yield from ((box, score, class_id) for class_id, score in enumerate(row[:CLASSES]))
        else:
            centre, size = row[:2], row[2:4]
            if form in ("yolox", "yolox_p6"):
                *cell, stride = cells[number]
                centre, size = (centre + cell) * stride, np.exp(size) * stride
            scores = row[4 : 4 + CLASSES] if head == "yolov8" else row[4] * row[5:]
            yield [*centre - size / 2, *centre + size / 2], scores.max(), scores.argmax()
