"""What a back end has to run: a list of integer instructions over pixels and channels.

Every array is dense, (pixels, channels), with its channels padded by zeros to a multiple of 16. A
kernel names arrays by slot, so layers of one shape share their code. `Machine`, at the end, is a
back end as the trainer sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntFlag, auto
from typing import Any, Protocol

from popcnn.backends.rounding import round_up
from popcnn.graph.tensor import Array

CHANNEL_MULTIPLE = 16

ALIGNMENT = 128  # of memory, and of each array that has pixels


class Level(IntFlag):
    """What a value varies with. Those below PIXEL are *uniform*: they are computed once."""

    SCALAR = 0
    CHANNEL = 1
    PIXEL = 2
    ELEMENT = 3


class Op(Enum):
    """Values are signed, of 32 or 64 bits, and wrap. Operands have the result's width unless a
    comment says otherwise, and any level up to the result's."""

    CONSTANT = auto()  # `number`
    PIXEL = auto()  # the pixel's index, of 32 bits
    CHANNEL = auto()  # the channel's index, of 32 bits
    PRODUCT = auto()  # the kernel's convolution, of 32 bits

    # Memory. `uint8` is extended by zeros, and other types by their sign.
    LOAD = auto()  # slot[0], slot[channel] or slot[pixel, channel], by its level
    LOAD_PIXEL = auto()  # slot[a, channel], where `a` is of 32 bits and the same for all channels
    GATHER = auto()  # element `a` of the flat slot, where `a` has either width

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MULTIPLY_WIDE = auto()  # 32 x 32 -> 64 bits
    DIVIDE = auto()  # unsigned, and never by zero
    AND = auto()
    XOR = auto()
    # A shift's count has 32 bits, and is from 0 to the width less one.
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    SHIFT_RIGHT_UNSIGNED = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    ABSOLUTE = auto()
    IF_LESS = auto()  # c if a < b else d. The width of `a` and `b` need not be the result's
    CAST = auto()  # to the other width
    BIT_LENGTH = auto()  # of a value that is not negative; the result has 32 bits
    LARGEST = auto()  # the scalar maximum of a CHANNEL value that is not negative

    # Effects, which have no result.
    STORE = auto()  # to the place that LOAD reads at this level. The value fits the slot's type
    # These two fold an ELEMENT value over all pixels into an `int64` slot that starts the step at
    # zero: into slot[channel] at the level CHANNEL, or over the channels too at SCALAR.
    ADD_INTO = auto()  # `number` bounds the value's magnitude
    MAXIMUM_INTO = auto()


EFFECTS = frozenset({Op.STORE, Op.ADD_INTO, Op.MAXIMUM_INTO})


@dataclass(frozen=True)
class Instruction:
    op: Op
    bits: int  # of the result, or of an effect's operand
    level: Level
    operands: tuple[int, ...] = ()  # the indices of earlier instructions
    slot: int = -1
    number: int = 0

    @property
    def is_uniform(self) -> bool:
        """Whether it runs once, before the loop over the pixels."""
        return self.level < Level.PIXEL and self.op not in (Op.ADD_INTO, Op.MAXIMUM_INTO)


class Direction(Enum):
    """A convolution's three products, with the `int8` arrays in their first slots."""

    FORWARD = auto()  # input, filters (out, row, column, in): gives a value for each output
    BACKWARD = auto()  # gradient, filters (in, row, column, out): gives one for each input
    WEIGHTS = auto()  # gradient, input: adds into a third slot, `int64` (out, row, column, in)


@dataclass(frozen=True)
class Product:
    """Output (y, x) meets input (y, x) * stride - padding + (row, column), or 0 outside it.

    No operand is -128. Only the sums of WEIGHTS can pass 32 bits.
    """

    direction: Direction
    images: int
    input_size: tuple[int, int]
    output_size: tuple[int, int]
    window: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    in_channels: int  # these two without their padding
    out_channels: int
    input_is_unsigned: bool  # as after a ReLU


@dataclass(frozen=True)
class Kernel:
    """No kernel reads a slot that it writes."""

    pixels: int  # 0 if every instruction is uniform, and for a product of WEIGHTS, which has none
    channels: int
    slots: tuple[str, ...]  # their NumPy types' names
    instructions: tuple[Instruction, ...]
    product: Product | None = None


def padded(channels: int) -> int:
    return round_up(channels, CHANNEL_MULTIPLE)


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    addresses: tuple[int, ...]  # of its slots


# Calls that do not depend on one another. Each phase sees all that the earlier ones wrote.
Phase = Sequence[Call]


class Memory(Protocol):
    """Freed when it is dropped. Its methods take effect in order with the machine's work."""

    address: int

    def write(self, offset: int, content: Array) -> None: ...

    def read(self, offset: int, size: int) -> Array:
        """A copy, as `uint8`."""

    def totals(self, offset: int, count: int) -> Any:
        """`int64` values, as an object that `torch.as_tensor` views without a copy."""


class Machine(Protocol):
    description: str
    stream: int | None  # the CUDA stream that all its work is on

    def allocate(self, size: int) -> Memory:
        """Filled with zeros."""

    def prepare(self, runs: Sequence[Sequence[Phase]]) -> list[Callable[[], None]]:
        """For each run of phases, a function that starts it. Each kernel is compiled once."""
