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
from popcnn.graph.tensor import Kind, TensorType
from popcnn.plan.products import NumberProduct, SignProduct
from popcnn.plan.stage import Stage

# A pixel's table of colours must be looked up about this often to repay making it.
_USES_OF_A_TABLE = 96
_USES_TO_BEAT_VPOPCNT = 256  # likewise, for a table of nibbles


def number_multiplier(
    scope: Scope,
    stage: Stage,
    product: NumberProduct,
    source: Place,
    images: int,
    epilogue: Epilogue | None,
) -> NumberMultiplier:
    target = scope.target
    if product.is_depthwise and stage.domain.bound <= LARGEST_EXACT_SUM:
        return DepthwiseMultiplier(scope, stage, source, images, ChannelProducts(target), epilogue)
    loop: NumberLoop = FloatProducts(target)
    if product.precision is Kind.BYTES:
        loop = ByteQuads(target) if idioms.has_byte_quads(target) else ShortPairs(target)
    return NumberMultiplier(scope, stage, source, images, loop, epilogue)


def sign_multiplier(
    scope: Scope,
    stage: Stage,
    product: SignProduct,
    source: Place,
    images: int,
) -> SignMultiplier:
    if product.precision is Kind.BITS and prefers_lookup(scope.target, product, stage.domain):
        return LookupMultiplier(scope, stage, source)
    arithmetic = _arithmetic(scope.target, product, stage.domain)
    return BroadcastMultiplier(scope, stage, source, images, arithmetic)


def prefers_lookup(target: Target, product: SignProduct, sums: TensorType) -> bool:
    """Over popcount, for a product of bits."""
    if sums.extent == (1, 1) or not (target.isa.has_lookup and idioms.can_look_up(target)):
        return False
    if not (target.counts_words and target.is_native):
        return True  # popcount is then made of lookups itself
    if target.cpu.startswith("znver"):
        return False  # four vector pipes run popcount faster than loads can feed lookup
    fills_a_vector = sums.channels >= target.isa.vector_bytes
    return fills_a_vector and _table_uses(product, sums) >= _USES_TO_BEAT_VPOPCNT


def _table_uses(product: SignProduct, sums: TensorType) -> float:
    """How many filter taps meet each input pixel."""
    return product.window.taps / math.prod(product.window.stride) * sums.channels


def _arithmetic(target: Target, product: SignProduct, sums: TensorType) -> Arithmetic:
    if product.precision is Kind.BITS:
        return WordPopcount(target) if target.counts_words else BytePopcount(target)
    tables_pay = (
        product.source_type.channels == COLOURS
        and sums.extent != (1, 1)
        and _table_uses(product, sums) >= _USES_OF_A_TABLE
        and target.isa.name != "generic"
    )
    if product.precision is Kind.PIXELS:
        return (PixelLookup if tables_pay and idioms.can_look_up(target) else PixelSums)(target)
    return (FloatLookup if tables_pay and idioms.can_look_up_floats(target) else FloatSums)(target)
