"""A small detector with every kind of head, and its boxes worked out one by one."""

import numpy as np

import popcnn

HEIGHT, WIDTH, CLASSES = 8, 12, 35


def toy_detector(resize="stretch", interpolation="half_pixel"):
    random, b = np.random.default_rng(0), popcnn.Builder()
    x = b.input((3, HEIGHT, WIDTH))

    def head(stride, anchors, classes, squash=False, **options):
        filters = random.normal(size=(len(anchors) * (5 + classes), 3, stride, stride)) / stride
        gains = np.tile([1, 1, 0.3, 0.3, 2, *[2] * classes], len(anchors))
        raw = b.conv(x, filters * gains[:, None, None, None], stride=stride)
        return b.decode_boxes(b.sigmoid(raw) if squash else raw, anchors, **options)

    model = b.build(
        head(2, [(0.3, 0.4), (0.5, 0.3)], CLASSES, scale_xy=1.1),
        head(4, [(0.6, 0.7)], CLASSES, class_scores="softmax"),
        head(4, [(0.4, 0.8)], 3, squash=True, class_scores="linear", squared=True, scale_xy=2),
    )
    return model.with_preprocessing(
        mean=[120, 128, 135], scale=1 / 100, resize=resize, interpolation=interpolation
    )


def random_image(height=HEIGHT, width=WIDTH, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def overlap(a, b, distance_power=None):
    across, down = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    iou = across * down / (areas - across * down)
    if distance_power is None:
        return iou
    apart = sum(((a[i] + a[i + 2] - b[i] - b[i + 2]) / 2) ** 2 for i in (0, 1))
    around = sum((max(a[i + 2], b[i + 2]) - min(a[i], b[i])) ** 2 for i in (0, 1))
    return iou - (apart / around) ** distance_power


def plain_boxes(model, image, threshold, iou, distance_power=None):
    """Rows of (x0, y0, x1, y1, score, class) from the reference, for a model that stretches."""
    outputs = model.compile("reference").run_pictures([image])
    kept = {}
    candidates = [
        (objectness * chance, class_id, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
        for output in (outputs if isinstance(outputs, tuple) else [outputs])
        for x, y, w, h, objectness, *chances in output.reshape(-1, output.shape[-1]).tolist()
        for class_id, chance in enumerate(chances)
        if objectness * chance > threshold
    ]
    rows = []
    for score, class_id, box in sorted(candidates, reverse=True):
        rivals = kept.setdefault(class_id, [])
        if all(overlap(box, rival, distance_power) <= iou for rival in rivals):
            rivals.append(box)
            rows.append([*np.multiply(box, image.shape[1::-1] * 2), score, class_id])
    return np.reshape(rows, (-1, 6))


def rows_of(detections):
    return np.reshape([[*found.box, found.score, found.class_id] for found in detections], (-1, 6))


def assert_same_boxes(detections, expected, pixels=1e-3, score=1e-5):
    """Scores within rounding of each other may come in either order."""
    rows = rows_of(detections)
    assert len(rows) == len(expected)
    assert (np.diff(rows[:, 4]) <= 0).all()
    tolerance = [*[pixels] * 4, score, 0]
    for row in expected:
        assert (np.abs(rows - row) <= tolerance).all(axis=1).any(), f"no box like {row} in {rows}"
