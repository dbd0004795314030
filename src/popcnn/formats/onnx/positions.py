"""Gathers and scatters of variables, by positions that are computed at run time.

Values are (groups, channels, length), and positions (groups, channels or 1, count). The groups
divide evenly among the images. A position outside the length, or NaN, names nothing.
"""

from __future__ import annotations

import math
from dataclasses import replace

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import combine
from popcnn.formats.onnx.variables import MixesImages, Tensor, Value, Variable
from popcnn.graph import operations as ops
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32


def gathered(x: Value, positions: Value) -> Variable:
    """(groups, channels, count), with 0 where a position names nothing."""
    source, places = _stored(x, positions)
    shape = (*x.shape[:2], positions.shape[2])
    return Variable.of(source.then(ops.Gather(), places), shape, x.dtype)


def scattered(x: Value, positions: Value, updates: Value, reduction: str = "second") -> Variable:
    """`x` after each of the (groups, channels, count) updates in turn."""
    source, places, news = _stored(x, positions, updates)
    return Variable.of(source.then(ops.Scatter(reduction), places, news), x.shape, x.dtype)


def computed(x: Value, like: Variable) -> Variable:
    """A constant as a variable, which a stage writes. Its first axis divides among the images."""
    if isinstance(x, Variable):
        return x
    tensor = like.tensor
    if x.shape[0] % tensor.batch:
        raise MixesImages
    if x.dtype.kind in "iu" and max(int(x.max()), -int(x.min())) > EXACT_IN_FLOAT32:
        raise ModelError(
            f"its constant input holds integers past {EXACT_IN_FLOAT32:,}, which popcnn would "
            f"round to float32"
        )
    first = Variable.of(tensor, (tensor.batch, tensor.type.size)).pick(1, range(1))
    y = combine("second", first, x.reshape(tensor.batch, -1))
    return replace(y.reshape(x.shape), dtype=x.dtype)


def as_channels(x: Variable, like: Tensor | None = None) -> Tensor:
    """Each image's groups and channels become channels, and the last axis the pixels of `like`."""
    if x.shape[0] % x.tensor.batch:
        raise MixesImages
    channels, pixels = math.prod(x.shape[:2]) // x.tensor.batch, like or x.tensor
    return x.stored_as(
        (channels, *(pixels.shape[1:] if pixels.plane == x.shape[2] else x.shape[2:]))
    )


def _stored(x: Value, positions: Value, *updates: Value) -> list[Tensor]:
    like = next(y for y in (positions, x, *updates) if isinstance(y, Variable))
    limits.POSITIONS.require(x.shape[2])
    places = computed(positions, like)
    if x.shape[0] > like.tensor.batch:
        places = places.broadcast_to((*x.shape[:2], positions.shape[2]))
    stored = as_channels(places)
    news = (as_channels(computed(y, like), stored) for y in updates)
    return [as_channels(computed(x, like)), stored, *news]
