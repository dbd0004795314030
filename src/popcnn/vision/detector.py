"""The public `Detector`."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.backends.host_images import stack_antialiased
from popcnn.backends.interface import GpuBackend, Variant, gpu_array_error
from popcnn.errors import InputError
from popcnn.graph.boxes import DISTANCE_POWER, Selection, without_decoding
from popcnn.graph.images import Fitting, Images, fitting_of
from popcnn.graph.signature import Signature, exports_gpu_memory
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.runtime.devices import open_backend
from popcnn.runtime.model import Model
from popcnn.vision.arguments import Labels, as_arrays, labelled_network
from popcnn.vision.detections import Detections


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
        if distance_iou is not None:
            network = replace(network, distance_power=DISTANCE_POWER if distance_iou else None)
        self._network = network
        self._labels, self._fitting = network.labels, fitting_of(network)
        self._selection = Selection(threshold, iou, network.distance_power)
        self._backend = backend = open_backend(device, threads, precision)
        self._takes_gpu_arrays = isinstance(backend, GpuBackend)
        graph, heads = without_decoding(network)
        variant = Variant(Signature(graph), backend.compile(graph))
        self._program = backend.for_images(variant, self._fitting, heads)

    def __call__(self, picture: Any, *, bgr: bool = False, threshold: float | None = None) -> Any:
        """The `Detections` of a path, a Pillow image or an (H, W, C) array, which may be on a GPU.

        A list of images, or an array of shape (batch, H, W, C), gives a list of them. Arrays are
        RGB unless `bgr` is set. `threshold` replaces the detector's for this call.
        """
        on_gpu = getattr(picture, "is_cuda", False) or exports_gpu_memory(picture)
        started = self._program.start_early(picture, bgr) if on_gpu else None
        fitting, selection = self._fitting, self._selection
        if threshold is not None:
            selection = Selection(threshold, selection.iou, selection.distance_power)
        arrays, is_batch = as_arrays(picture, fitting, bgr)
        images = Images.checked(arrays, fitting.channels, bgr)
        if images.on_gpu and not self._takes_gpu_arrays:
            raise gpu_array_error(self._backend)
        found = []
        for part in images.split(fitting.largest_batch):
            found += self._detect(part, selection, started)
        return found if is_batch else found[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling compiles again, for the hardware that is there."""
        (device, threads, precision), selection = self._backend.request, self._selection
        options: dict[str, Any] = {"device": device, "threads": threads, "precision": precision}
        make = functools.partial(type(self), **options)
        return make, (Model(self._network), None, selection.threshold, selection.iou)

    def __repr__(self) -> str:
        return f"<popcnn.vision.Detector on {self._backend.description}>"

    def _detect(self, images: Images, selection: Selection, started: Any) -> list[Detections]:
        fitting, labels = self._fitting, self._labels
        scales, shifts = _to_pixels(fitting, tuple(images.sizes))
        if selection.distance_power is not None and fitting.preprocessing.resize != "stretch":
            repeats = images.count if images.is_stack else 1
            aspects = _aspects(fitting, tuple(images.sizes)) * repeats
            selection = replace(selection, aspects=aspects)
        if fitting.is_antialiased and not images.on_gpu:
            images = stack_antialiased(images, fitting)
        rows, counts = self._program.find_boxes(images, selection, started)
        rows *= scales
        if shifts is not None:
            rows += shifts
        return [Detections(rows[index, :count], labels) for index, count in enumerate(counts)]


@functools.lru_cache(maxsize=256)
def _to_pixels(fitting: Fitting, sizes: tuple[Pair, ...]) -> tuple[Array, Array | None]:
    """What takes rows of boxes from shares of the input to the pixels of images of each size."""
    scales, shifts = [], []
    for height, width in sizes:
        rows, columns = fitting.spans((height, width))
        down, across = height / rows.length, width / columns.length
        scales.append([*[fitting.extent[1] * across, fitting.extent[0] * down] * 2, 1, 1])
        shifts.append([*[-columns.start * across, -rows.start * down] * 2, 0, 0])
    scale, shift = np.array([scales, shifts], np.float32)[:, :, None]
    return scale, shift if shift.any() else None


@functools.lru_cache(maxsize=256)
def _aspects(fitting: Fitting, sizes: tuple[Pair, ...]) -> tuple[float, ...]:
    height, width = fitting.extent
    spans = map(fitting.spans, sizes)
    return tuple(height * columns.length / (width * rows.length) for rows, columns in spans)
