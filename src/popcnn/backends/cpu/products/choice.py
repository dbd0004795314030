"""Which inner loop a stage gets."""

from __future__ import annotations

from popcnn.backends.cpu.products.arithmetic import (
    Arithmetic,
    BytePopcount,
    FloatSums,
    PixelSums,
    WordPopcount,
)
from popcnn.backends.cpu.products.base import Multiplier
from popcnn.backends.cpu.products.broadcast import BroadcastMultiplier
from popcnn.backends.cpu.products.lookup import LookupMultiplier
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.target import Target
from popcnn.graph.tensor import Kind
from popcnn.plan.stage import Stage


def choose_multiplier(
    scope: Scope, stage: Stage, source: Place, images: int, use_lookup: bool
) -> Multiplier:
    assert stage.product is not None
    precision = stage.product.precision
    if use_lookup and precision is Kind.BITS and stage.domain.extent != (1, 1):
        return LookupMultiplier(scope, stage, source)
    return BroadcastMultiplier(scope, stage, source, images, _arithmetic(scope.target, precision))


def _arithmetic(target: Target, precision: Kind) -> Arithmetic:
    if precision is Kind.BITS:
        return WordPopcount(target) if target.counts_words else BytePopcount(target)
    return PixelSums(target) if precision is Kind.PIXELS else FloatSums(target)
