"""Checks of an engine's results, which come before any timing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from popcnn import Engine, Model
from popcnn.runtime.check import FLOAT_TOLERANCE, ReferenceComparison

# The error's root mean square, as a share of the outputs' standard deviation. Rounding moves single
# outputs far in every engine, so this only shows that an engine runs the same network.
_MOST_NOISE = {"bf16": 0.1, "int8": 0.7}


def as_list(outputs: np.ndarray | Sequence[np.ndarray]) -> list[np.ndarray]:
    return [outputs] if isinstance(outputs, np.ndarray) else list(outputs)


def joined(outputs: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """One scale then serves all outputs, since the peers' sigmoids are coarse near 0."""
    return np.concatenate([np.array(output) for output in as_list(outputs)], axis=None)


def check_outputs(kind: str, name: str, outputs, expected: np.ndarray) -> None:
    """`expected` is the float32 model's outputs, joined."""
    found = joined(outputs)
    if kind == "float32":
        limit = FLOAT_TOLERANCE * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, 0, limit, err_msg=name, strict=True)
        return
    noise = np.sqrt(np.mean((found - expected) ** 2)) / expected.std()
    if noise <= _MOST_NOISE[kind]:
        return
    message = f"{kind} {name} is off by {noise:.0%} of the float32 outputs' spread"
    if name == "popcnn" or kind != "int8":
        raise SystemExit(message)
    # A peer's quantizer ruins some networks. Leaving that peer out would flatter popcnn.
    print(f"{message}, and is timed all the same", flush=True)


def check_layers(model: Model, engine: Engine, x: np.ndarray, tolerance: float) -> None:
    """Holds each of popcnn's layers to the reference, and integers exactly."""
    comparison = ReferenceComparison(model, engine, tolerance)
    comparison.include([x])
    if comparison.difference is not None:
        raise SystemExit(f"popcnn leaves the reference: {comparison.difference}")
