"""Which inner loop a stage gets."""

from __future__ import annotations

import math
from collections.abc import Callable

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

LookupRule = Callable[[int], bool]  # for a binary convolution with so many filters

# A pixel's table of colours must be looked up about this often to repay making it.
_USES_OF_A_TABLE = 96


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
    use_lookup: LookupRule,
) -> SignMultiplier:
    if (
        product.precision is Kind.BITS
        and stage.domain.extent != (1, 1)
        and use_lookup(stage.domain.channels)
    ):
        return LookupMultiplier(scope, stage, source)
    arithmetic = _arithmetic(scope.target, product, stage.domain)
    return BroadcastMultiplier(scope, stage, source, images, arithmetic)


def _arithmetic(target: Target, product: SignProduct, sums: TensorType) -> Arithmetic:
    if product.precision is Kind.BITS:
        return WordPopcount(target) if target.counts_words else BytePopcount(target)
    overlap = product.window.taps / math.prod(product.window.stride)
    tables_pay = (
        product.source_type.channels == COLOURS
        and sums.extent != (1, 1)
        and overlap * sums.channels >= _USES_OF_A_TABLE
        and target.isa.name != "generic"
    )
    if product.precision is Kind.PIXELS:
        return (PixelLookup if tables_pay and idioms.can_look_up(target) else PixelSums)(target)
    return (FloatLookup if tables_pay and idioms.can_look_up_floats(target) else FloatSums)(target)
