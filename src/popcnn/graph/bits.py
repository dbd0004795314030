"""Packs a caller's arrays of +1 and -1 into words, and back."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import InputError
from popcnn.graph.tensor import Array


def pack_bits(values: ArrayLike, word_bits: int = 32, axis: int = -1) -> Array:
    """Packs `axis` into unsigned words, with its first value in the most significant bit.

    A bit is set for a value that is `>= 0`, or for `True`. The last word is filled with zeros.
    """
    if word_bits not in (32, 64):
        raise InputError(f"word_bits is 32 or 64, not {word_bits!r}")
    array = np.moveaxis(np.asarray(values), axis, -1)
    positive = array if array.dtype == np.bool_ else array >= 0
    filling = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % word_bits)]
    packed = np.ascontiguousarray(np.packbits(np.pad(positive, filling), axis=-1))
    word_bytes = word_bits // 8
    return np.moveaxis(packed.view(f">u{word_bytes}").astype(f"u{word_bytes}"), -1, axis)


def unpack_bits(words: ArrayLike, count: int | None = None, axis: int = -1) -> Array:
    """The inverse of `pack_bits`: the first `count` values of `axis`, as float32 +1 and -1."""
    array = np.moveaxis(np.asarray(words), axis, -1)
    if array.dtype.kind != "u" or array.itemsize not in (4, 8):
        raise InputError(f"packed words are uint32 or uint64, not {array.dtype}")
    available = array.shape[-1] * array.itemsize * 8
    if count is not None and not 0 <= count <= available:
        raise InputError(f"count is {count}, but the words hold {available} values")
    big_endian = np.ascontiguousarray(array, dtype=f">u{array.itemsize}")
    bits = np.unpackbits(big_endian.view(np.uint8), axis=-1, count=count)
    return np.moveaxis(bits.astype(np.float32) * 2 - 1, -1, axis)
