"""Which steps keep the order of values. Passes use it; it rewrites nothing."""

from __future__ import annotations

import numpy as np

from popcnn.graph.operations import Affine, Clip, Leaky, Normalize, Operation, WithConstant
from popcnn.graph.tensor import Array


def slopes_of(operation: Operation) -> Array | None:
    """For a monotone step: +1 where it never falls, -1 where it never rises, 0 where it is flat.

    Unless it is flat, it gives NaN for NaN alone.
    """
    match operation:
        case Affine(scale) | Normalize(_, scale):
            return np.asarray(np.sign(scale))
        case WithConstant("divide", values, False) if values.all() and np.isfinite(values).all():
            return np.asarray(np.sign(values))
        case Leaky(slopes) if (slopes > 0).all():
            return np.ones(1)
        case Clip():
            return np.ones(1)
    return None
