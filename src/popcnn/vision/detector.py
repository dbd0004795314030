"""From images to the boxes of the objects in them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import numpy as np

from popcnn.backends.host_images import resize_antialiased, stack_antialiased
from popcnn.backends.interface import ImageProgram
from popcnn.errors import InputError
from popcnn.graph.boxes import CLASS, DISTANCE_POWER, SCORE, Selection
from popcnn.graph.images import Fitting, Images, Jpeg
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
    counts for each class whose score is above `threshold`, unless a better box of that class
    overlaps it by more than `iou`. A term for the distance between their centres comes off that
    overlap as the model says (Darknet's `nms_kind`), unless `distance_iou` is set: True is as
    `greedynms`, and False is plain overlap. The other arguments are those of `Model.compile`.
    """

    def __init__(
        self,
        model: Model,
        labels: Labels = None,
        threshold: float = 0.25,
        iou: float = 0.45,
        *,
        distance_iou: bool | None = None,
        device: str = "auto",
        threads: int | None = None,
        precision: str = "float32",
    ) -> None:
        network = labelled_network(model, labels)
        if not network.heads:
            raise InputError(
                "the model is not a detector: no output of it is a head of boxes, such as "
                "Darknet's [yolo] or [region]. For a classifier, use Classifier"
            )
        power = network.distance_power
        if distance_iou is not None:
            power = DISTANCE_POWER if distance_iou else None
        self._selection = Selection(threshold, iou, power)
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
            selection = Selection(threshold, selection.iou, selection.distance_power)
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
        scales, shifts, aspects = _geometry(fitting, tuple(images.sizes))
        if selection.distance_power is not None and fitting.preprocessing.resize != "stretch":
            repeats = images.count if images.is_stack else 1
            selection = replace(selection, aspects=aspects * repeats)
        if fitting.is_antialiased and not images.on_gpu:
            images = _resized_by_pillow(images, fitting)
        rows, counts = program.find_boxes(images, selection, started)
        rows *= scales
        if shifts is not None:
            rows += shifts
        return [Detections(rows[index, :count], labels) for index, count in enumerate(counts)]


def _resized_by_pillow(images: Images, fitting: Fitting) -> Images:
    """But for `Jpeg`s, which the GPU resizes once it has decoded them."""
    if not any(isinstance(array, Jpeg) for array in images.arrays):
        return stack_antialiased(images, fitting)
    arrays = [x if isinstance(x, Jpeg) else resize_antialiased(x, fitting) for x in images.arrays]
    return replace(images, arrays=arrays, sizes=[array.shape[:2] for array in arrays])


@functools.lru_cache(maxsize=256)
def _geometry(
    fitting: Fitting, sizes: tuple[Pair, ...]
) -> tuple[Array, Array | None, tuple[float, ...]]:
    """For each size: a box's scale and shift from shares of the input to pixels; and its aspect."""
    input_height, input_width = fitting.extent
    scales, shifts, aspects = [], [], []
    for height, width in sizes:
        rows, columns = fitting.spans((height, width))
        down, across = height / rows.length, width / columns.length
        scales.append([*[input_width * across, input_height * down] * 2, 1, 1])
        shifts.append([*[-columns.start * across, -rows.start * down] * 2, 0, 0])
        aspects.append(input_height * columns.length / (input_width * rows.length))
    scale, shift = np.array([scales, shifts], np.float32)[:, :, None]
    return scale, shift if shift.any() else None, tuple(aspects)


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
