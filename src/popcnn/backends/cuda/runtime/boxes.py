"""From a detector's outputs on the GPU to its boxes on the host. See candidates.cuh."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import Launch
from popcnn.backends.cuda.codegen.source import with_headers
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Buffers
from popcnn.backends.cuda.runtime.launching import Arguments, DirectLaunches, Kernels
from popcnn.backends.rounding import divide_up
from popcnn.errors import ModelError
from popcnn.graph.box_tables import MOST_CLASSES, BoxTable
from popcnn.graph.boxes import LARGEST_CORNER, ROW, AnchorHead, Head, Selection
from popcnn.graph.operations.heads import BOX_FIELDS, CLASS_SCORES

SHORT_LIST = 256  # the most candidates that are suppressed in shared memory
_SELECT_THREADS, _SUPPRESS_THREADS = 256, 512
_CANDIDATE_BYTES, _SHARED_BYTES = 32, 26 * 1024
_ANCHOR, _FIELDS, _TABLE = map(struct.Struct, ("<Q7I3f", "<Q4I", "<5I3f"))
_MAX_ANCHORS = 512  # they travel in the kernels' one argument


def boxes_source(heads: Sequence[Head]) -> str:
    parts = sum(1 if isinstance(head, BoxTable) else len(head.decoding.anchors) for head in heads)
    if parts > _MAX_ANCHORS:
        raise ModelError(
            f"on a GPU, a detector may have {_MAX_ANCHORS} anchors, not {parts}. Use the device cpu"
        )
    settings = {
        "PARTS": parts,
        "BOXES": sum(head.boxes for head in heads),
        "ROW": ROW,
        "LARGEST_CORNER": LARGEST_CORNER,
        "MOST_CLASSES": MOST_CLASSES,
        "SHORT_LIST": SHORT_LIST,
        "SHARED_BYTES": _SHARED_BYTES,
        "SELECT_THREADS": _SELECT_THREADS,
        "SUPPRESS_THREADS": _SUPPRESS_THREADS,
    }
    selection = "box_tables" if isinstance(heads[0], BoxTable) else "anchor_heads"
    return with_headers(["candidates", selection, "suppression"], settings)


class BoxFinder:
    """Launches the selection and the suppression, which writes straight into the host's memory.

    It serves one thread at a time, and reads the network's outputs after the input in `tensors`.
    It has room for `capacity` candidates of each image.
    """

    def __init__(
        self, kernels: Kernels, heads: Sequence[Head], tensors: Buffers, capacity: int
    ) -> None:
        gpu, images = kernels.gpu, tensors.capacity
        self._kernels = kernels
        threads_a_box = 1 if isinstance(heads[0], BoxTable) else 32
        self._threads = threads_a_box * sum(head.boxes for head in heads)
        self._launches: dict[int, DirectLaunches] = {}
        self._counts = gpu.allocate_pinned(self, 4 * images).view(np.int32)
        self._aspects = gpu.allocate_pinned(self, 4 * images).view(np.float32)
        self._margins = gpu.allocate_pinned(self, 8 * images).view(np.float32).reshape(images, 2)
        rows = gpu.allocate_pinned(self, 4 * images * capacity * ROW)
        rows.fill(0)
        self.rows = rows.view(np.float32).reshape(images, capacity, ROW)
        on_gpu = [gpu.allocate(self, images * size) for size in (4, _CANDIDATE_BYTES * capacity)]
        # Pinned memory has the same address on the GPU.
        on_host = [x.ctypes.data for x in (self._counts, rows, self._aspects, self._margins)]
        parts = _words(b"".join(_parts(heads, tensors.addresses[1:])))
        self._own_words = [*parts, *on_gpu, *on_host, capacity]

    def find(self, batch: int, selection: Selection, stream: int) -> list[int]:
        """Waits, and gives each image's count of `rows`, or minus the capacity that it needs."""
        levels = (selection.threshold, selection.iou, selection.distance_power)
        words = _selection_words(*levels, bool(selection.margins), selection.across_classes)
        if batch not in self._launches:
            blocks = divide_up(batch * self._threads, _SELECT_THREADS)
            launches = [
                Launch("boxes", "select_boxes", blocks, _SELECT_THREADS, 0),
                Launch("boxes", "suppress_boxes", batch, _SUPPRESS_THREADS, _SHARED_BYTES),
            ]
            arguments = Arguments(self._own_words, words, batch)
            self._launches[batch] = DirectLaunches(self._kernels, launches, arguments)
        if selection.distance_power is not None:
            self._aspects[:batch] = selection.aspects or 1.0
        if selection.margins:
            self._margins[:batch] = selection.margins
        self._launches[batch].enqueue(words, stream)
        checked(cuda.cuStreamSynchronize(stream))
        counts: list[int] = self._counts[:batch].tolist()
        return counts


def _parts(heads: Sequence[Head], addresses: Sequence[int]) -> Iterator[bytes]:
    """The `Anchor`s or `Table`s, for outputs at these addresses."""
    first_box = 0
    for number, head in enumerate(heads):
        if isinstance(head, BoxTable):
            for output, size, first, *steps in (head.position, head.scores):
                yield _FIELDS.pack(addresses[output] + 4 * first, size, *steps)
            yield _TABLE.pack(first_box, head.coding, head.scoring, *head.cells, *head.extent)
        else:
            yield from _anchors(head, addresses[number], first_box)
        first_box += head.boxes


def _anchors(head: AnchorHead, address: int, first_box: int) -> Iterator[bytes]:
    decoding, cells = head.decoding, math.prod(head.raw.extent)
    scores = (head.fields - BOX_FIELDS, CLASS_SCORES.index(decoding.class_scores))
    for number, anchor in enumerate(decoding.anchors):
        skipped = number * cells
        where = (address + 4 * skipped * head.fields, head.raw.size, first_box + skipped)
        how = (decoding.squared, decoding.scale_xy, *anchor)
        yield _ANCHOR.pack(*where, *head.raw.extent, *scores, *how)


@functools.lru_cache(maxsize=64)
def _selection_words(
    threshold: float, iou: float, power: float | None, with_margins: bool, across_classes: bool
) -> list[int]:
    flags = (power is not None, with_margins, across_classes)
    return _words(struct.pack("<3f3I", threshold, iou, power or 0.0, *flags))


def _words(content: bytes) -> list[int]:
    return [word for (word,) in struct.iter_unpack("<Q", content)]
