"""From images to the boxes of the objects in them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import numpy as np

from popcnn.backends.host_images import resize_antialiased, stack_antialiased
from popcnn.backends.interface import ImageProgram
from popcnn.errors import InputError, ModelError
from popcnn.graph.boxes import CLASS, DISTANCE_POWER, SCORE, Selection
from popcnn.graph.families import head_advice
from popcnn.graph.images import Fitting, Images, Jpeg
from popcnn.graph.preprocessing import LETTERBOXES
from popcnn.graph.signature import is_on_gpu
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.runtime.devices import open_backend
from popcnn.runtime.engine import CompiledNetwork
from popcnn.runtime.model import Model
from popcnn.vision.arguments import Labels, as_arrays, labelled_network


class Detector:
    """From images to boxes. Several threads may call it at once.

    `labels` is a list of names or the path of a file of them; by default, the model's own. A box
    counts if its score is above `threshold`, unless a better box overlaps it by more than `iou`,
    whose default is that of the model's head. A term for the distance between their centres comes
    off that overlap as the model says (Darknet's `nms_kind`), unless `distance_iou` is set: True is
    as `greedynms`, and False is plain overlap. The other arguments are those of `Model.compile`.
    """

    def __init__(
        self,
        model: Model,
        labels: Labels = None,
        threshold: float = 0.25,
        iou: float | None = None,
        *,
        distance_iou: bool | None = None,
        device: str = "auto",
        threads: int | None = None,
        precision: str = "float32",
    ) -> None:
        network = labelled_network(model, labels)
        if not network.heads:
            raise InputError(
                f"the model is not a detector, or has no head. {head_advice(network.graph)}. "
                f"For a classifier, use Classifier"
            )
        power = network.distance_power
        if distance_iou is not None:
            power = DISTANCE_POWER if distance_iou else None
        self._rules = rules = network.rules
        iou = rules.iou if iou is None else iou
        self._selection = Selection(threshold, iou, power, rules.across_classes)
        # Only a head that gives the numbers of classes can give one that has no label.
        self._checks_classes = network.family is not None and not network.family.classes
        self._compiled = CompiledNetwork(network, open_backend(device, threads, precision), "boxes")

    def __call__(self, picture: Any, *, bgr: bool = False, threshold: float | None = None) -> Any:
        """The `Detections` of a path, a Pillow image or an (H, W, C) array, which may be on a GPU.

        A list of images, or an array of shape (batch, H, W, C), gives a list of them. Arrays are
        RGB unless `bgr` is set. `threshold` replaces the detector's for this call.
        """
        compiled, program = self._compiled, self._compiled.box_program
        assert program is not None
        # A GPU starts on an array like the last call's at once, and works during the checks.
        started = program.start_early(picture, bgr) if is_on_gpu(picture) else None

        fitting, selection = compiled.fitting(), self._selection
        if threshold is not None:
            kept = (selection.iou, selection.distance_power, selection.across_classes)
            selection = Selection(threshold, *kept)
        arrays, is_batch = as_arrays(picture, fitting, bgr)
        found = []
        for part in compiled.check_images(arrays, bgr).split(fitting.largest_batch):
            found += self._detect(program, part, selection, started)
        return found if is_batch else found[0]

    def __repr__(self) -> str:
        return f"<popcnn.vision.Detector on {self._compiled.backend.description}>"

    def _detect(
        self, program: ImageProgram, images: Images, selection: Selection, started: Any
    ) -> list[Detections]:
        fitting, labels = self._compiled.fitting(), self._compiled.network.labels
        back = _geometry(fitting, tuple(images.sizes), self._rules.unrounded)
        repeats = images.count if images.is_stack else 1
        if selection.distance_power is not None and fitting.preprocessing.resize != "stretch":
            selection = replace(selection, aspects=back.aspects * repeats)
        if self._rules.inclusive:
            selection = replace(selection, margins=back.pixels * repeats)
        if fitting.is_antialiased and not images.on_gpu:
            images = _resized_by_pillow(images, fitting)
        rows, counts = program.find_boxes(images, selection, started)
        rows *= back.scales
        if back.shifts is not None:
            rows += back.shifts
        if self._rules.clipped:
            np.clip(rows[..., :SCORE], 0, back.edges, out=rows[..., :SCORE])
        found = [Detections(rows[index, :count], labels) for index, count in enumerate(counts)]
        if labels and self._checks_classes:
            _require_labels(found, len(labels))
        return found


def _require_labels(found: Sequence[Detections], labels: int) -> None:
    if (highest := max(each.class_ids.max(initial=0) for each in found)) >= labels:
        raise ModelError(
            f"the model found class {highest}, but there are only {labels} labels. Give one a class"
        )


def _resized_by_pillow(images: Images, fitting: Fitting) -> Images:
    """But for `Jpeg`s, which the GPU resizes once it has decoded them."""
    if not any(isinstance(array, Jpeg) for array in images.arrays):
        return stack_antialiased(images, fitting)
    arrays = [x if isinstance(x, Jpeg) else resize_antialiased(x, fitting) for x in images.arrays]
    return replace(images, arrays=arrays, sizes=[array.shape[:2] for array in arrays])


class _Geometry(NamedTuple):
    """From shares of the input back to the images. Each field has an entry for each size."""

    scales: Array  # of a box's row
    shifts: Array | None
    edges: Array  # the largest x0, y0, x1 and y1
    aspects: tuple[float, ...]
    pixels: tuple[tuple[float, float], ...]  # the width and height of one, in shares of the input


@functools.lru_cache(maxsize=256)
def _geometry(fitting: Fitting, sizes: tuple[Pair, ...], unrounded: bool) -> _Geometry:
    input_height, input_width = fitting.extent
    scales, shifts, aspects = [], [], []
    for height, width in sizes:
        rows, columns = fitting.spans((height, width))
        down, across = height / rows.length, width / columns.length
        top, left = float(rows.start), float(columns.start)
        if unrounded and fitting.preprocessing.resize in LETTERBOXES:
            down = across = 1 / fitting.ratio((height, width))
            if fitting.preprocessing.resize != "corner_letterbox":
                top, left = (input_height - height / down) / 2, (input_width - width / across) / 2
        scales.append([*[input_width * across, input_height * down] * 2, 1, 1])
        shifts.append([*[-left * across, -top * down] * 2, 0, 0])
        aspects.append(input_height * columns.length / (input_width * rows.length))
    scale, shift = np.array([scales, shifts], np.float32)[:, :, None]
    edges = np.array([size[::-1] * 2 for size in sizes], np.float32)[:, None]
    pixels = tuple((1 / row[0], 1 / row[1]) for row in scales)
    return _Geometry(scale, shift if shift.any() else None, edges, tuple(aspects), pixels)


class Detection(NamedTuple):
    box: tuple[float, float, float, float]  # x0, y0, x1, y1 in the image's pixels
    score: float
    class_id: int
    label: str | None


class Detections(Sequence[Detection]):
    """One image's detections, best first: a sequence of them, and the same values as arrays."""

    __slots__ = ("_labels", "_rows")

    def __init__(self, rows: Array, labels: Sequence[str] | None) -> None:
        self._rows, self._labels = rows, labels

    @property
    def boxes(self) -> Array:
        return self._rows[:, :SCORE]

    @property
    def scores(self) -> Array:
        return self._rows[:, SCORE]

    @property
    def class_ids(self) -> Array:
        return self._rows[:, CLASS].astype(np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Detection]:
        return map(self._detection, self._rows.tolist())

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice) -> Detections: ...
    def __getitem__(self, index: int | slice) -> Detection | Detections:
        rows = self._rows[index]
        return self._detection(rows.tolist()) if rows.ndim == 1 else Detections(rows, self._labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Detections, list)) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def _detection(self, row: list[float]) -> Detection:
        x0, y0, x1, y1, score, class_number = row
        class_id = int(class_number)
        label = self._labels[class_id] if self._labels else None
        return Detection((x0, y0, x1, y1), score, class_id, label)
