"""A caller's images of any sizes, and how each is fitted to a network's input.

In the bilinear resize, every device works in float32, rounds after each step and blends rows before
columns. So they agree to the bit. The antialiased resize is Pillow's; a GPU has its own for the
images that only it holds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.families import head_advice
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import ANTIALIASED, Preprocessing
from popcnn.graph.signature import host_input, is_on_gpu
from popcnn.graph.tensor import Array, TensorType
from popcnn.graph.window import Pair

_LONGEST_SIDE = 2**24  # coordinates are float32
_SAMPLE_STEP = 101  # a prime, so that a sample meets every channel

MAX_CHANNELS = 4
_REMEMBERED_SIZES = 1024
_BATCH_VALUES = 2**26  # of the input; more images run in parts


class Scan(NamedTuple):
    """What a JPEG's coded data must hold. Places count bytes of its content."""

    start: int
    luma_blocks: int  # of a minimum coded unit. A block of each other component follows them
    unit_blocks: int
    interval_blocks: int  # before each restart marker
    last_blocks: int  # before the end
    tables: Sequence[int]  # the places of three components' DC and AC Huffman tables


@dataclass(slots=True)
class Jpeg:
    """An image that a GPU is to decode. `shape` and `nbytes` are those of its upright pixels."""

    path: str
    content: Array
    shape: tuple[int, int, int]
    orientation: int  # as in EXIF: 1 is stored upright, and from 5 on, rows are stored as columns
    scan: Scan
    ndim: ClassVar[int] = 3
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.uint8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_width(self) -> int:
        return self.shape[1 if self.orientation < 5 else 0]


class RefusedJpegsError(Exception):
    """Its argument maps the paths that a GPU's decoder could not take to why. Nothing has run."""


@dataclass(slots=True)
class Images:
    """Those on the host are C-contiguous `uint8` or float32, and have their channel axis.

    For a GPU, some of those may be `Jpeg`s.
    """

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
            is_there = is_on_gpu(array)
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


def _host_image(image: Any) -> Array | Jpeg:
    if isinstance(image, Jpeg):
        return image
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


class Span(NamedTuple):
    """The resized image along one axis of the input. A cropped one starts before 0."""

    start: int
    length: int


class Taps(NamedTuple):
    """For each position that the image covers: two of its pixels, and their weights."""

    low: Array
    high: Array
    low_weight: Array
    high_weight: Array


class Axis(NamedTuple):
    """Position `d` of the input, `first <= d < stop`, reads the image at `d * step + origin`."""

    length: int  # of the image; a pixel past it is 0
    first: int
    stop: int
    step: float
    origin: float
    limit: float  # the coordinate is clamped from 0 to this

    def taps(self) -> Taps:
        positions = np.arange(self.first, self.stop, dtype=np.float32)
        at = np.clip(positions * self.step + self.origin, 0, self.limit)
        low = np.minimum(at.astype(np.int32), self.length - 1)
        share, inside = at - low.astype(np.float32), low + 1 < self.length
        return Taps(low, low + inside, 1 - share, share * inside)


class Fitting:
    """A model's preprocessing, for its input. Sizes are (height, width)."""

    def __init__(self, preprocessing: Preprocessing, source: TensorType) -> None:
        if source.channels > MAX_CHANNELS:
            raise InputError(
                f"the model takes {source.channels} channels, which no image has. Use arrays"
            )
        self.preprocessing = preprocessing
        self.shape, self.channels, self.extent = source.shape, source.channels, source.extent
        self.largest_batch = max(_BATCH_VALUES // source.size, 1)
        self.is_antialiased = preprocessing.interpolation in ANTIALIASED
        normalize, order = preprocessing.normalize([source]), self.channel_order(bgr=False)
        self.mean, self.scale = normalize.mean[order], normalize.scale[order]  # the network's order
        self.original_axes = functools.lru_cache(_REMEMBERED_SIZES)(self._axes)

    def channel_order(self, bgr: bool) -> list[int]:
        """For each channel of the input, that of an RGB or BGR image."""
        order = list(range(self.channels))
        if self.channels >= 3 and bgr != self.preprocessing.bgr:
            order[:3] = 2, 1, 0
        return order

    def require_resize(self, size: Pair, name: str = "an image") -> None:
        if self.preprocessing.resize is None and size != self.extent:
            raise InputError(
                f"{name} is {size[1]}x{size[0]} pixels, but the model takes "
                f"{self.extent[1]}x{self.extent[0]}. Say how to fit it: --resize stretch, crop or "
                f"letterbox (in Python, with_preprocessing(resize=...))"
            )

    def already_fits(self, size: Pair) -> bool:
        """Whether the antialiased resize leaves an image as it is."""
        return size == self.extent and self.preprocessing.crop_fraction is None

    def axes(self, size: Pair) -> tuple[Axis, Axis]:
        """For an array on the host. Pillow has fitted it by now if the resize is antialiased."""
        if self.is_antialiased and size == self.extent:
            rows, columns = (Axis(length, 0, length, 1.0, 0.0, length - 1) for length in size)
            return rows, columns
        return self.original_axes(size)

    def spans(self, size: Pair) -> tuple[Span, Span]:
        self.require_resize(size)
        if fraction := self.preprocessing.crop_fraction:
            return self._centre_crop_spans(size, fraction)
        (height, width), (rows, columns) = size, self.extent
        resize = self.preprocessing.resize
        if resize in ("crop", "letterbox"):
            is_wider = width * rows > columns * height
            if is_wider == (resize == "letterbox"):
                rows = max(height * columns // width, 1)
            else:
                columns = max(width * rows // height, 1)
        elif resize in ("rounded_letterbox", "corner_letterbox"):
            # In floats, as in their sources, where a product may fall just short of the whole side.
            ratio, to_whole = self.ratio(size), round if resize == "rounded_letterbox" else int
            rows, columns = (max(to_whole(length * ratio), 1) for length in size)
            if resize == "corner_letterbox":
                return Span(0, rows), Span(0, columns)
        elif resize == "darknet_crop":
            rows, columns = (length * columns // min(size) for length in size)
        top, left = int((self.extent[0] - rows) / 2), int((self.extent[1] - columns) / 2)
        return Span(top, rows), Span(left, columns)

    def ratio(self, size: Pair) -> float:
        """What a letterbox scales both sides by, before they are rounded."""
        return min(self.extent[0] / size[0], self.extent[1] / size[1])

    def _centre_crop_spans(self, size: Pair, fraction: float) -> tuple[Span, Span]:
        """Lengths are rounded down, and a margin's half to even."""
        (height, width), (rows, columns) = size, (int(whole / fraction) for whole in self.extent)
        if self.preprocessing.resize == "crop":
            if width * rows > columns * height:
                columns = width * rows // height
            else:
                rows = height * columns // width
        top, left = round((self.extent[0] - rows) / 2), round((self.extent[1] - columns) / 2)
        return Span(top, rows), Span(left, columns)

    def resize(self, image: Array) -> Array:
        """Float32 pixels of the input's size, from and to (H, W, C)."""
        rows, columns = self.axes(image.shape[:2])
        for axis, taps in enumerate((rows.taps(), columns.taps())):
            low, high = (image.take(at, axis).astype(np.float32) for at in taps[:2])
            along = (-1, *[1] * (2 - axis))
            image = low * taps.low_weight.reshape(along) + high * taps.high_weight.reshape(along)
        pixels = np.full((*self.extent, self.channels), self.preprocessing.fill, np.float32)
        pixels[rows.first : rows.stop, columns.first : columns.stop] = image
        return pixels

    def fit(self, image: Array, bgr: bool, out: Array) -> None:
        """Fills `out` with the network's input, (C, H, W)."""
        pixels = self.resize(image)[..., self.channel_order(bgr)]
        out[...] = np.moveaxis((pixels - self.mean) * self.scale, -1, 0)

    def _axes(self, size: Pair) -> tuple[Axis, Axis]:
        spans, settings = self.spans(size), self.preprocessing
        if self.is_antialiased and settings.resize == "crop" and not settings.crop_fraction:
            # As in Pillow, the part that is kept need not end on whole pixels.
            step = min(size[0] / self.extent[0], size[1] / self.extent[1])
            rows, columns = (
                Axis(length, 0, whole, step, (length - 1 - (whole - 1) * step) / 2, length - 1)
                for length, whole in zip(size, self.extent, strict=True)
            )
            return rows, columns
        rows, columns = map(self._axis, size, spans, self.extent)
        return rows, columns

    def _axis(self, length: int, span: Span, whole: int) -> Axis:
        interpolation = self.preprocessing.interpolation
        step, origin, limit = length / span.length, 0.0, length - 1
        if interpolation in ("half_pixel", *ANTIALIASED):
            origin = step / 2 - 0.5
        elif interpolation == "align_corners":
            step = (length - 1) / max(span.length - 1, 1)
        elif interpolation == "asymmetric":
            limit = length
        first, stop = max(span.start, 0), min(span.start + span.length, whole)
        if self.preprocessing.resize == "darknet_crop":
            first, stop = 0, whole  # where the image is too short, the clamp repeats its edge
        return Axis(length, first, stop, step, origin - span.start * step, float(limit))


def fitting_of(network: Network) -> Fitting:
    if network.preprocessing is None:
        if network.lacks_head:
            raise InputError(
                f"the model looks like a detector, but has no head. {head_advice(network.graph)}. "
                f"For its raw outputs, give the --mean and --scale that it was trained with"
            )
        raise InputError(
            "the model does not say how images become its input. Give the --mean and --scale "
            "that it was trained with, and --resize for other sizes "
            "(in Python, model.with_preprocessing)"
        )
    (source,) = network.graph.inputs.values()
    return Fitting(network.preprocessing, source)
