"""The microkernels, and the register tile in which they run.

Filters lie across the lanes of a vector, and a piece of input is broadcast to all lanes:

                 vectors of filters
               +----+----+----+----+
    pixel 0    | += | += | += | += |     Each step loads one vector of weights for each column,
    pixel 1    | += | += | += | += |     and one piece of input for each row.
               +----+----+----+----+

A microkernel says what one `+=` is, and how weights are packed for it. `table.py` says when it is
used, and with which loops around it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from popcnn.backends.cpu.ir import F32, I8, I16, I32, I64, POINTER, Function, Type, Value, Variable
from popcnn.backends.cpu.target import Target
from popcnn.backends.rounding import pad_last
from popcnn.graph.tensor import Array
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import positive_counts

Origin = tuple[Value, int]  # a pointer that neighbouring pixels share, and an offset from it

PROBE_BYTES = 8192
COLOURS = 3
_COLOUR_ENTRIES: int = 2**COLOURS
_COLOUR_SIGNS = [
    [1 if entry >> colour & 1 else -1 for entry in range(_COLOUR_ENTRIES)]
    for colour in range(COLOURS)
]
_MIDDLE = 128  # pixels count from here, so that 16 bits hold twice as many steps


class Microkernel(ABC):
    """The instructions that a convolution repeats. Their top rate is its ceiling in a profile."""

    name: str  # in the summary
    macs: int  # in one lane of one step
    element: Type = I8  # of the gathered input
    lane: Type = I32  # a filter's share of a vector of weights
    accumulator: Type = I32
    spare_registers = 8  # that a step needs beside the accumulators

    def __init__(self, target: Target) -> None:
        self.target = target
        self.vector = self.lane * (target.isa.vector_bytes // self.lane.size)
        self.sum_type = self.accumulator * (self.vector.size // self.accumulator.size)
        self.accumulators = max(target.isa.registers - self.spare_registers, 4)

    def unrolled(self, steps: int) -> int:
        """How many of so many steps a pass of a loop may take."""
        return steps if self.target.isa.unrolls else 1

    def load_input(self, address: Value) -> Value:
        return address.load(self.lane).broadcast(self.vector.lanes)

    @abstractmethod
    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        """Multiplies the same input, in every lane, by one entry of each lane's filter."""


class RegisterTile:
    """The accumulators of a few pixels, and the broadcast loop that adds to them.

    Within a step, one operand stays in registers while the other is loaded piece by piece. That is
    the weights, unless it `holds_inputs`. With `pins_weights`, LLVM may not move their loads.
    """

    def __init__(
        self,
        microkernel: Microkernel,
        pixels: int,
        initial: Sequence[Value],
        holds_inputs: bool = False,
        pins_weights: bool = False,
    ) -> None:
        self.rows = [[Variable(sums) for sums in initial] for _ in range(pixels)]
        self._microkernel, self._columns = microkernel, range(len(initial))
        self._holds_inputs, self._pins_weights = holds_inputs, pins_weights

    def multiply(
        self,
        inputs: Sequence[Origin],
        offsets: Sequence[int],
        weights: Value,
        pitch: int,
        mask: Callable[[int], Value] | None = None,
    ) -> None:
        """Unrolls a step for each offset from the pixels' inputs.

        The weights of neighbouring steps are `pitch` bytes apart. `mask` gives the address of a
        step's mask, which clears the bits of input that must not count.
        """
        micro, vector = self._microkernel, self._microkernel.vector
        for step, offset in enumerate(offsets):
            # These are generators: each load is written where its value is first used.
            xs = (micro.load_input(start + (right + offset)) for start, right in inputs)
            if mask is not None:
                xs = (x & micro.load_input(mask(step)) for x in list(xs))
            places = (weights + step * pitch + column * vector.size for column in self._columns)
            ws = (place.load(vector, self._pins_weights) for place in places)
            if self._holds_inputs:
                held = list(enumerate(xs))
                cells = ((row, x, column, w) for column, w in enumerate(ws) for row, x in held)
            else:
                held = list(enumerate(ws))
                cells = ((row, x, column, w) for row, x in enumerate(xs) for column, w in held)
            for row, x, column, w in cells:
                total = self.rows[row][column]
                total.set(micro.step(total.get(), x, w))


class NibbleLookup(Microkernel):
    """Four bits of two pixels by a filter in each byte. `lookup.py` explains it, and packs it."""

    name = "lookup"
    digit_bits, macs = 4, 8
    table = I8 * 16
    lane = accumulator = I8
    spare_registers = 12

    def load_input(self, address: Value) -> Value:
        return address.load(self.table)

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        """For the probe. It subtracts, since LLVM would reorder adds until registers ran out."""
        return accumulator - self.target.look_up(x, w)


class SextetLookup(NibbleLookup):
    """The same with six bits, for AVX-512 VBMI."""

    name = "6-bit lookup"
    digit_bits, macs = 6, 12
    table = I8 * 64


class FewBitLookup(NibbleLookup):
    """A few channels of one pixel by a filter in each byte. `few_bits.py` explains it."""

    weight_bits: int

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.digit_bits = 6 if target.can_look_up_64_bytes else 4
        self.table = I8 * 2**self.digit_bits
        self.macs = self.digit_bits // self.weight_bits
        self.name = f"{self.macs}-weight lookup"


class OneBitLookup(FewBitLookup):
    weight_bits = 1


class TwoBitLookup(FewBitLookup):
    weight_bits = 2


class RawSumMicrokernel(Microkernel):
    """For binary weights. Its totals give the raw sums that `plan/raw_sums.py` defines."""

    total: Type = I32  # what accumulators are flushed into
    flush_interval = 160  # steps. By default, few enough for the weights to stay in cache
    most_unrolled = 12  # steps
    needs_mask = False  # whether what follows a run in the patch would be counted

    @abstractmethod
    def pack(self, conv: Convolution, planar: bool) -> Array:
        """The weights as (filters, steps), each as wide as a lane. The patch may be `planar`."""

    def widen(self, accumulator: Value) -> Value:
        """To the type of a total."""
        return accumulator

    def raw(self, total: Value) -> Value:
        """The raw sums, less `raw_offsets`."""
        return total

    def raw_offsets(self, conv: Convolution) -> Array:
        return np.zeros(conv.weights.shape[0], np.int64)


class BinaryPopcount32(RawSumMicrokernel):
    """Counts the bits that differ, 32 at a time."""

    name = "popcount"
    macs = 32
    most_unrolled = 5
    needs_mask = True

    def pack(self, conv: Convolution, planar: bool) -> Array:
        return as_words(run_bytes(conv))

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + (x ^ w).view(accumulator.type).apply("ctpop")

    def raw(self, total: Value) -> Value:
        return 0 - total

    def raw_offsets(self, conv: Convolution) -> Array:
        return positive_counts(conv)


class BinaryPopcount8(BinaryPopcount32):
    """The same in bytes, which are widened only when they might overflow."""

    accumulator = I8
    flush_interval = 255 // 8

    def widen(self, accumulator: Value) -> Value:
        ones = accumulator.code.value(1, accumulator.type)
        return self.target.add_short_pairs(self.target.multiply_byte_pairs(accumulator, ones))


class PixelPairs(RawSumMicrokernel):
    """Adds and subtracts uint8 pixels, two into each 16-bit half of a lane."""

    name = "uint8"
    macs = 4
    accumulator = I16
    flush_interval = (2**15 - 1) // (2 * 255)

    def pack(self, conv: Convolution, planar: bool) -> Array:
        values = conv.weights.values()
        return as_words(values.reshape(*values.shape[:2], -1))

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + self.target.multiply_byte_pairs(x.as_lanes(I8), w.as_lanes(I8))

    def widen(self, accumulator: Value) -> Value:
        return self.target.add_short_pairs(accumulator)


class PixelDot(PixelPairs):
    """The same with VNNI, four pixels into a lane."""

    name = "uint8 dot"
    accumulator = I32
    flush_interval = RawSumMicrokernel.flush_interval

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return self.target.dot_product(accumulator, x, w)

    def widen(self, accumulator: Value) -> Value:
        return accumulator


class FloatBinaryFma(RawSumMicrokernel):
    """A product with +-1 is exact, so a fused multiply-add rounds as a plain sum does."""

    name = "float32"
    macs = 1
    element = accumulator = total = F32
    spare_registers = 4

    def pack(self, conv: Convolution, planar: bool) -> Array:
        values = conv.weights.values()
        ordered = values.transpose(0, 3, 1, 2) if planar else values
        return ordered.reshape(len(values), -1).astype(np.float32)

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return x.as_lanes(F32).multiply_add(w.as_lanes(F32), accumulator)


class ColourLookup(RawSumMicrokernel):
    """For a first layer on three channels: a step multiplies a whole pixel, not one value.

    A tap's three weights have only eight combinations. So each pixel becomes a table,

        entry    0       1       2       3       4       5       6       7
               -r-g-b  +r-g-b  -r+g-b  +r+g-b  -r-g+b  +r-g+b  -r+g+b  +r+g+b

    and a filter's tap is an index into it. A permute and an add do three multiply-adds a lane.
    """

    macs = COLOURS
    table: Type

    def pack(self, conv: Convolution, planar: bool) -> Array:
        return conv.weights.tap_bytes().reshape(conv.weights.shape[0], -1).astype(self.lane.dtype)

    def load_input(self, address: Value) -> Value:
        return address.load(self.table)

    @abstractmethod
    def make_table(self, pixel: Value, apart: int) -> Value:
        """For the pixel at this address, whose colours are so many bytes apart."""


class PixelLookup(ColourLookup):
    name = "uint8 lookup"
    lane = accumulator = I16
    table = I16 * _COLOUR_ENTRIES
    spare_registers = 12  # a shuffle can take its weights from memory, so one pixel is enough
    flush_interval = (2**15 - 1) // (COLOURS * _MIDDLE)

    def pack(self, conv: Convolution, planar: bool) -> Array:
        """An entry of the table is two bytes, so it takes two indices."""
        first_byte = super().pack(conv, planar) * 2
        both: Array = first_byte + (first_byte + 1) * 256
        return both

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + self.target.look_up(x.as_lanes(I8), w.as_lanes(I8)).as_lanes(I16)

    def widen(self, accumulator: Value) -> Value:
        return accumulator.to(I32)

    def raw_offsets(self, conv: Convolution) -> Array:
        offsets: Array = _MIDDLE * (2 * positive_counts(conv) - conv.fan_in)
        return offsets

    def make_table(self, pixel: Value, apart: int) -> Value:
        def pair(index: int, first: list[int], second: list[int]) -> Value:
            x = pixel.item(index, I16).broadcast(_COLOUR_ENTRIES).as_lanes(I8)
            signs = x.code.vector(I8, np.column_stack([first, second]).flat)
            return self.target.multiply_byte_pairs(x, signs)

        red, green, blue = _COLOUR_SIGNS
        sums = pair(0, red, green) + pair(1, blue, [0] * _COLOUR_ENTRIES)
        return sums - sums.code.vector(I16, _MIDDLE * np.sum(_COLOUR_SIGNS, axis=0))


class FloatLookup(ColourLookup):
    name = "float32 lookup"
    element = accumulator = total = F32
    table = F32 * _COLOUR_ENTRIES

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + self.target.look_up_floats(x, w)

    def make_table(self, pixel: Value, apart: int) -> Value:
        xs = [(pixel + i * apart).load(F32).broadcast(_COLOUR_ENTRIES) for i in range(COLOURS)]
        signs = [pixel.code.vector(I32, row).to(F32) for row in _COLOUR_SIGNS]
        return xs[2].multiply_add(signs[2], xs[1].multiply_add(signs[1], xs[0] * signs[0]))


class DirectMicrokernel(Microkernel):
    """For float32 or int8 weights. A lane is one filter's 32-bit sum, which is never flushed."""

    spare_registers = 4
    temporaries = 0  # registers that a step needs beside its input and weights
    is_depthwise = False
    subtracts = False  # LLVM would reorder plain integer adds until registers ran out

    def load_input(self, address: Value) -> Value:
        return address.load(self.lane, volatile=True).broadcast(self.vector.lanes)

    def shift(self, zero: int) -> int:
        """What is subtracted from each value of input as it is gathered."""
        return zero

    def as_elements(self, values: Value) -> Value:
        """Floats or bytes of input, as the patch holds them."""
        return values.to(self.element, signed=False)

    def pack(self, runs: Array) -> Array:
        """From weights as (filters, runs, values) to (filters, steps). A run ends in zeros."""
        filled = np.ascontiguousarray(pad_last(runs, self.macs), self.element.dtype)
        return (-filled if self.subtracts else filled).view(self.lane.dtype).reshape(len(runs), -1)


class FloatFma(DirectMicrokernel):
    name = "float32"
    macs = 1
    element = lane = accumulator = F32

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return x.multiply_add(w, accumulator)


class DepthwiseFma(FloatFma):
    """A lane is one channel, of input and of output alike."""

    name = "depthwise"
    is_depthwise = True

    def load_input(self, address: Value) -> Value:
        return address.load(self.vector)


class DepthwiseByteFma(DepthwiseFma):
    """Int8 as floats. They are converted in registers, which keeps the patch small."""

    element = I8

    def shift(self, zero: int) -> int:
        return 0

    def pack(self, runs: Array) -> Array:
        return runs.astype(np.float32).reshape(len(runs), -1)


class Bf16Pairs(DirectMicrokernel):
    """Input and weights are rounded to bfloat16, and summed as float32."""

    name = "bf16"
    macs = 2
    element = I16
    accumulator = F32

    def as_elements(self, values: Value) -> Value:
        return self.target.to_bf16(values)

    def pack(self, runs: Array) -> Array:
        return super().pack(bf16_bits(runs))

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return self.target.multiply_bf16_pairs(accumulator, x, w)


class Int8Dot(DirectMicrokernel):
    """VNNI, whose input is unsigned; or Arm's dot product, whose input is signed."""

    name = "int8 dot"
    macs = 4

    def shift(self, zero: int) -> int:
        return 128 if self.target.has_signed_dot_product else 0

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return self.target.dot_product(accumulator, x, w)


class Int8Pairs(DirectMicrokernel):
    """Bytes are widened to 16 bits first: x86's byte multiply saturates its sums of two."""

    name = "int8 pairs"
    macs = 2
    element = I16
    temporaries = 1
    subtracts = True

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator - self.target.multiply_short_pairs(x, w)


class Int16Dot(DirectMicrokernel):
    """VNNI on 16-bit numbers, which Winograd's transforms make of bytes."""

    name = "int16 dot"
    macs = 2
    element = I16

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return self.target.short_dot_product(accumulator, x, w)


def run_taps(window: Window) -> int:
    """The taps in a *run*: a part of the window that is contiguous in memory."""
    return window.size[1] if window.dilation[1] == 1 else 1


def run_bytes(conv: Convolution) -> Array:
    """Packed binary weights as (filters, runs, bytes)."""
    taps = conv.weights.tap_bytes()
    return taps.reshape(len(taps), -1, run_taps(conv.window) * taps.shape[-1])


def as_words(runs: Array) -> Array:
    """From (filters, runs, bytes) to (filters, steps) of four bytes. A run ends in zeros."""
    return np.ascontiguousarray(pad_last(runs, 4)).view(np.int32).reshape(len(runs), -1)


def bf16_bits(floats: Array) -> Array:
    """As `Target.to_bf16`."""
    bits = floats.view(np.int32)
    rounded = np.where(np.isnan(floats), -1, bits + 0x7FFF + (bits >> 16 & 1))
    return (rounded >> 16).astype(np.int16)


def write_probe(micro: Microkernel) -> tuple[Function, int]:
    """`probe(data, repeats)` runs steps alone, on PROBE_BYTES. Also gives the MACs in a repeat."""
    vectors, steps, size = 4, 8, micro.vector.size
    pixels = min(micro.accumulators // vectors, vectors)
    pitch = (pixels + vectors) * size  # a step's inputs, then its weights
    code = Function(POINTER, I64)
    data, repeats = code.parameters
    tile = RegisterTile(micro, pixels, [code.value(0, micro.sum_type)] * vectors, holds_inputs=True)
    with code.loop(0, repeats) as number:
        # Addresses change from one repeat to the next, so that the compiler can hoist nothing.
        start = data + number % 2 * (PROBE_BYTES // 2)
        inputs = [(start, pixel * size) for pixel in range(pixels)]
        tile.multiply(inputs, range(0, steps * pitch, pitch), start + pixels * size, pitch)
    with code.when(repeats < 0):  # never, but the compiler must not drop the sums
        for index, total in enumerate(total for row in tile.rows for total in row):
            data.set_item(index, total.get())
    return code, steps * pixels * vectors * micro.vector.lanes * micro.macs
