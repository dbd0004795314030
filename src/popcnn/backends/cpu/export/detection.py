"""An exported detector's boxes: the selection and suppression of `graph/boxes.py`, as IR.

    find_boxes(output, .., scratch, threshold, iou, boxes, capacity) -> how many it wrote

Each box that passes the threshold becomes a candidate, with its best class. Candidates leave a
heap best first, and are kept unless a kept box suppresses them. Where every class counts, a
candidate then goes back with its next class. So memory grows with the boxes, not with the classes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from popcnn.backends.cpu.ir import (
    F32,
    I1,
    I32,
    I64,
    POINTER,
    Function,
    Index,
    Module,
    Record,
    Value,
)
from popcnn.backends.cpu.kernels.data_movement import channel_of, rank_key, replace_least
from popcnn.backends.cpu.kernels.elementwise import PRIMITIVES, exp
from popcnn.backends.cpu.kernels.indexing import GREATEST_KEY, LEAST_KEY, intersection_over_union
from popcnn.backends.cpu.target import Target
from popcnn.graph.box_tables import MOST_CLASSES, BoxTable, Coding, Fields, Scoring
from popcnn.graph.boxes import CLASS, LARGEST_CORNER, ROW, SCORE
from popcnn.graph.network import Network
from popcnn.graph.operations.heads import BOX_FIELDS

_CORNERS = F32 * 4


class _Candidate(IntEnum):
    """Fields of a `Record`."""

    SCORES = 0  # points to the box's score for its first class
    CLASSES = 1
    FIRST_CLASS = 2
    OBJECTNESS = 3  # a float
    CLASS = 4  # the current one, counted from the first
    SCORE = 5  # a float: that class's, before objectness multiplies it
    CORNERS = 6  # four floats, as shares of the input


_CANDIDATE_BYTES = _Candidate.CORNERS * I64.size + _CORNERS.size


@dataclass(frozen=True)
class BoxFinder:
    network: Network
    target: Target

    @property
    def tables(self) -> Sequence[BoxTable]:
        return self.network.tables or list(_decoded_tables(self.network))

    @property
    def scratch_size(self) -> int:
        return self._boxes * (I64.size + _CANDIDATE_BYTES)

    @property
    def _boxes(self) -> int:
        return sum(table.boxes for table in self.tables)

    @property
    def _counts_every_class(self) -> bool:
        return not self.network.tables or self.tables[0].scoring == Scoring.EVERY_CLASS

    @property
    def _extent(self) -> tuple[int, int]:
        return next(iter(self.network.graph.inputs.values())).extent

    def add_to(self, module: Module) -> None:
        module.add("next_class", self._next_class())
        module.add("is_suppressed", self._is_suppressed())
        module.add("find_boxes", self._find_boxes())

    def _find_boxes(self) -> Function:
        pointers = [POINTER] * (len(self.network.graph.outputs) + 1)
        code = self.target.function(*pointers, F32, F32, POINTER, I32, returns=I32)
        *outputs, heap, threshold, iou, boxes, capacity = code.parameters
        count, kept = code.variable(0), code.variable(0)

        def candidate(number: Index) -> Record:
            return Record(heap + self._boxes * I64.size + number * _CANDIDATE_BYTES)

        def key(number: Index) -> Value:
            """Complemented, since the heap's root is its least."""
            return rank_key(_score(candidate(number)), code.value(number, I64)) ^ -1

        for table in self.tables:
            with code.loop(0, table.boxes) as box:
                passes = self._fill(candidate(count.get()), table, outputs, box, threshold)
                count.set(count.get() + passes.to(I64, signed=False))
        with code.loop(0, count.get()) as number:
            heap.set_item(number, LEAST_KEY)
        with code.loop(0, count.get()) as number:
            replace_least(heap, count.get(), key(number))

        with code.when((count.get() > 0) & (capacity > 0)), code.repeat() as again:
            best = candidate(number := channel_of(heap.item(0) ^ -1))
            row = boxes + kept.get() * (ROW * F32.size)
            row.store(best.address(_Candidate.CORNERS).load(_CORNERS))
            row.set_item(SCORE, _score(best))
            row.set_item(CLASS, (best[_Candidate.FIRST_CLASS] + best[_Candidate.CLASS]).to(I32))
            with code.when(code.call("is_suppressed", boxes, kept.get(), iou, returns=I1) ^ 1):
                kept.set(kept.get() + 1)
            returns = code.value(0, I1)
            if self._counts_every_class:
                returns = code.call("next_class", best.start, threshold, returns=I1)
            replace_least(heap, count.get(), returns.choose(key(number), GREATEST_KEY))
            again.set(heap.item(0).differs(GREATEST_KEY) & (kept.get().to(I32) < capacity))

        edges = _corners(code, self._extent[::-1] * 2)
        with code.loop(0, kept.get()) as number:
            row = boxes + number * (ROW * F32.size)
            pixels = row.load(_CORNERS) * edges
            row.store(pixels.maximum(0.0).minimum(edges) if self.network.rules.clipped else pixels)
        code.leave(kept.get().to(I32))
        return code

    def _fill(
        self, found: Record, table: BoxTable, outputs: Sequence[Value], box: Index, threshold: Value
    ) -> Value:
        """Makes a box a candidate, and tells whether it passes."""
        code, scores = found.code, table.scores
        passes, objectness, first_class = code.variable(0, I1), code.value(1.0, F32), None
        may_pass, first, classes = code.value(1, I1), 0, scores.length
        if table.scoring == Scoring.OBJECTNESS:
            objectness = _field(scores, outputs, box, 0).load(F32)
            may_pass, first, classes = objectness > threshold, 1, classes - 1
        elif table.scoring == Scoring.NUMBERED:
            first_class = _field(scores, outputs, box, 1).load(F32)
            may_pass, classes = (first_class >= 0.0) & (first_class < MOST_CLASSES), 1

        with code.when(may_pass):
            found[_Candidate.SCORES] = _field(scores, outputs, box, first)
            found[_Candidate.CLASSES] = classes
            found[_Candidate.FIRST_CLASS] = (
                0 if first_class is None else PRIMITIVES["round"](first_class).to(I64)
            )
            found.address(_Candidate.OBJECTNESS).store(objectness)
            # An infinite score never counts. As a box's best, it also hides the others.
            found.address(_Candidate.SCORE).store(code.value(math.inf, F32))
            found[_Candidate.CLASS] = classes if self._counts_every_class else -1
            with code.when(code.call("next_class", found.start, threshold, returns=I1)):
                corners = _decode(table, outputs, box) / _corners(code, table.extent[::-1] * 2)
                found.address(_Candidate.CORNERS).store(corners)
                is_small = (abs(corners) < LARGEST_CORNER).to(I32)
                pairs = is_small & is_small.shuffle((2, 3, 0, 1))
                passes.set((pairs.lane(0) & pairs.lane(1)).differs(0))
        return passes.get()

    def _next_class(self) -> Function:
        """Moves a candidate on to its best class after the current one. Tells if that passes."""
        code = self.target.function(POINTER, F32, returns=I1)
        found, threshold = Record(code.parameters[0]), code.parameters[1]
        last_class, last = found[_Candidate.CLASS], found.address(_Candidate.SCORE).load(F32)
        scores, step = found.pointer(_Candidate.SCORES), self.tables[0].scores.field_step
        # Most boxes have no score that could pass, and then the branch is never taken.
        may_grow = found.address(_Candidate.OBJECTNESS).load(F32) > 1.0
        best = code.variable(may_grow.choose(code.value(0.0, F32), threshold))
        found.address(_Candidate.SCORE).store(code.value(math.nan, F32))
        with code.loop(0, found[_Candidate.CLASSES]) as number:
            score = scores.item(number * step, F32)
            with (
                code.when(score > best.get()),
                code.when((score < last) | (score.equals(last) & (last_class < number))),
            ):
                best.set(score)
                found[_Candidate.CLASS] = number
                found.address(_Candidate.SCORE).store(score)
        code.leave((_score(found) > threshold) & (_score(found) < math.inf))
        return code

    def _is_suppressed(self) -> Function:
        """Whether one of the first `kept` rows suppresses the row after them."""
        code = self.target.function(POINTER, I64, F32, returns=I1)
        boxes, kept, iou = code.parameters
        rules, (height, width) = self.network.rules, self._extent
        margins = _corners(code, (0, 0, rules.inclusive / width, rules.inclusive / height))
        row = boxes + kept * (ROW * F32.size)
        with code.loop(0, kept) as number:
            rival = boxes + number * (ROW * F32.size)
            same_class = rival.item(CLASS, I32).equals(row.item(CLASS, I32))
            with code.when(rules.across_classes or same_class):
                a, b = (each.load(_CORNERS) + margins for each in (rival, row))
                overlap = intersection_over_union(a, b)
                with code.when(overlap > iou):
                    if (power := self.network.distance_power) is not None:
                        overlap -= _distance_term(a, b, power)
                    with code.when(overlap > iou):
                        code.leave(code.value(1, I1))
        code.leave(code.value(0, I1))
        return code


def _decoded_tables(network: Network) -> Iterator[BoxTable]:
    """A table for each anchor of the outputs of `DecodeBoxes`, whose lengths are shares already."""
    graph = network.graph
    for node in network.decoded_outputs:
        tensor, output = graph.types[node.name], graph.outputs.index(node.name)
        height, width, anchors, fields = tensor.shape
        for first in range(0, anchors * fields, fields):
            position = Fields(output, tensor.size, first, BOX_FIELDS - 1, anchors * fields, 1)
            scores = position._replace(
                first=first + position.length, length=fields - position.length
            )
            coding, scoring = Coding.CENTRE_AND_SIZE, Scoring.OBJECTNESS
            yield BoxTable(height * width, (1, 1), coding, position, scoring, scores)


def _decode(table: BoxTable, outputs: Sequence[Value], box: Index) -> Value:
    """A box's corners, in the table's own units."""
    code, (stride, columns, point) = outputs[0].code, table.cells

    def four(first: Index, step: int) -> Value:
        addresses = (_field(table.position, outputs, box, first + i * step) for i in range(4))
        return _corners(code, [address.load(F32) for address in addresses])

    number = code.value(box, I64)
    cell = _corners(code, [(number % columns).to(F32), (number // columns).to(F32)] * 2)
    signs = _corners(code, (-1, -1, 1, 1))
    if table.coding == Coding.CORNERS:
        return four(0, 1)
    if table.coding == Coding.DISTANCE_BINS:
        bins = table.position.length // 4
        most, total, moment = (code.variable(x, _CORNERS) for x in (-math.inf, 0, 0))
        with code.loop(0, bins) as index:
            most.set(four(index, bins).maximum(most.get()))
        with code.loop(0, bins) as index:
            power = exp(four(index, bins) - most.get())
            total.set(total.get() + power)
            moment.set(moment.get() + power * code.value(index, I64).to(F32).broadcast(4))
        corners = (cell + point + signs * (moment.get() / total.get())) * stride
        edges = _corners(code, table.extent[::-1] * 2)
        inside: Value = PRIMITIVES["at_most"](PRIMITIVES["at_least"](corners, 0.0), edges)
        return inside
    values = four(0, 1)
    centre, size = values.shuffle((0, 1, 0, 1)), values.shuffle((2, 3, 2, 3))
    if table.coding == Coding.CELL_OFFSETS:
        centre, size = (cell + centre) * stride, exp(size) * stride
    return centre + signs * size * 0.5


def _distance_term(a: Value, b: Value, power: float) -> Value:
    """The squared distance of the centres over the squared diagonal around both, to a power."""
    (a_low, a_high), (b_low, b_high) = ((x.shuffle((0, 1)), x.shuffle((2, 3))) for x in (a, b))
    apart = ((a_low + a_high) - (b_low + b_high)) * 0.5
    around = a_high.maximum(b_high) - a_low.minimum(b_low)
    distance, diagonal = (x * x + (x * x).shuffle((1, 0)) for x in (apart, around))
    term: Value = PRIMITIVES["power"](distance / diagonal, a.code.value(power, distance.type))
    return term.lane(0)


def _field(fields: Fields, outputs: Sequence[Value], box: Index, field: Index) -> Value:
    index = box * fields.box_step + field * fields.field_step + fields.first
    return outputs[fields.output] + index * F32.size


def _score(found: Record) -> Value:
    score, objectness = (
        found.address(x).load(F32) for x in (_Candidate.SCORE, _Candidate.OBJECTNESS)
    )
    return score * objectness


def _corners(code: Function, numbers: Sequence[Value | float]) -> Value:
    vector = code.value(0, _CORNERS)
    for lane, number in enumerate(numbers):
        vector = vector.with_lane(lane, code.value(number, F32))
    return vector
