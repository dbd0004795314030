"""Launches `boxes.cuh`, which writes the boxes that survive straight into the host's memory."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.blueprint import Launch
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.launching import Arguments, DirectLaunches, Kernels
from popcnn.backends.rounding import divide_up
from popcnn.errors import ModelError
from popcnn.graph.boxes import LARGEST_CORNER, ROW, Head, Selection
from popcnn.graph.operations.heads import BOX_FIELDS, CLASS_SCORES
from popcnn.graph.tensor import Array

HEADER = "boxes"
_SELECT_THREADS, _SUPPRESS_THREADS = 256, 512
_CANDIDATE_BYTES, _SHARED_BYTES = 32, 26 * 1024
_SHORT_LIST = 256  # the most candidates that are suppressed in shared memory
_ANCHOR = struct.Struct("<Q7I3f")
_MAX_ANCHORS = 512  # they travel in the kernels' one argument


def box_settings(heads: Sequence[Head]) -> dict[str, float]:
    anchors = sum(len(head.decoding.anchors) for head in heads)
    if anchors > _MAX_ANCHORS:
        raise ModelError(
            f"on a GPU, a detector may have {_MAX_ANCHORS} anchors, not {anchors}. "
            f"Use the device cpu"
        )
    return {
        "ANCHORS": anchors,
        "BOXES": _boxes_of(heads),
        "ROW": ROW,
        "LARGEST_CORNER": LARGEST_CORNER,
        "SHORT_LIST": _SHORT_LIST,
        "SHARED_BYTES": _SHARED_BYTES,
        "SELECT_THREADS": _SELECT_THREADS,
        "SUPPRESS_THREADS": _SUPPRESS_THREADS,
    }


class BoxFinder:
    """For one thread at a time, and up to `images` raw heads that lie at `addresses`."""

    def __init__(
        self, kernels: Kernels, heads: Sequence[Head], addresses: Sequence[int], images: int
    ) -> None:
        self._kernels, self._boxes = kernels, _boxes_of(heads)
        self._anchors = _words(_anchor_table(heads, addresses))
        self._room = _Room(kernels, images, _SHORT_LIST)

    def find(self, batch: int, selection: Selection, stream: Any) -> tuple[Array, list[int]]:
        """Waits for the stream. If an image has more candidates than room, it makes room."""
        words = _selection_words(selection.threshold, selection.iou, selection.distance_power)
        while True:
            room = self._room
            if batch not in room.launches:
                arguments = Arguments([*self._anchors, *room.words], words, batch)
                room.launches[batch] = DirectLaunches(self._kernels, self._shapes(batch), arguments)
            if selection.distance_power is not None:
                room.aspects[:batch] = selection.aspects or 1.0
            room.launches[batch].enqueue(words, stream)
            checked(cuda.cuStreamSynchronize(stream))
            counts = room.counts[:batch].tolist()
            if (needed := -min(counts)) <= 0:
                return room.rows[:batch, : max(counts)].copy(), counts
            self._room = _Room(self._kernels, len(room.counts), 2 ** needed.bit_length())

    def _shapes(self, batch: int) -> list[Launch]:
        blocks = divide_up(batch * self._boxes, _SELECT_THREADS // 32)
        return [
            Launch(HEADER, "select_boxes", blocks, _SELECT_THREADS, 0),
            Launch(HEADER, "suppress_boxes", batch, _SUPPRESS_THREADS, _SHARED_BYTES),
        ]


class _Room:
    """Memory for `capacity` candidates of each image. Pinned memory has one address everywhere."""

    def __init__(self, kernels: Kernels, images: int, capacity: int) -> None:
        gpu, slots = kernels.gpu, images * capacity
        self.launches: dict[int, DirectLaunches] = {}
        self.counts = gpu.allocate_pinned(self, 4 * images).view(np.int32)
        self.aspects = gpu.allocate_pinned(self, 4 * images).view(np.float32)
        self.rows = gpu.allocate_pinned(self, 4 * ROW * slots).view(np.float32)
        self.rows = self.rows.reshape(images, capacity, ROW)
        self.rows.fill(0)
        on_gpu = [gpu.allocate(self, size) for size in (4 * images, _CANDIDATE_BYTES * slots)]
        on_host = [array.ctypes.data for array in (self.counts, self.rows, self.aspects)]
        self.words = [*on_gpu, *on_host, capacity]


def _boxes_of(heads: Sequence[Head]) -> int:
    return sum(head.raw.size // head.fields for head in heads)


def _anchor_table(heads: Sequence[Head], addresses: Sequence[int]) -> bytes:
    table, first_box = b"", 0
    for head, address in zip(heads, addresses, strict=True):
        decoding, cells = head.decoding, math.prod(head.raw.extent)
        scores = (head.fields - BOX_FIELDS, CLASS_SCORES.index(decoding.class_scores))
        for number, anchor in enumerate(decoding.anchors):
            where = (address + 4 * number * head.fields * cells, head.raw.size, first_box)
            how = (decoding.squared, decoding.scale_xy, *anchor)
            table += _ANCHOR.pack(*where, *head.raw.extent, *scores, *how)
            first_box += cells
    return table


@functools.lru_cache(maxsize=64)
def _selection_words(threshold: float, iou: float, distance_power: float | None) -> list[int]:
    distance = (distance_power or 0.0, distance_power is not None)
    return _words(struct.pack("<3fI", threshold, iou, *distance))


def _words(content: bytes) -> list[int]:
    return [word for (word,) in struct.iter_unpack("<Q", content)]
