"""What every operation is, and the checks that several share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.tensor import BINARY, FLOAT32, LARGEST_FLOAT, UINT8, Array, Format, TensorType


class Operation(ABC):
    arity: ClassVar[int | None] = 1  # None: one operand or more

    @abstractmethod
    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        """The result's type; a `ModelError` if the operands do not suit."""

    @abstractmethod
    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        """The result, in any NumPy type that holds it."""


def along_channels(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def require_map(x: TensorType) -> None:
    if len(x.shape) != 3:
        found = f"a vector of {x.channels} values" if len(x.shape) == 1 else f"of shape {x.shape}"
        raise ModelError(f"it needs a map, but its input is {found}")


def require_numbers(x: TensorType) -> None:
    if x.format == BINARY:
        raise ModelError("it needs numbers, but its input is bits. Put a convolution before it")


def require_format(x: TensorType, *formats: Format) -> None:
    if x.format not in formats:
        wanted = " or ".join(format.name for format in formats)
        raise ModelError(f"it needs {wanted}, but its input is {x.format.name}")


def require_float_or_unsigned(x: TensorType) -> None:
    if not x.format.is_unsigned:
        require_format(x, FLOAT32, UINT8)


def require_integers(x: TensorType) -> None:
    if x.format in (BINARY, FLOAT32):
        raise ModelError(f"it needs integer or uint8, but its input is {x.format.name}")


def require_byte(what: str, value: int, low: int = 0) -> None:
    if not low <= value <= UINT8.high:
        raise ModelError(f"its {what} is from {low} to {UINT8.high}, not {value}")


def require_finite(what: str, value: float) -> None:
    if not abs(value) <= LARGEST_FLOAT:
        raise ModelError(f"its {what} must be finite in float32, not {value}")


def require_per_channel(
    what: str, values: Array, x: TensorType, allow_infinite: bool = False
) -> None:
    if values.dtype != np.float32 or values.shape != (x.channels,):
        raise ModelError(
            f"it needs {x.channels} float32 {what}, one a channel, "
            f"not {values.dtype} of shape {values.shape}"
        )
    bad = np.isnan(values) if allow_infinite else ~np.isfinite(values)
    if bad.any():
        channel = int(bad.argmax())
        raise ModelError(f"its {what} hold {values[channel]} at channel {channel}")
