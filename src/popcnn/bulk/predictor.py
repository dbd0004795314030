"""Runs a classifier or a detector on batches: the public `Predictor`, and the runner behind it."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.backends.interface import Backend
from popcnn.bulk.inputs import Inputs, Reader
from popcnn.bulk.rows import BOX_KEYS, CLASS_KEYS, BoxPredictions, Predictions, TensorPredictions
from popcnn.errors import InputError
from popcnn.graph.images import fitting_of
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import ANTIALIASED
from popcnn.graph.tensor import Array
from popcnn.runtime.devices import Device, choose_device, open_backend
from popcnn.runtime.engine import CompiledNetwork
from popcnn.runtime.model import Model, network_of
from popcnn.vision import Detector
from popcnn.vision.arguments import as_arrays, labelled_network


class Predictor:
    """For Ray Data's `map_batches`. Each worker compiles the model for its own hardware.

    `column` holds images, as (H, W, C) arrays, paths or files' bytes. The other arguments are those
    of `Model.compile`, and a `Detector`'s `threshold`, `iou` and `distance_iou`, where `None` is
    the default.
    """

    def __init__(
        self,
        model: Model,
        column: str = "image",
        *,
        device: str = "auto",
        threads: int | None = 1,
        precision: str = "float32",
        **selection: Any,
    ) -> None:
        self._column, self._fitting = column, fitting_of(labelled_network(model, None))
        self._runner = BatchRunner(model, device, threads, precision, "pillow", **selection)
        self._columns = BOX_KEYS if is_detector(model) else CLASS_KEYS

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the columns of `popcnn run --json`. Pixels are dropped; all other columns stay."""
        if self._column not in batch:
            raise InputError(f"there is no column {self._column!r}. The batch has {list(batch)}")
        images = list(batch[self._column])
        most, records = self._runner.largest_batch, []
        for start in range(0, len(images), most):
            arrays, _ = as_arrays(images[start : start + most], self._fitting, bgr=False)
            records += self._runner(arrays).records()
        result = dict(batch)
        if not all(isinstance(image, (str, os.PathLike)) for image in images):
            del result[self._column]
        for name in self._columns:  # one object a row, since Ray would take lists for a tensor
            result[name] = np.fromiter((x.get(name) for x in records), object, len(records))
        return result


class BatchRunner:
    """Its prediction for an input does not depend on the rest of the batch.

    The arguments are those of `Model.compile`, `--decoder`, and a `Detector`'s.
    """

    def __init__(
        self,
        model: Model,
        device: str,
        threads: int | None,
        precision: str,
        decoder: str = "pillow",
        **selection: Any,
    ) -> None:
        network, reader = network_of(model), reader_for(model, decoder)
        self._network, self.largest_batch = network, reader.largest_batch
        chosen = choose_device(device, threads)
        self._pads = chosen.kind == "cuda"
        if reader.keeps_jpegs:
            _require_gpu_decoder(chosen)
        selection = {name: value for name, value in selection.items() if value is not None}
        self._run: Detector | _Network
        if is_detector(model):
            self._run = Detector(
                model, device=device, threads=threads, precision=precision, **selection
            )
        elif selection:
            raise InputError(f"{next(iter(selection))} is for detectors, and the model is not one")
        else:
            self._run = _Network(network, open_backend(device, threads, precision), reader)

    def __call__(self, inputs: Inputs) -> Predictions:
        """Takes up to `largest_batch` inputs. Several threads may call it at once."""
        run, count = self._run, len(inputs)
        if isinstance(run, Detector):
            if isinstance(inputs, np.ndarray) and inputs.dtype != np.uint8:
                raise InputError(
                    "a detector takes uint8 images, of shape (height, width, channels)"
                )
            found = run(list(self._padded(inputs)))[:count]
            return BoxPredictions(found, [image.shape[:2] for image in inputs])
        arrays = run(self._padded(inputs))
        return TensorPredictions([array[:count] for array in arrays], self._network.labels)

    def _padded(self, inputs: Inputs) -> Inputs:
        """A GPU chooses its kernels, and so the order of float sums, by the size of the batch."""
        if not self._pads or not 0 < len(inputs) < self.largest_batch:
            return inputs
        missing = self.largest_batch - len(inputs)
        if isinstance(inputs, list):
            return inputs + [self._blank] * missing
        return np.concatenate([inputs, np.repeat(inputs[:1], missing, axis=0)])

    @functools.cached_property
    def _blank(self) -> Array:
        """The smallest image that the model takes."""
        fitting = fitting_of(self._network)
        size = (1, 1) if fitting.preprocessing.resize else fitting.extent
        return np.zeros((*size, fitting.channels), np.uint8)


class _Network:
    """A model that is not a detector, with one row of each output for each input."""

    def __init__(self, network: Network, backend: Backend, reader: Reader) -> None:
        if network.interface:
            network = replace(network, interface=network.interface.with_rows(network.graph))
        compiled = CompiledNetwork(network, backend, "images" if reader.unfitted else "arrays")
        self._compiled, self._from_jpegs = compiled, None
        if reader.keeps_jpegs and not reader.unfitted:
            # The GPU stands in for Pillow's resize too, so the network gets pixels either way.
            variant = compiled.variant(True, compiled.outputs)
            self._from_jpegs = backend.for_images(variant, compiled.fitting(), ())

    def __call__(self, inputs: Inputs) -> Sequence[Array]:
        compiled, interface = self._compiled, self._compiled.network.interface
        if not isinstance(inputs, list):
            return compiled.run([inputs], None, None)
        if self._from_jpegs is None:
            return compiled.run_images(inputs, bgr=False)
        outputs = self._from_jpegs.run(compiled.check_images(inputs, bgr=False))
        return interface.as_declared(outputs, False) if interface else outputs


def _require_gpu_decoder(device: Device) -> None:
    if device.kind != "cuda":
        raise InputError(
            f"--decoder gpu needs an NVIDIA GPU, but the device is {device.kind}. "
            f"Use --device cuda, or --decoder pillow"
        )
    from popcnn.backends.cuda.runtime.nvjpeg import load_nvjpeg

    load_nvjpeg()


def is_detector(model: Model) -> bool:
    return bool(network_of(model).heads and model.preprocessing)


def reader_for(model: Model, decoder: str = "pillow") -> Reader:
    """Only the antialiased resize is the decoder's work. The others run on the device."""
    settings = model.preprocessing
    device_resizes = settings is not None and settings.interpolation not in ANTIALIASED
    return Reader(model, device_resizes or is_detector(model), keeps_jpegs=decoder == "gpu")
