"""How much of a float32 or int8 product a kernel takes at a time, so that it stays in cache.

light weights, which fit the first level      heavy weights
    for each lap of pixels:                       for each panel, and chunk of its weights:
        for each panel                                for each lap of the tile's pixels
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from popcnn.backends.cpu.layouts import WORD
from popcnn.backends.cpu.products.number_input import reads_in_place
from popcnn.backends.cpu.products.number_loops import NumberLoop
from popcnn.backends.cpu.products.panels import Panels
from popcnn.backends.cpu.products.register_tile import RegisterTile, choose_register_tile
from popcnn.backends.cpu.schedule import Owner, Place
from popcnn.backends.cpu.tiling import Tiling, choose_tiling
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import BINARY
from popcnn.plan.stage import Stage

CHUNK_BYTES = 16 * 1024  # of a panel's weights: half of a first-level cache
_LIGHT_BYTES = 24 * 1024
_INPUT_BYTES = 384 * 1024  # of a tile, which all panels read from the second-level cache
_STREAMED_BYTES = 32 * 1024  # of a tile's patch and sums, if they are read once
_LEAST_PIXELS, _MOST_PIXELS = 64, 256  # in a tile, to repay bringing in heavy weights
_LEAST_LIGHT_PIXELS = 12
_STREAMED_ROW_COST = 4.0  # in pixels, to start a row that is read once


@dataclass(frozen=True)
class Blocking:
    is_light: bool
    register_tile: RegisterTile
    panels: Panels
    block: int  # channels
    margin: int  # spare sums on each side of a block's, for a group's panel that passes its end
    pitch: int  # bytes of a pixel's sums in scratch; 0 if they go straight to the epilogue
    tiling: Tiling


def choose_blocking(
    stage: Stage, loop: NumberLoop, source: Place, images: int, tasks: int, finishes: bool
) -> Blocking:
    """A product that `finishes` runs the epilogue on its registers."""
    conv, (channels, extent) = stage.conv, (stage.domain.channels, stage.domain.extent)
    assert conv is not None and conv.kernel.weights != BINARY
    shape = choose_register_tile(conv, extent, images, loop)
    width, groups = shape.vectors * loop.vector.lanes, 1 if loop.is_depthwise else conv.groups
    is_light = loop.is_depthwise or conv.filters.size * loop.element.size <= _LIGHT_BYTES

    whole_words = math.lcm(width, WORD)
    block = round_up(channels, width) if is_light and finishes else max(whole_words, 2 * WORD)
    margin = width if groups > 1 else 0
    sums = 0 if finishes else min(block, round_up(channels, whole_words)) + 2 * margin
    pitch = sums * loop.lane.size

    depth = conv.source_type.channels * loop.element.size * math.prod(conv.window.stride)
    is_chained = source.owner is Owner.TILE  # then threads share only tiles, not blocks
    most = divide_up(math.prod(extent) * (1 if is_chained else divide_up(channels, block)), tasks)
    if is_light:
        gathers = is_chained or not reads_in_place(conv, source)
        if streamed := depth * gathers + pitch:
            most = min(most, max(_STREAMED_BYTES // streamed, _LEAST_PIXELS))
        most = max(most, _LEAST_LIGHT_PIXELS)
        tiling = choose_tiling(stage, images, most, shape.multiplied, _STREAMED_ROW_COST)
    else:
        most = max(min(most, _INPUT_BYTES // depth, _MOST_PIXELS), _LEAST_PIXELS)
        tiling = choose_tiling(stage, images, most, shape.multiplied, stops_at_edge=True)
    panels = Panels(width, groups, channels // groups)
    return Blocking(is_light, shape, panels, block, margin, pitch, tiling)
