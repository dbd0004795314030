"""How one image's tensor lies in memory, and how a kernel reads and writes some of its channels.

    Packed        bits between stages   | c0-7 | c8-15 | .. | c0-7 | c8-15 | ..    bytes
                                        '---- pixel 0 ------'---- pixel 1 ----
    Interleaved   numbers between       | c0 | c1 | c2 | .. | c0 | c1 | c2 | ..
                  stages, and pixels    '---- pixel 0 ------'---- pixel 1 ----
    Planar        the caller's NCHW     | p0 | p1 | p2 | .. | p0 | p1 | p2 | ..
                                        '--- channel 0 -----'--- channel 1 ---

Pixels are in row order, with no halo and no gaps. A byte's lowest bit is its first channel, a set
bit is +1, and the spare bits of a pixel's last byte are 0.

In registers, up to 32 channels of one pixel are a vector; bits are one integer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.ir import F32, I8, I16, I32, Index, Type, Value, integer
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import Array, Kind, TensorType

WORD = 32  # channels that the epilogue handles at once


def number_type(tensor: TensorType) -> Type:
    """The type in which kernels compute these numbers. It also holds `bound + 1`."""
    if tensor.kind is Kind.FLOAT:
        return F32
    return I16 if tensor.bound < 2**15 - 1 else I32


def register_lanes(channels: int) -> int:
    """The lanes of the vector that holds so many channels of a word."""
    return next(lanes for lanes in (8, 16, WORD) if lanes >= channels)


@dataclass(frozen=True)
class Layout(ABC):
    channels: int
    pixels: int
    element: Type

    @property
    def planes(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        """Elements for one pixel of one plane."""
        return self.channels // self.planes

    @property
    def size(self) -> int:
        """In bytes."""
        return self.planes * self.pixels * self.depth * self.element.size

    @abstractmethod
    def load(self, image: Value, pixel: Index, channel: Index, count: int) -> Value:
        """`count` channels from `channel`, which is a multiple of WORD. Other lanes are 0."""

    @abstractmethod
    def store(self, image: Value, pixel: Index, channel: Index, count: int, value: Value) -> None:
        """The inverse of `load`."""

    @abstractmethod
    def pack(self, values: Array) -> Array:
        """The memory for values of shape (channels, pixels): this layout's definition."""

    @abstractmethod
    def unpack(self, memory: Array) -> Array:
        """The inverse of `pack`."""


@dataclass(frozen=True)
class Packed(Layout):
    element: Type = I8

    @property
    def depth(self) -> int:
        return divide_up(self.channels, 8)

    def load(self, image: Value, pixel: Index, channel: Index, count: int) -> Value:
        stored = (image + pixel * self.depth + channel // 8).load(integer(round_up(count, 8)))
        return stored.to(integer(register_lanes(count)), signed=False)

    def store(self, image: Value, pixel: Index, channel: Index, count: int, value: Value) -> None:
        (image + pixel * self.depth + channel // 8).store(value.to(integer(round_up(count, 8))))

    def pack(self, values: Array) -> Array:
        return np.packbits(values.T > 0, axis=1, bitorder="little").reshape(-1)

    def unpack(self, memory: Array) -> Array:
        rows = memory.reshape(self.pixels, self.depth)
        return np.where(
            np.unpackbits(rows, axis=1, count=self.channels, bitorder="little"), 1, -1
        ).T


@dataclass(frozen=True)
class Interleaved(Layout):
    def load(self, image: Value, pixel: Index, channel: Index, count: int) -> Value:
        stored = self._address(image, pixel, channel).load(self.element * count)
        return stored.resize(register_lanes(count))

    def store(self, image: Value, pixel: Index, channel: Index, count: int, value: Value) -> None:
        self._address(image, pixel, channel).store(value.resize(count))

    def pack(self, values: Array) -> Array:
        return values.T.astype(self.element.dtype).reshape(-1).view(np.uint8)

    def unpack(self, memory: Array) -> Array:
        return memory.view(self.element.dtype).reshape(self.pixels, self.channels).T

    def _address(self, image: Value, pixel: Index, channel: Index) -> Value:
        return image + (pixel * self.channels + channel) * self.element.size


@dataclass(frozen=True)
class Planar(Layout):
    @property
    def planes(self) -> int:
        return self.channels

    def load(self, image: Value, pixel: Index, channel: Index, count: int) -> Value:
        value = image.code.value(0, self.element * register_lanes(count))
        for lane, address in enumerate(self._addresses(image, pixel, channel, count)):
            value = value.with_lane(lane, address.load(self.element))
        return value

    def store(self, image: Value, pixel: Index, channel: Index, count: int, value: Value) -> None:
        for lane, address in enumerate(self._addresses(image, pixel, channel, count)):
            address.store(value.lane(lane))

    def pack(self, values: Array) -> Array:
        return values.astype(self.element.dtype).reshape(-1).view(np.uint8)

    def unpack(self, memory: Array) -> Array:
        return memory.view(self.element.dtype).reshape(self.channels, self.pixels)

    def _addresses(self, image: Value, pixel: Index, channel: Index, count: int) -> list[Value]:
        first = image + (channel * self.pixels + pixel) * self.element.size
        return [first + lane * self.pixels * self.element.size for lane in range(count)]


def inner_layout(tensor: TensorType) -> Layout:
    """For a tensor that one stage leaves for another."""
    pixels = tensor.size // tensor.channels
    if tensor.kind is Kind.BITS:
        return Packed(tensor.channels, pixels)
    return Interleaved(tensor.channels, pixels, number_type(tensor))


def caller_layout(tensor: TensorType) -> Layout:
    """For an input or an output. Bits are float32 there."""
    pixels = tensor.size // tensor.channels
    element = {Kind.PIXELS: I8, Kind.INTEGER: I32}.get(tensor.kind, F32)
    channels_last = tensor.kind is Kind.PIXELS or pixels == 1
    return (Interleaved if channels_last else Planar)(tensor.channels, pixels, element)
