"""From images to their best classes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.network import Network
from popcnn.graph.tensor import Array
from popcnn.runtime.devices import open_backend
from popcnn.runtime.engine import CompiledNetwork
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
        if not is_classifier(network):
            raise InputError(
                f"the model is not a classifier: its first output has the shape "
                f"{model.output_shapes[0]}, not one score a class. For boxes, use Detector"
            )
        if not (isinstance(top, (int, np.integer)) and top >= 1):
            raise InputError(f"top is a whole number, at least 1, not {top!r}")
        self._top, self._classes = int(top), network.classes
        backend = open_backend(device, threads, precision)
        # Without its declared types, a quantised model's scores are floats.
        self._compiled = CompiledNetwork(replace(network, interface=None), backend, "images")

    def __call__(self, picture: Any, *, bgr: bool = False) -> Any:
        """A list of `Classification`, best first. A batch gives a list of such lists."""
        arrays, is_batch = as_arrays(picture, self._compiled.fitting(), bgr)
        scores = self._compiled.run_images(arrays, bgr)[0].tolist()  # from a GPU's memory too
        found = [self._best(row) for row in np.reshape(scores, (-1, self._classes))]
        return found if is_batch else found[0]

    def _best(self, scores: Array) -> list[Classification]:
        labels = self._compiled.network.labels
        best = np.argsort(-scores, kind="stable")[: self._top].tolist()
        return [Classification(float(scores[i]), i, labels[i] if labels else None) for i in best]


def is_classifier(network: Network) -> bool:
    """Whether its first output is one score a class."""
    scores = network.graph.types[network.graph.outputs[0]]
    return not network.heads and scores.size == network.classes
