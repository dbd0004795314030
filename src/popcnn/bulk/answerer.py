"""A classifier or a detector, whose answer for an input does not depend on the rest of a batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.backends.interface import GpuBackend
from popcnn.bulk.answers import Boxes, Outputs
from popcnn.bulk.reading import Reader
from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.runtime.devices import open_backend
from popcnn.runtime.engine import Engine
from popcnn.runtime.model import Model, network_of
from popcnn.vision import Detector


def finds_boxes(model: Model) -> bool:
    return bool(network_of(model).heads and model.preprocessing)


def reader_for(model: Model) -> Reader:
    """Only the antialiased resize is the decoder's work. The others run on the device."""
    settings = model.preprocessing
    device_resizes = settings is not None and settings.interpolation != "antialiased"
    return Reader(model, unfitted=device_resizes or finds_boxes(model))


class Answerer:
    """The arguments are those of `Model.compile`, and a `Detector`'s."""

    def __init__(
        self, model: Model, device: str, threads: int | None, precision: str, **selection: Any
    ) -> None:
        network, reader = network_of(model), reader_for(model)
        self._labels, self._batch = network.labels, reader.largest_batch
        selection = {name: value for name, value in selection.items() if value is not None}
        self._run: Detector | Engine
        if finds_boxes(model):
            self._run = Detector(
                model, device=device, threads=threads, precision=precision, **selection
            )
        elif selection:
            raise InputError(f"{next(iter(selection))} is for detectors, and the model is not one")
        else:
            if network.interface:
                network = replace(network, interface=network.interface.with_rows(network.graph))
            self._run = Engine(network, open_backend(device, threads, precision), reader.unfitted)
        self._pads = isinstance(self._run._backend, GpuBackend)

    def __call__(self, inputs: Array | list[Array]) -> Outputs | Boxes:
        """Takes up to the reader's largest batch."""
        run, count = self._run, len(inputs)
        if isinstance(run, Detector):
            if isinstance(inputs, np.ndarray) and inputs.dtype != np.uint8:
                raise InputError(
                    "a detector takes uint8 images, of shape (height, width, channels)"
                )
            found = run(list(self._padded(inputs)))[:count]
            return Boxes(found, [image.shape[:2] for image in inputs])
        inputs = self._padded(inputs)
        results = run.run_pictures(inputs) if isinstance(inputs, list) else run(inputs)
        arrays = results if isinstance(results, tuple) else (results,)
        return Outputs([array[:count] for array in arrays], self._labels)

    def _padded(self, inputs: Array | list[Array]) -> Array | list[Array]:
        """A GPU chooses its kernels, and so the order of float sums, by the size of the batch."""
        if not self._pads or not 0 < len(inputs) < self._batch:
            return inputs
        missing = self._batch - len(inputs)
        if isinstance(inputs, list):
            return inputs + [min(inputs, key=np.size)] * missing
        return np.concatenate([inputs, np.repeat(inputs[:1], missing, axis=0)])
