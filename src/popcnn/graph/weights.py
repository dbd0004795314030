"""A layer's weights, each stored at its own width."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, Array, Format

_FORMATS = {"bool": BINARY, "int8": INT8, "float32": FLOAT32}
_MOST_PACKED_LEVELS = 64


@dataclass(frozen=True, eq=False)
class Code:
    """A form that is narrower than the format: each weight is `(digit + offset) * step`.

    The weights are cut into equal rows, such as filters, with an offset and a step for each.
    """

    count: int  # of digits; with one, there is no data
    offsets: Array
    steps: Array

    def __post_init__(self) -> None:
        tables = self.offsets, self.steps
        if not 1 <= self.count <= 256 or any(
            x.dtype != np.float32 or x.shape != (self.steps.size or 1,) for x in tables
        ):
            raise ModelError("the code of its weights is malformed")

    def weights_of(self, digits: Array, format: Format) -> Array:
        """As float32, or as int8 if the format is of integers."""
        rows = digits.reshape(len(self.steps), -1)
        with np.errstate(all="ignore"):
            values: Array = (rows + self.offsets[:, None]) * self.steps[:, None]
            if not format.is_integer:
                return values
            levels = (values - format.low) / format.step
            if not (np.rint(levels).clip(0, format.count - 1) == levels).all():
                raise ModelError(f"its weights are not all of their {format}")
        return values.astype(np.int8)


@dataclass(frozen=True, eq=False)
class Weights:
    """Float32 and int8 ones are an array of their shape, and the others are packed.

    Binary: bit `i % 8` of byte `i // 8` is set where value `i` is +1. Other formats: each uint64
    is as many digits in base `format.count` as fit, the lowest first, and digit 0 is `format.low`.
    With a `code`, weights of any format are such digits, in base `code.count`.
    """

    format: Format
    shape: tuple[int, ...]
    data: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    code: Code | None = None

    def __post_init__(self) -> None:
        limits.DECLARED_AXES.require(len(self.shape), "the shape of its weights")
        if not (self.format in _FORMATS.values() or _can_pack(self.format)):
            raise ModelError(f"its weights are of the unknown {self.format}. Upgrade popcnn")
        if min(self.shape, default=0) < 1:
            raise ModelError(f"weights of shape {self.shape} are empty")
        if self.code and self.size % len(self.code.steps):
            raise ModelError(f"weights of shape {self.shape} are not {len(self.code.steps)} rows")
        dtype, shape = self._storage()
        if (self.data.dtype, self.data.shape) != (dtype, shape):
            raise ModelError(
                f"weights of shape {self.shape} take {math.prod(shape):,} of {dtype}, "
                f"but there is {self.data.dtype} of shape {self.data.shape}"
            )

    @classmethod
    def of(cls, values: Array) -> Weights:
        """From float32, from int8, or from booleans that are true for +1."""
        format = _FORMATS[values.dtype.name]
        if format == BINARY:
            return cls(format, values.shape, np.packbits(values, axis=None, bitorder="little"))
        return cls(format, values.shape, np.ascontiguousarray(values))

    @classmethod
    def narrowest(cls, values: Array) -> Weights:
        """From int8, in the format of the fewest evenly spaced levels that holds them."""
        levels = np.flatnonzero(np.bincount(values.view(np.uint8).ravel() ^ 128)) - 128
        if len(levels) == 1:
            levels = np.union1d(levels, -levels if abs(levels[0]) == 1 else int(levels[0] == 0))
        step = int(np.gcd.reduce(np.diff(levels)))
        format = Format(int(levels[0]), int(levels[-1]), step)
        return cls.packed(values, format) if _can_pack(format) else cls.of(values)

    @classmethod
    def packed(cls, values: Array, format: Format) -> Weights:
        """From integers that are levels of an integer format."""
        if format in _FORMATS.values():
            return cls.of(values > 0 if format == BINARY else values.astype(np.int8))
        return cls(format, values.shape, _as_words(format.digits_of(values), format.count))

    @classmethod
    def coded(
        cls,
        format: Format,
        shape: tuple[int, ...],
        rows: Array,
        steps: Array | float = 1,
        centres: Array | float = 0,
    ) -> Weights:
        """`(rows + centres) * steps`, from int16 rows that each span at most 256 values."""
        lows = rows.min(axis=1)
        digits = rows - lows[:, None]
        gap = int(np.gcd.reduce(np.flatnonzero(np.bincount(digits.ravel())))) or 1
        offsets = ((lows + centres) / gap).astype(np.float32)
        if format.is_integer and gap & (gap - 1):  # the offsets would round
            offsets, gap = lows.astype(np.float32), 1
        code = Code(int(digits.max()) // gap + 1, offsets, np.full(len(rows), steps * gap, "f"))
        return cls(format, shape, _as_words(digits // gap, code.count), code)

    @property
    def name(self) -> str:
        if self.format in _FORMATS.values():
            return self.format.name
        return "ternary" if self.format.count == 3 else f"int{self.format.bits}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        code = self.code
        return self.data.nbytes + (code.offsets.nbytes + code.steps.nbytes if code else 0)

    @property
    def fan_in(self) -> int:
        """The weights of one filter."""
        return math.prod(self.shape[1:])

    def values(self) -> Array:
        """As float32 or int8. The array may be shared, so it must not be changed."""
        if self._holds_digits:
            return self._decoded
        if self.format != BINARY:
            return self.data
        values = self.positive().view(np.int8)
        values += values
        values -= 1
        return values

    def largest_total(self) -> float:
        """Of the magnitudes in one filter."""
        if self.format == BINARY:
            return self.fan_in
        sizes = np.abs(self.values()).reshape(self.shape[0], -1)
        if self.format.is_integer:  # -128 is its own magnitude, and 128 as an unsigned byte
            return float(sizes.view(np.uint8).sum(1, np.uint32).max())  # within `SUM_TERMS`
        return float(sizes.sum(1, np.float64).max())

    def rearranged(self, move: Callable[[Array], Array]) -> Weights:
        moved = move(self.values())
        return Weights.packed(moved, self.format) if self.format.is_integer else Weights.of(moved)

    def positive(self) -> Array:
        """Of binary weights, a new boolean array: true for +1."""
        if self.code:
            return self._decoded > 0
        bits = np.unpackbits(self.data, count=self.size, bitorder="little")
        return bits.view(np.bool_).reshape(self.shape)

    def tap_bytes(self) -> Array:
        """Of binary weights, the last axis in whole bytes with 0 to spare. It may be a view."""
        if self.code or self.shape[-1] % 8:
            return np.packbits(self.positive(), axis=-1, bitorder="little")
        return self.data.reshape(*self.shape[:-1], -1)

    @property
    def _holds_digits(self) -> bool:
        return self.code is not None or self.format not in _FORMATS.values()

    def _storage(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if self._holds_digits:
            count = (self.code or self.format).count
            return np.dtype(np.uint64), (-(-self.size // len(_place_values(count))) * (count > 1),)
        if self.format == BINARY:
            return np.dtype(np.uint8), (-(-self.size // 8),)
        return np.dtype(self.format.name), self.shape

    @cached_property
    def _decoded(self) -> Array:
        digits = _as_digits(self.data, (self.code or self.format).count, self.size)
        if self.code:
            return self.code.weights_of(digits, self.format).reshape(self.shape)
        return self.format.weights_of(digits).reshape(self.shape)


def _can_pack(format: Format) -> bool:
    fits = (
        format.is_integer and INT8.holds(format) and (format.high - format.low) % format.step == 0
    )
    return fits and 2 <= format.count <= _MOST_PACKED_LEVELS


def _place_values(count: int) -> Array:
    """Of the digits in one word."""
    powers = (count**digit for digit in range(64))
    return np.array([power for power in powers if power * count <= 2**64], np.uint64)


def _as_words(digits: Array, count: int) -> Array:
    places, flat = _place_values(count), digits.astype(np.uint8).ravel()
    rows = np.pad(flat, (0, -flat.size % len(places))).reshape(-1, len(places))
    return np.einsum("wd,d->w", rows, places) if count > 1 else np.zeros(0, np.uint64)


def _as_digits(words: Array, count: int, size: int) -> Array:
    if count == 1:
        return np.zeros(size, np.uint8)
    digits = np.empty((len(_place_values(count)), len(words)), np.uint8)
    for row in digits:
        rest = words // count
        row[:], words = words - rest * count, rest
    return digits.T.ravel()[:size]
