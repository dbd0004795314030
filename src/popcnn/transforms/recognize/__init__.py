"""Finds the binary and int8 layers in a graph of plain float arithmetic, by what it computes."""

from __future__ import annotations

from functools import partial

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.graph import Graph
from popcnn.transforms.recognize.cancel_straight_through import cancel_straight_through
from popcnn.transforms.recognize.lower_to_codes import lower_to_codes
from popcnn.transforms.recognize.merge_scalings import merge_scalings
from popcnn.transforms.recognize.move_last import move_last
from popcnn.transforms.recognize.narrow_before_pools import narrow_before_pools
from popcnn.transforms.recognize.scale_filters import scale_filters
from popcnn.transforms.recognize.select_as_clip import select_as_clip
from popcnn.transforms.recognize.share_repeats import share_repeats

_TIDYING = (share_repeats, cancel_straight_through, select_as_clip, move_last)
_SHORTENING = (narrow_before_pools, merge_scalings, scale_filters)


def recognize(graph: Graph, zero_sign: int | None = None) -> Graph:
    """A graph with the same outputs, up to float rounding, that computes on bits and bytes.

    `zero_sign` is what a bare sign gives for 0 in place of 0, so that one bit holds it.
    """
    if zero_sign not in (None, 1, -1):
        raise ModelError(f"zero_sign is +1 or -1, not {zero_sign!r}")
    with np.errstate(all="ignore"):  # a rewrite whose constants overflow sees that, and gives up
        for rewrite in (*_TIDYING, partial(lower_to_codes, zero_sign=zero_sign), *_SHORTENING):
            graph = rewrite(graph)
    return graph
