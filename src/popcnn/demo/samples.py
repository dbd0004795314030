"""The files that ship with the demo. NOTICE.txt, beside them, credits the images."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from popcnn.graph.tensor import Array

MODEL = Path(__file__).with_name("fashion.popcnn")
SAMPLES = Path(__file__).with_name("fashion-test.npz")


def read_samples() -> tuple[Array, Array]:
    """The first images of Fashion-MNIST's test set, (N, 28, 28, 1), and their classes."""
    with np.load(SAMPLES) as file:
        return file["pixels"][..., None], file["classes"]
