"""Calibrated int8: statistics -> selection -> rewriting. Unlike a pass, it changes the answers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from popcnn.errors import InputError
from popcnn.model import Model
from popcnn.quantization.calibration import MAX_NOISE, Calibration, Quantized

__all__ = ["Quantized", "quantize"]


def quantize(
    model: Model, inputs: Any, *, device: str = "auto", max_noise: float = MAX_NOISE
) -> Quantized:
    """Turns float layers and shortcuts into int8, for the ranges that they have on `inputs`.

    `inputs` is an image, a folder of images, a batch as an engine takes it, or an iterable of
    those. For a model with several inputs, it is an iterable of tuples of batches. A layer stays
    float32 if rounding would disturb its results by more than `max_noise` of their spread.
    """
    calibration = Calibration(model, device, None, max_noise)
    unreadable: list[str] = []
    single = isinstance(inputs, str | os.PathLike) or hasattr(inputs, "shape")
    for item in inputs if isinstance(inputs, Iterable) and not single else [inputs]:
        if isinstance(item, str | os.PathLike):
            for pixels in _images(Path(item), model, unreadable):
                calibration.observe(pixels[None])
        else:
            calibration.observe(*item if isinstance(item, tuple) else [item])
    return calibration.finish(unreadable)


def _images(path: Path, model: Model, unreadable: list[str]) -> Iterator[Any]:
    from popcnn.vision.folders import find_images
    from popcnn.vision.images import read_picture

    found = find_images(path, lambda error: unreadable.append(str(error)))
    for file in found if os.path.isdir(path) else [path]:  # noqa: PTH112 (is_dir may raise)
        try:
            yield read_picture(file, model)
        except InputError as error:
            unreadable.append(str(error))
