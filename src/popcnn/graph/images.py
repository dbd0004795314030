"""A caller's images of any sizes, checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.arrays import exports_gpu_memory, host_input
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair

_LONGEST_SIDE = 2**24  # coordinates are float32
_SAMPLE_STEP = 101  # a prime, so that a sample meets every channel


@dataclass(slots=True)
class Images:
    """Those on the host are C-contiguous `uint8` or float32, and have their channel axis."""

    arrays: Sequence[Any]  # each (H, W, C); or, if `is_stack`, just one (N, H, W, C)
    sizes: Sequence[Pair]  # the height and width of each array
    count: int
    is_stack: bool
    on_gpu: bool
    bgr: bool

    @classmethod
    def checked(cls, images: Any, channels: int, bgr: bool) -> Images:
        """From a list or tuple of images, or an array of them."""
        is_stack = not isinstance(images, (list, tuple))
        arrays: list[Any] = []
        sizes, on_gpu = [], False
        for array in (images,) if is_stack else images:
            is_there = getattr(array, "is_cuda", False) or exports_gpu_memory(array)
            if arrays and is_there != on_gpu:
                raise InputError("some images are on a GPU and some on the host. Move them")
            on_gpu = is_there
            arrays.append(array if on_gpu else _host_image(array))
            sizes.append(_size(tuple(arrays[-1].shape), channels, is_stack))
            if not on_gpu and arrays[-1].dtype != np.uint8:  # a GPU's back end checks its own
                check_float_range(arrays[-1], is_stack)
        count = arrays[0].shape[0] if is_stack else len(arrays)
        return cls(arrays, sizes, count, is_stack, on_gpu, bool(bgr))

    def __iter__(self) -> Iterator[Array]:
        return iter(self.arrays[0] if self.is_stack else self.arrays)

    def split(self, most: int) -> list[Images]:
        """Into parts of 1 to `most` images."""
        if self.count <= most:
            return [self] if self.count else []
        parts = []
        for start in range(0, self.count, most):
            count, part = min(most, self.count - start), slice(start, start + most)
            arrays = [self.arrays[0][part]] if self.is_stack else self.arrays[part]
            sizes = self.sizes if self.is_stack else self.sizes[part]
            parts.append(Images(arrays, sizes, count, self.is_stack, self.on_gpu, self.bgr))
        return parts


def check_image_type(dtype: np.dtype[Any]) -> None:
    if dtype != np.uint8 and "float" not in dtype.name:
        raise InputError(
            f"an image is an array of uint8, or of floats from 0 to 255, not of {dtype}. "
            f"Convert it with astype"
        )


def check_float_range(array: Any, is_stack: bool) -> None:
    """Refuses an image from 0 to 1, which would count as almost black.

    The methods are those that NumPy, PyTorch, CuPy and JAX share. On a GPU, this waits for them.
    """
    if not array.shape[0]:
        return
    images = array.reshape(array.shape[0] if is_stack else 1, -1)
    if (images[:, ::_SAMPLE_STEP] > 1).any(1).all():  # which spares most images a whole pass
        return
    dark = images[~(images > 1).any(1)]
    if (dark % 1 > 0).any():
        raise InputError(
            "an image of floats has fractions and no value above 1, but floats go from 0 to 255, "
            "so it would be almost black. Multiply it by 255, or give it as uint8"
        )


def _host_image(image: Any) -> Array:
    array = host_input(image)
    check_image_type(array.dtype)
    return array[..., None] if array.ndim == 2 else array


def _size(shape: tuple[int, ...], channels: int, is_stack: bool) -> Pair:
    if is_stack and len(shape) != 4:
        raise InputError(
            f"images come as a list, or as one array of shape (batch, height, width, "
            f"{channels}), not {shape}. Put a single image in a list"
        )
    one = shape[is_stack:]
    if len(one) < 2 or (one[2:] or (1,)) != (channels,):
        remedy = ". Transpose it: its channels come last" if one[:1] == (channels,) else ""
        raise InputError(
            f"an image must have the shape (height, width, {channels}), not {one}{remedy}"
        )
    height, width = one[:2]
    if not (0 < height <= _LONGEST_SIDE and 0 < width <= _LONGEST_SIDE):
        raise InputError(f"an image's sides are 1 to {_LONGEST_SIDE:,}, not {width}x{height}")
    return height, width
