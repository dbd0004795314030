"""How a stage reads and writes a word of one pixel, wherever its tensor lies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from popcnn.backends.cpu.elementwise import Word, as_floats
from popcnn.backends.cpu.ir import I64, Index, Value, maximum, minimum
from popcnn.backends.cpu.layouts import WORD, Framed, Packed, number_type
from popcnn.backends.cpu.schedule import Place, Schedule
from popcnn.backends.cpu.scope import Scope
from popcnn.graph.tensor import BINARY, UINT8
from popcnn.plan.parts import Part
from popcnn.plan.stage import Plan, Stage, Store

# To planes, each is an instruction a lane, and LLVM takes minutes over thousands in a row.
_MOST_UNROLLED_STORES = 12


@dataclass(frozen=True)
class Pixel:
    """It lies at column `x + right`. Neighbours share `x`, and so one address register."""

    image: Index  # in the tile
    y: Index  # in the map
    x: Index
    right: int = 0


class Access:
    def __init__(self, scope: Scope, plan: Plan, schedule: Schedule, stage: Stage) -> None:
        self._scope, self._schedule, self._stage = scope, schedule, stage
        self.plan, self.types = plan, plan.types

    @property
    def is_plain(self) -> bool:
        """Whether each load and store is one instruction, so that they are cheap to unroll."""
        stage = self._stage
        return (
            not self.meets_planes
            and all(self.types[name].channels >= stage.domain.channels for name in stage.loads)
            and all(self._is_whole(part) and part.repeat == (1, 1) for part in self._parts)
        )

    @property
    def meets_planes(self) -> bool:
        loaded = (self.place(name) for name in self._stage.loads)
        stored = map(self._schedule.place_of, self._stage.stores)
        return any(place.layout.planes > 1 for place in (*loaded, *stored))

    @property
    def destinations(self) -> list[tuple[Place, Part]]:
        places = map(self._schedule.place_of, self._stage.stores)
        return list(zip(places, self._parts, strict=True))

    def place(self, name: str) -> Place:
        return self._schedule.tensors[name]

    def image(self, place: Place, image: Index) -> Value:
        """A pointer to an image of the tile."""
        return self._scope.tensor(place, self._scope.image + image)

    def read(self, name: str, pixel: Pixel, word: Word) -> Value:
        """Channels that the tensor has. One of a single pixel serves all pixels."""
        tensor, place = self.types[name], self.place(name)
        if tensor.extent == (1, 1):
            pixel = Pixel(pixel.image, 0, 0)
        start = self._address(place, tensor.extent[1], pixel, word.first)
        value = place.layout.load(start, pixel.right, word.offset, word.count)
        if tensor.format == BINARY:
            return value
        return value.to(number_type(tensor), signed=tensor.format != UINT8)

    def read_one(self, name: str, pixel: Pixel, channel: Index) -> Value:
        """One channel, as a vector of one lane."""
        return self.read(name, pixel, Word(self._scope, channel, 0, 1)).resize(1)

    def load(self, name: str, pixel: Pixel, word: Word) -> Value:
        """An operand. A shortcut with fewer channels counts as 0 past its end."""
        code, tensor = self._scope.code, self.types[name]
        if tensor.channels >= self._stage.domain.channels:
            return self.read(name, pixel, word)
        value = code.variable(0, number_type(tensor) * word.lanes)
        left = code.value(tensor.channels - word.channel, I64)
        for count in sorted({word.count, min(tensor.channels % WORD, word.count)} - {0}):
            with code.when(left >= count if count == word.count else left.equals(count)):
                value.set(self.read(name, pixel, replace(word, count=count)).resize(word.lanes))
        return value.get()

    def store(self, values: Mapping[str, Value], pixel: Pixel, word: Word) -> None:
        """Writes those of the values that the stage stores."""
        for store, part in zip(self._stage.stores, self._parts, strict=True):
            if part.value not in values:
                continue
            value, layout = values[part.value], self._schedule.place_of(store).layout
            if self.types[store.name].format != BINARY:
                value = value.to(layout.element)
            elif not isinstance(layout, Packed):
                value = as_floats(value, self.types[store.name])
            if part.repeat == (1, 1):
                self._store_part(store, part, pixel, word, value)
                continue
            code, (down, across) = self._scope.code, part.repeat
            with code.loop(0, down) as row, code.loop(0, across) as column:
                y, x = pixel.y * down + row, (pixel.x + pixel.right) * across + column
                self._store_part(store, part, Pixel(pixel.image, y, x), word, value)

    def prefetch(self, pixel: Pixel, channel: Index) -> None:
        """Asks for the lines that a plain stage will load and store there."""
        width = self._stage.domain.extent[1]
        loaded = [(self.place(name), 0) for name in self._stage.loads]
        for place, offset in loaded + [(place, part.offset) for place, part in self.destinations]:
            start = self._address(place, width, pixel, channel + offset)
            place.layout.address(start, pixel.right, 0).prefetch()

    def clear_frames(self, images: Index, tiles: int) -> None:
        """Zeros the tile's share of each frame, since other tensors use the same memory."""
        for place in dict.fromkeys(place for place, _ in self.destinations):
            if isinstance(layout := place.layout, Framed):
                gaps, tile = layout.extent[0] + 1, self._scope.tile
                with (
                    self._scope.code.loop(0, images) as image,
                    self._scope.code.loop(tile * gaps // tiles, (tile + 1) * gaps // tiles) as gap,
                ):
                    layout.clear_gap(self.image(place, image), gap)

    @property
    def _parts(self) -> list[Part]:
        return [s.part or Part(s.name, 0, self.types[s.name].channels) for s in self._stage.stores]

    def _is_whole(self, part: Part) -> bool:
        return part.count == self.types[part.value].channels

    def _store_part(self, store: Store, part: Part, pixel: Pixel, word: Word, value: Value) -> None:
        code, place = self._scope.code, self._schedule.place_of(store)
        layout, width = place.layout, self.types[store.name].extent[1]
        start = self._address(place, width, pixel, word.first + (part.offset - part.first))
        by_lanes = layout.planes > 1 and len(self._stage.stores) > _MOST_UNROLLED_STORES
        if self._is_whole(part) and not by_lanes:
            layout.store(start, pixel.right, word.offset, word.count, value)
            return
        first_lane = maximum(part.first - word.channel, 0)
        end_lane = minimum(part.first + part.count - word.channel, word.count)
        if not by_lanes:
            is_inside = code.value(end_lane - first_lane, I64).equals(word.count)
            with code.when(is_inside):
                layout.store(start, pixel.right, word.offset, word.count, value)
        with code.when(by_lanes or is_inside ^ 1), code.loop(first_lane, end_lane) as lane:
            layout.address(start, pixel.right, word.offset + lane).store(value.lane(lane))

    def _address(self, place: Place, width: int, pixel: Pixel, channel: Index) -> Value:
        index = place.layout.index(pixel.y, pixel.x, width)
        return place.layout.address(self.image(place, pixel.image), index, channel)
