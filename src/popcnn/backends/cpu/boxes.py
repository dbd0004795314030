"""Decodes a YOLO head. A box's fields lie side by side before and after, so they fill the lanes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.backends.cpu import primitives
from popcnn.backends.cpu.access import Access, Pixel
from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.ir import F32, I32, I64, Index, Value
from popcnn.backends.cpu.routines import softmax_totals, vector_words
from popcnn.backends.cpu.scope import Scope
from popcnn.graph.graph import Node
from popcnn.graph.operations.heads import BOX_FIELDS, DecodeBoxes

_LANES = 8  # x, y, width, height, objectness, and three spare


class BoxDecoder:
    """A tile is one row of the map."""

    def __init__(self, scope: Scope, access: Access, node: Node, head: DecodeBoxes) -> None:
        self._scope, self._access, self._head = scope, access, head
        self._source = node.operands[0]
        self.rows, self._columns, self._anchors, self._fields = access.types[node.name].shape

    def write(self) -> None:
        scope, code = self._scope, self._scope.code
        with code.loop(0, self._columns) as column, code.loop(0, self._anchors) as anchor:
            pixel, first = Pixel(0, scope.tile, column), anchor * self._fields
            box = (column * self._anchors + anchor) * self._fields
            raw = self._access.read(self._source, pixel, Word(scope, first, 0, BOX_FIELDS))
            self._store(box, BOX_FIELDS, self._geometry(raw, pixel, anchor))
            self._write_scores(pixel, first + BOX_FIELDS, box + BOX_FIELDS)

    def _geometry(self, raw: Value, pixel: Pixel, anchor: Index) -> Value:
        code, head = self._scope.code, self._head
        is_size = (code.vector(I32, range(_LANES)) >> 1).equals(1)
        if head.squared:
            fields = is_size.choose((raw + raw) * (raw + raw), raw)
        else:
            powers = primitives.exp(is_size.choose(raw, 0.0 - raw))
            fields = is_size.choose(powers, 1.0 / (powers + 1.0))

        # Each field is `(field * scale + shift + cell) / cells`.
        terms = np.zeros((self._anchors, 3, _LANES), np.float32)
        scales, shifts, cells = terms.transpose(1, 0, 2)
        scales[:], cells[:] = 1, 1
        scales[:, :2], scales[:, 2:4] = head.scale_xy, head.anchors
        shifts[:, :2], cells[:, :2] = (1 - head.scale_xy) / 2, (self._columns, self.rows)
        table = self._scope.constant("terms", lambda: terms)
        scale, shift, count = (table.item(anchor * 3 + i, raw.type) for i in range(3))
        cell = code.value(0, raw.type)
        for lane, position in enumerate((pixel.x, pixel.y)):
            cell = cell.with_lane(lane, code.value(position, I64).to(F32))
        return (fields * scale + shift + cell) / count

    def _write_scores(self, pixel: Pixel, first: Index, target: Index) -> None:
        kind, classes = self._head.class_scores, self._fields - BOX_FIELDS

        def read(word: Word) -> Value:
            return self._access.read(self._source, pixel, replace(word, first=first + word.first))

        totals = softmax_totals(self._scope, read, classes) if kind == "softmax" else None
        for word in vector_words(self._scope, classes):
            scores = read(word)
            if totals is not None:
                most, total = (value.broadcast(word.lanes) for value in totals)
                scores = primitives.exp(scores - most) / total
            elif kind == "sigmoid":
                scores = primitives.sigmoid(scores)
            self._store(target + word.first, word.count, scores)

    def _store(self, index: Index, count: int, values: Value) -> None:
        """A row is a channel of the result, whose tensors are all in C, H, W order."""
        row = self._scope.tile
        for place, part in self._access.destinations:
            with self._scope.code.when((row >= part.first) & (row < part.first + part.count)):
                image, channel = self._access.image(place, 0), row + (part.offset - part.first)
                place.layout.address(image, index, channel).store(values.resize(count))
