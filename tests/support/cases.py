"""A model with inputs on which every back end must agree exactly."""

from dataclasses import dataclass

import numpy as np

import popcnn


@dataclass(frozen=True)
class Case:
    model: popcnn.Model
    seed: int = 0

    def pixels(self, batch):
        """uint8 NHWC, for a model with preprocessing."""
        (pixels,) = self._draw(batch)
        return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1))

    def floats(self, batch):
        """One array for each input, in small multiples of a power of two, so that sums are exact.

        With preprocessing, they are the same images as `pixels`.
        """
        preprocessing = self.model.preprocessing
        if preprocessing is None:
            return tuple((x.astype(np.float32) - 128) / 64 for x in self._draw(batch))
        mean, scale = np.float32(preprocessing.mean), np.float32(preprocessing.scale)
        floats = (self.pixels(batch) - mean) * scale
        return (np.ascontiguousarray(floats.transpose(0, 3, 1, 2)),)

    def inputs(self, batch=3):
        """Each form of input that the model takes, as a tuple of arguments."""
        pixels = [(self.pixels(batch),)] if self.model.preprocessing else []
        return [self.floats(batch), *pixels]

    def _draw(self, batch):
        random = np.random.default_rng(self.seed)
        shapes = self.model.input_shapes
        return [random.integers(0, 256, (batch, *shape), np.uint8) for shape in shapes]
