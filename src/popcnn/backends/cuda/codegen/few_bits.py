"""Convolutions whose inputs and weights have a few bits, as bit planes on the binary kernels.

A level is the sum of `2**i * a[i]`, and a weight is `low + step * (the sum of 2**j * w[j])`. So

    raw = step * (the sum of 2**(i + j) * popcount(a[i] & w[j])) + low * (the sum of the levels)

The weights' planes are more columns of a tile, and the filter of ones gives the last term. On
wgmma, the input's planes pass through the same accumulators, which are doubled between two planes.
In a warp's tile they are more rows. Padding is level 0, as it is for uint8 (plan/raw_sums.py).
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from popcnn.backends.cuda.codegen import binary
from popcnn.backends.cuda.codegen.layouts import Haloed
from popcnn.backends.cuda.codegen.source import Formula
from popcnn.backends.cuda.codegen.target import MEMORY_BYTES_PER_CYCLE, Path, Target
from popcnn.backends.cuda.codegen.tiles import WIDEST_TILE
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import BINARY, Array, TensorType
from popcnn.plan import raw_sums
from popcnn.plan.convolutions import Convolution
from popcnn.plan.parts import Part
from popcnn.plan.stage import Plan, Stage, Store
from popcnn.plan.summary import KernelChoice

# Of an input's plane and a weights' plane. A warp's tile has fewer registers for them than wgmma's.
_MOST_PRODUCTS = {Path.WGMMA: 9, Path.MMA: 4, Path.XOR: 4}
MODEL_ERROR = 1.25  # the factor by which the cycles below may be wrong


def why_unfit(conv: Convolution, target: Target) -> str:
    """Why a few-bit convolution never runs on bit planes, or nothing if it may."""
    if target.path not in _MOST_PRODUCTS:
        return "this path has no one-bit tensor cores"
    if not binary.has_whole_groups(conv):
        return "its groups are too narrow for bit planes"
    if _products(conv) > _MOST_PRODUCTS[target.path]:
        return f"{_products(conv)} products of bit planes would take longer"
    return ""


def kept_as_bytes(plan: Plan) -> set[str]:
    """The tensors that this plan reads as bit planes, though a stage needs bytes or gains by them.

    A tensor has one layout, so its writers and readers decide together.
    """
    saved: defaultdict[str, float] = defaultdict(float)
    needed = set(plan.inputs)
    for stage in plan.stages:
        if stage.conv and stage.conv.kernel.is_few_bit:
            saved[stage.conv.source] += _saved_cycles(stage.conv, stage.domain)
        elif stage.conv:
            needed.add(stage.conv.source)
        elif stage.standalone:
            needed.update(stage.loads)
    for stage in plan.stages:
        for store in stage.stores:
            if store.output is None and store.name in saved:
                saved[store.name] -= _lost_cycles(stage, store, plan.types[store.name])
    return {name for name, cycles in saved.items() if cycles <= 0 or name in needed}


def explained(choice: KernelChoice, stage: Stage, target: Target) -> KernelChoice:
    """With the reason, if the stage's convolution has few bits and runs as int8."""
    if (conv := stage.conv) is None or conv.kernel.is_few_bit or not conv.is_few_bit:
        return choice
    if _saved_cycles(conv, stage.domain) > 0:
        reason = "its input is bytes, for the sake of another layer that reads or writes it"
    else:
        reason = "bit planes would take longer over a window of this size"
    reasons = why_unfit(conv, target) or reason, choice.reason
    return replace(choice, reason="; ".join(filter(None, reasons)))


def weight_planes(conv: Convolution) -> Array:
    """As `Weights.tap_bytes`: all the filters of the lowest plane, then those of the next."""
    format = conv.weights.format
    if format == BINARY:
        return conv.weights.tap_bytes()
    numbers = format.digits_of(conv.filters)
    planes = (numbers & 1 << plane for plane in range(format.bits))
    return np.concatenate([np.packbits(bits, axis=-1, bitorder="little") for bits in planes])


def sums_as_floats(conv: Convolution) -> Formula | None:
    largest = max(conv.source_type.format.high, conv.zero) * conv.weights.largest_total()
    return binary.as_floats(1, raw_sums.byte_centres(conv)) if largest < 2**22 else None


# Cycles of one multiprocessor for one image, fitted to some 150 layers at full load on an H200.


def _products(conv: Convolution) -> int:
    return conv.source_type.format.bits * conv.weights.format.bits


def _saved_cycles(conv: Convolution, sums: TensorType) -> float:
    """By bit planes against int8, at the least."""
    steps = binary.window_steps(conv, Haloed.serving(BINARY, conv.source_type, [conv]))
    width, planes = _tile_width(conv, sums, on_planes=True), conv.source_type.format.bits
    each = 41 * planes + width * (4.8 + _products(conv) * (0.5 + 0.6 * steps))
    return _int8_cycles(conv, sums) - MODEL_ERROR * _tiles(sums, width) * each


def _int8_cycles(conv: Convolution, sums: TensorType) -> float:
    width, taps = _tile_width(conv, sums, on_planes=False), conv.window.taps
    depth = conv.weights.shape[3]
    steps = taps * (depth if conv.is_depthwise else round_up(depth, 8)) / 32
    gather = 81 if taps > 1 else 59
    return _tiles(sums, width) * (34 + 4.8 * width + steps * (gather + 0.5 * width))


def _lost_cycles(stage: Stage, store: Store, whole: TensorType) -> float:
    """By a writer of bit planes, at the most. L2 is no faster with a part of a sector."""
    conv, part = stage.conv, store.part
    if stage.standalone or (part and not _is_whole_bytes(part, whole)):
        return math.inf
    width = _tile_width(conv, stage.domain, conv.kernel.is_few_bit) if conv and not part else 32
    values = whole.size * (part.count / whole.channels if part else 1)
    # A warp stores a plane of eight pixels at once.
    sectors = values / (8 * width) * whole.format.bits * min(divide_up(whole.channels, 32), 8)
    busy = _int8_cycles(conv, stage.domain) if conv else stage.domain.size / 3
    stores = np.array([5 * sectors, values / MEMORY_BYTES_PER_CYCLE])
    as_planes, as_bytes = np.cbrt(stores**3 + busy**3)  # they never overlap perfectly
    return MODEL_ERROR * max(float(as_planes - as_bytes), 0)


def _tile_width(conv: Convolution, sums: TensorType, on_planes: bool) -> int:
    widest = WIDEST_TILE // (conv.weights.format.bits if on_planes else 1) // 32 * 32
    return min(round_up(sums.channels // conv.groups, 32), widest)


def _tiles(sums: TensorType, width: int) -> float:
    return math.prod(sums.extent) / 64 * round_up(sums.channels, 32) / width


def _is_whole_bytes(part: Part, whole: TensorType) -> bool:
    ends_well = part.count % 8 == 0 or part.offset + part.count == whole.channels
    return part.first % 8 == part.offset % 8 == 0 and ends_well
