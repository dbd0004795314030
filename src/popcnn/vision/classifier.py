"""The public `Classifier`."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.images import fitting_of
from popcnn.runtime.devices import open_backend
from popcnn.runtime.engine import Engine
from popcnn.runtime.model import Model
from popcnn.vision.arguments import Labels, as_arrays, labelled_network


class Classification(NamedTuple):
    score: float  # the network's own output: a probability only if it ends in a softmax
    class_id: int
    label: str | None


class Classifier:
    """From images to their `top` classes. The other arguments are those of `Detector`."""

    def __init__(
        self,
        model: Model,
        labels: Labels = None,
        top: int = 5,
        *,
        device: str = "auto",
        threads: int | None = None,
        precision: str = "float32",
    ) -> None:
        network = labelled_network(model, labels)
        if network.heads or math.prod(model.output_shapes[0]) != network.classes:
            raise InputError(
                f"the model is not a classifier: its first output has the shape "
                f"{model.output_shapes[0]}, not one score a class. For boxes, use Detector"
            )
        if not (isinstance(top, (int, np.integer)) and top >= 1):
            raise InputError(f"top is a whole number, at least 1, not {top!r}")
        self._labels, self._fitting, self._top = network.labels, fitting_of(network), int(top)
        self._engine = Engine(network, open_backend(device, threads, precision), for_images=True)

    def __call__(self, picture: Any, *, bgr: bool = False) -> Any:
        """A list of `Classification`, best first. A batch gives a list of such lists."""
        arrays, is_batch = as_arrays(picture, self._fitting, bgr)
        outputs = self._engine.run_pictures(arrays, bgr=bgr)
        scores = outputs[0] if isinstance(outputs, tuple) else outputs
        found = [self._best(np.ravel(row)) for row in scores.tolist()]  # which leaves a GPU too
        return found if is_batch else found[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling compiles again, for the hardware that is there."""
        device, threads, precision = self._engine._backend.request
        make = functools.partial(type(self), device=device, threads=threads, precision=precision)
        return make, (Model(self._engine._network), None, self._top)

    def _best(self, scores: Any) -> list[Classification]:
        labels, best = self._labels, np.argsort(-scores, kind="stable")[: self._top].tolist()
        return [Classification(float(scores[i]), i, labels[i] if labels else None) for i in best]
