"""The one table from (input format, weight format, shape, target) to a microkernel.

A convolution gets the first row that can run it. The plan widens its input where the row's format
asks for that, so binary weights that no binary row takes run on the int8 or float32 rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from popcnn.backends.cpu.kernels import amx, columns, dsp
from popcnn.backends.cpu.kernels import microkernels as micro
from popcnn.backends.cpu.kernels.binary import BroadcastConv, ColourConv
from popcnn.backends.cpu.kernels.convolution import CpuKernel
from popcnn.backends.cpu.kernels.direct import DepthwiseConv, DirectConv
from popcnn.backends.cpu.kernels.few_bits import FewBitConv, Steps
from popcnn.backends.cpu.kernels.lookup import NibbleConv, SextetConv
from popcnn.backends.cpu.kernels.scope import Access
from popcnn.backends.cpu.kernels.stage import StageWriter
from popcnn.backends.cpu.kernels.winograd import WinogradConv, best_transform, steps_by_method
from popcnn.backends.cpu.memory import WORD
from popcnn.backends.cpu.target import CORTEX_M4, Target
from popcnn.backends.rounding import round_up
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, UINT8, Array
from popcnn.plan.convolutions import Convolution

# A pixel's table of colours must be looked up about this often to repay making it.
_USES_OF_A_TABLE = 96
_USES_TO_BEAT_VPOPCNT = 256  # likewise, for a table of nibbles
# For tables of six bits: the taps that meet each input pixel, those that can be unrolled, and
# the filters that fill enough of a vector.
_LEAST_WIDE_TAPS, _MOST_WIDE_TAPS, _LEAST_WIDE_FILTERS = 4, 25, 49
_LOW_BITS = 8
_LOAD_COST = 10  # in vector instructions, to bring a vector of weights into the first cache
# What AMX must beat: roughly the MACs a cycle of the vector kernels, on Intel's two vector ports.
_SEXTET_RATE, _POPCOUNT_RATE, _BYTE_RATE, _FLOAT_RATE = 512, 340, 128, 32

# The pairs of input and weight formats, with what the plan and the schedule must know of them.
_BINARY = partial(CpuKernel, BINARY, BINARY, sums_once=True, macs_per_nanosecond=512)
_PIXELS_BY_BINARY = partial(
    CpuKernel, UINT8, BINARY, takes_pixels=True, sums_once=True, macs_per_nanosecond=128
)
_FLOAT_BY_BINARY = partial(CpuKernel, FLOAT32, BINARY, sums_once=True)
_INT8 = partial(CpuKernel, UINT8, INT8, macs_per_nanosecond=64)
_GATHERED_FLOAT = partial(CpuKernel, FLOAT32, FLOAT32, takes_pixels=True, macs_per_nanosecond=64)
_FLOAT = partial(CpuKernel, FLOAT32, FLOAT32, takes_pixels=True, reads_in_place=True)
_FEW_BITS = partial(_INT8, is_few_bit=True, macs_per_nanosecond=256)
_INT8_TILES = partial(_INT8, macs_per_nanosecond=512)
_BF16_TILES = partial(_GATHERED_FLOAT, macs_per_nanosecond=256)


class Row(NamedTuple):
    formats: Callable[..., CpuKernel]
    microkernel: type[micro.Microkernel]
    writer: Callable[[Access], StageWriter]  # of the loops around the microkernel
    accepts: Callable[[Target, Convolution], bool] = lambda target, conv: True


def kernels_for(target: Target) -> list[CpuKernel]:
    """The table, as `make_plan` takes it."""
    table = _cortex_m4_rows() if target.isa == CORTEX_M4 else TABLE
    return [
        formats(partial(accepts, target), microkernel=microkernel(target), writer=writer)
        for formats, microkernel, writer, accepts in table
    ]


def _groups_align(target: Target, conv: Convolution) -> bool:
    """A group's bits must start at a byte, and its filters at a word of the epilogue."""
    filters, *_, channels = conv.weights.shape
    return conv.groups == 1 or (channels % 8 == 0 and filters // conv.groups % WORD == 0)


def _counts_words(target: Target, conv: Convolution) -> bool:
    return target.counts_words and _groups_align(target, conv)


def _wide_tables_pay(target: Target, conv: Convolution) -> bool:
    window, filters = conv.window, conv.weights.shape[0] // conv.groups
    return (
        target.can_look_up_64_bytes
        and _groups_align(target, conv)
        and not _is_one_pixel(conv)
        and _LEAST_WIDE_TAPS * math.prod(window.stride) <= window.taps <= _MOST_WIDE_TAPS
        and filters >= _LEAST_WIDE_FILTERS
    )


def _lookup_beats_popcount(target: Target, conv: Convolution) -> bool:
    can_run = target.isa.has_lookup and target.can_look_up and _groups_align(target, conv)
    if not can_run or _is_one_pixel(conv):
        return False
    if not (target.counts_words and target.is_native):
        return True  # popcount is then made of lookups itself
    if target.cpu.startswith("znver"):
        return False  # four vector pipes run popcount faster than loads can feed lookup
    fills_a_vector = conv.weights.shape[0] >= target.isa.vector_bytes
    return fills_a_vector and _table_uses(conv) >= _USES_TO_BEAT_VPOPCNT


def _pixel_tables_pay(target: Target, conv: Convolution) -> bool:
    dot_is_faster = target.has_vnni and target.isa.vector_bytes == 64
    return target.can_look_up and not dot_is_faster and _colour_tables_pay(target, conv)


def _has_pixel_dot_product(target: Target, conv: Convolution) -> bool:
    return target.has_vnni and conv.is_plain


def _float_tables_pay(target: Target, conv: Convolution) -> bool:
    return target.can_look_up_floats and _colour_tables_pay(target, conv)


def _colour_tables_pay(target: Target, conv: Convolution) -> bool:
    return (
        conv.is_plain
        and conv.source_type.channels == micro.COLOURS
        and not _is_one_pixel(conv)
        and _table_uses(conv) >= _USES_OF_A_TABLE
        and target.isa.name != "generic"
    )


def _table_uses(conv: Convolution) -> float:
    """How many filter taps meet each input pixel."""
    return conv.window.taps / math.prod(conv.window.stride) * conv.weights.shape[0]


def _is_one_pixel(conv: Convolution) -> bool:
    return conv.window.output_extent(conv.source_type.extent) == (1, 1)


def _is_binary_depthwise(target: Target, conv: Convolution) -> bool:
    """Its sums are made of floats either way, and floats need no conversion from bytes."""
    is_binary = conv.source_type.format == conv.weights.format == BINARY
    return conv.is_depthwise and is_binary and not conv.pad_value


def _is_exact_depthwise(target: Target, conv: Convolution) -> bool:
    """Whether float32 holds every sum of a depthwise int8 convolution."""
    return conv.is_depthwise and conv.largest_sum <= EXACT_IN_FLOAT32


def _sum_tables_pay(kind: type[micro.FewBitLookup], target: Target, conv: Convolution) -> bool:
    if not (
        conv.is_few_bit and conv.weights.format.bits == kind.weight_bits and target.can_look_up
    ):
        return False
    lookup = kind(target)
    steps = Steps(conv, lookup)
    weights = steps.taps * steps.tables * round_up(conv.weights.shape[0], lookup.vector.lanes)
    cost = steps.instructions() + weights / lookup.vector.size * _LOAD_COST
    return steps.are_possible and cost < _int8_instructions(target, conv)


def _int8_instructions(target: Target, conv: Convolution) -> float:
    """Roughly, for one image."""
    direct = micro.Int8Dot if target.has_dot_product else micro.Int8Pairs
    pairs = micro.Int16Dot if target.has_vnni else micro.Int8Pairs
    # Without a dot product a step is two instructions, and Zen multiplies on half of its pipes.
    step = 2 if target.cpu.startswith("znver") or not target.has_dot_product else 1
    steps = min(steps_by_method(conv, pairs(target), direct.macs).values())
    return step * steps + conv.weights.size / target.isa.vector_bytes * _LOAD_COST


def _winograd_beats_dot_product(target: Target, conv: Convolution) -> bool:
    return target.has_vnni and bool(
        best_transform(conv, micro.Int16Dot(target), micro.Int8Dot.macs)
    )


def _winograd_beats_pairs(target: Target, conv: Convolution) -> bool:
    return bool(best_transform(conv, micro.Int8Pairs(target), micro.Int8Pairs.macs))


def _float_winograd_pays(target: Target, conv: Convolution) -> bool:
    direct = micro.Bf16Pairs if _bf16_pays(target, conv) else micro.FloatFma
    pays = best_transform(conv, micro.FloatFma(target), direct.macs) is not None
    return pays and not all(map(_is_low_bit, conv.filters))


def _is_low_bit(filter: Array) -> bool:
    """Whether it is small whole numbers times a power of two. Its direct sums can then be exact."""
    levels = np.ldexp(filter, _LOW_BITS - np.frexp(abs(filter).max())[1])
    return bool((levels == np.rint(levels)).all())


def _bf16_pays(target: Target, conv: Convolution) -> bool:
    return target.uses_bf16 and conv.weights.shape[3] > 1


def _bit_tiles_pay(target: Target, conv: Convolution) -> bool:
    rate = _SEXTET_RATE if _wide_tables_pay(target, conv) else _POPCOUNT_RATE
    return target.isa.has_tiles and _groups_align(target, conv) and amx.is_faster(conv, rate)


def _pixel_tiles_pay(target: Target, conv: Convolution) -> bool:
    return conv.is_plain and _int8_tiles_pay(target, conv)


def _int8_tiles_pay(target: Target, conv: Convolution) -> bool:
    return target.isa.has_tiles and amx.is_faster(conv, _BYTE_RATE)


def _bf16_tiles_pay(target: Target, conv: Convolution) -> bool:
    return target.isa.has_tiles and target.uses_bf16 and amx.is_faster(conv, _FLOAT_RATE)


TABLE = (
    Row(_BINARY, amx.BinaryTiles, amx.AmxBitConv, _bit_tiles_pay),
    Row(_BINARY, micro.SextetLookup, SextetConv, _wide_tables_pay),
    Row(_BINARY, micro.NibbleLookup, NibbleConv, _lookup_beats_popcount),
    Row(_BINARY, micro.BinaryPopcount32, BroadcastConv, _counts_words),
    Row(_BINARY, micro.BinaryPopcount8, BroadcastConv, _groups_align),
    Row(_PIXELS_BY_BINARY, amx.PixelTiles, amx.AmxPixelConv, _pixel_tiles_pay),
    Row(_PIXELS_BY_BINARY, micro.PixelLookup, ColourConv, _pixel_tables_pay),
    Row(_PIXELS_BY_BINARY, micro.PixelDot, BroadcastConv, _has_pixel_dot_product),
    Row(_PIXELS_BY_BINARY, micro.PixelPairs, BroadcastConv, lambda _, conv: conv.is_plain),
    Row(_FLOAT_BY_BINARY, micro.FloatLookup, ColourConv, _float_tables_pay),
    Row(_FLOAT_BY_BINARY, micro.FloatBinaryFma, BroadcastConv, lambda _, conv: conv.is_plain),
    Row(_FLOAT, micro.DepthwiseFma, DepthwiseConv, _is_binary_depthwise),
    Row(_INT8, micro.DepthwiseByteFma, DepthwiseConv, _is_exact_depthwise),
    Row(_INT8_TILES, amx.Int8Tiles, amx.AmxConv, _int8_tiles_pay),
    Row(_FEW_BITS, micro.OneBitLookup, FewBitConv, partial(_sum_tables_pay, micro.OneBitLookup)),
    Row(_FEW_BITS, micro.TwoBitLookup, FewBitConv, partial(_sum_tables_pay, micro.TwoBitLookup)),
    Row(_INT8, micro.Int16Dot, WinogradConv, _winograd_beats_dot_product),
    Row(_INT8, micro.Int8Dot, DirectConv, lambda target, _: target.has_dot_product),
    Row(_INT8, micro.Int8Pairs, WinogradConv, _winograd_beats_pairs),
    Row(_INT8, micro.Int8Pairs, DirectConv),
    Row(_FLOAT, micro.DepthwiseFma, DepthwiseConv, lambda _, conv: conv.is_depthwise),
    Row(_BF16_TILES, amx.Bf16Tiles, amx.AmxConv, _bf16_tiles_pay),
    Row(_GATHERED_FLOAT, micro.FloatFma, WinogradConv, _float_winograd_pays),
    Row(_GATHERED_FLOAT, micro.Bf16Pairs, DirectConv, _bf16_pays),
    Row(_FLOAT, micro.FloatFma, DirectConv),
)


def _cortex_m4_rows() -> Iterator[Row]:
    """They keep integer weights at their own width, whatever the input."""
    kernel = partial(CpuKernel, sums_once=True, leaves_large_pools=True)  # to save memory
    bits, levels = partial(kernel, BINARY, BINARY), partial(kernel, UINT8, INT8)
    pixels = partial(kernel, UINT8, BINARY, takes_pixels=True)
    yield Row(bits, dsp.CarrySave, columns.BitColumnConv, lambda _, conv: conv.groups == 1)
    yield Row(pixels, dsp.DualMultiply, columns.PixelColumnConv, lambda _, conv: conv.groups == 1)
    yield Row(levels, dsp.HalfMultiply, columns.DepthwiseLineConv, lambda _, x: x.is_depthwise)
    yield Row(levels, dsp.DualMultiply, columns.ByteColumnConv)
    for weights in (BINARY, INT8, FLOAT32):
        floats = partial(kernel, FLOAT32, weights, takes_pixels=True)
        yield Row(floats, dsp.ScalarFloat, columns.DepthwiseLineConv, lambda _, x: x.is_depthwise)
        yield Row(floats, dsp.ScalarFloat, columns.FloatColumnConv)
