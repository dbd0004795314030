"""Which inner loop a stage gets."""

from __future__ import annotations

import math

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.epilogue import Epilogue
from popcnn.backends.cpu.products.arithmetic import (
    Arithmetic,
    BytePopcount,
    FloatSums,
    PixelSums,
    WordPopcount,
)
from popcnn.backends.cpu.products.base import SignMultiplier
from popcnn.backends.cpu.products.broadcast import BroadcastMultiplier
from popcnn.backends.cpu.products.colours import COLOURS, FloatLookup, PixelLookup
from popcnn.backends.cpu.products.depthwise import (
    LARGEST_EXACT_SUM,
    ChannelProducts,
    DepthwiseMultiplier,
)
from popcnn.backends.cpu.products.groups import runs_binary
from popcnn.backends.cpu.products.lookup import LookupMultiplier
from popcnn.backends.cpu.products.number_loops import (
    ByteQuads,
    FloatProducts,
    NumberLoop,
    ShortPairs,
)
from popcnn.backends.cpu.products.numbers import NumberMultiplier
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.target import Target
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, UINT8, TensorType
from popcnn.plan.convolutions import Convolution, Kernel
from popcnn.plan.stage import Stage

# A pixel's table of colours must be looked up about this often to repay making it.
_USES_OF_A_TABLE = 96
_USES_TO_BEAT_VPOPCNT = 256  # likewise, for a table of nibbles

KERNELS = (
    Kernel(BINARY, BINARY, runs_binary, sums_once=True),
    Kernel(UINT8, BINARY, lambda conv: conv.is_plain, takes_pixels=True, sums_once=True),
    Kernel(FLOAT32, BINARY, lambda conv: conv.is_plain, sums_once=True),
    Kernel(UINT8, INT8),
    Kernel(FLOAT32, FLOAT32, takes_pixels=True),
)


def number_multiplier(
    scope: Scope,
    stage: Stage,
    conv: Convolution,
    source: Place,
    images: int,
    epilogue: Epilogue | None,
) -> NumberMultiplier:
    target = scope.target
    if conv.is_depthwise and stage.domain.bound <= LARGEST_EXACT_SUM:
        return DepthwiseMultiplier(scope, stage, source, images, ChannelProducts(target), epilogue)
    loop: NumberLoop = FloatProducts(target)
    if conv.kernel.input == UINT8:
        loop = ByteQuads(target) if idioms.has_byte_quads(target) else ShortPairs(target)
    return NumberMultiplier(scope, stage, source, images, loop, epilogue)


def sign_multiplier(
    scope: Scope,
    stage: Stage,
    conv: Convolution,
    source: Place,
    images: int,
) -> SignMultiplier:
    if conv.kernel.input == BINARY and prefers_lookup(scope.target, conv, stage.domain):
        return LookupMultiplier(scope, stage, source)
    arithmetic = _arithmetic(scope.target, conv, stage.domain)
    return BroadcastMultiplier(scope, stage, source, images, arithmetic)


def prefers_lookup(target: Target, conv: Convolution, sums: TensorType) -> bool:
    """Over popcount, for a product of bits."""
    if sums.extent == (1, 1) or not (target.isa.has_lookup and idioms.can_look_up(target)):
        return False
    if not (target.counts_words and target.is_native):
        return True  # popcount is then made of lookups itself
    if target.cpu.startswith("znver"):
        return False  # four vector pipes run popcount faster than loads can feed lookup
    fills_a_vector = sums.channels >= target.isa.vector_bytes
    return fills_a_vector and _table_uses(conv, sums) >= _USES_TO_BEAT_VPOPCNT


def _table_uses(conv: Convolution, sums: TensorType) -> float:
    """How many filter taps meet each input pixel."""
    return conv.window.taps / math.prod(conv.window.stride) * sums.channels


def _arithmetic(target: Target, conv: Convolution, sums: TensorType) -> Arithmetic:
    if conv.kernel.input == BINARY:
        return WordPopcount(target) if target.counts_words else BytePopcount(target)
    tables_pay = (
        conv.source_type.channels == COLOURS
        and sums.extent != (1, 1)
        and _table_uses(conv, sums) >= _USES_OF_A_TABLE
        and target.isa.name != "generic"
    )
    if conv.kernel.input == UINT8:
        return (PixelLookup if tables_pay and idioms.can_look_up(target) else PixelSums)(target)
    return (FloatLookup if tables_pay and idioms.can_look_up_floats(target) else FloatSums)(target)
