"""What the writers of one kernel share: its function, constants and scratch, and its tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

from popcnn.backends.cpu import ir, memory
from popcnn.backends.cpu.ir import F32, I1, I32, I64, POINTER, Index, Type, Value
from popcnn.backends.cpu.memory import WORD, Haloed, Owner, Packed, Place, Placement, number_type
from popcnn.backends.cpu.target import Target
from popcnn.backends.rounding import pad_last, round_up
from popcnn.graph.tensor import BINARY, Array, TensorType
from popcnn.plan.parts import Part
from popcnn.plan.stage import Plan, Stage

_FEW_THREADS = 4  # up to here, all numbers of threads share most of their code
# A store to planes is an instruction a lane, and LLVM takes minutes over thousands in a row.
_MOST_UNROLLED_STORES = 12


class Scope:
    """A kernel is `(operands, arrays, scratch, image, images, tile, first block, end block)`.

    Weights and buffers reach it through the table `operands`, so stages of one shape share code.
    `arrays` are the caller's. Images count from the start of the round.
    """

    def __init__(self, target: Target, threads: int, most_images: int) -> None:
        self.target, self.most_images = target, most_images  # in a tile
        self.threads = threads
        # The channels of a word. Without vectors, LLVM writes an epilogue once for each of them.
        self.word = WORD if target.isa.vector_bytes > I32.size else memory.LEAST_LANES
        self.tasks = 2 * max(threads, _FEW_THREADS)  # into which one image's stage should split
        self.code = target.function(*[POINTER] * 3, *[I64] * 5)
        self._table, self._arrays, self._scratch, *counts = self.code.parameters
        self._image, images, self.tile, self.first_block, self.end_block = counts
        self.images: Index = images if most_images > 1 else 1
        self.operands: list[Array | Place] = []
        self.scratch_size = 0
        self._pointers: dict[Hashable, Value] = {}
        self._keyed: list[Array] = []

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Value:
        """A pointer to an aligned array, which is made the first time that `key` is asked for."""
        if key not in self._pointers:
            self._add_operand(key, memory.aligned_copy(make()))
        return self._pointers[key]

    def shared(self, array: Array) -> Value:
        """A pointer to an aligned array that other stages read too, so it is not copied."""
        if id(array) not in self._pointers:
            self._add_operand(id(array), array)
        return self._pointers[id(array)]

    def key_of(self, array: Array) -> int:
        """Its `id`. The array is kept, or a later one could have the same."""
        self._keyed.append(array)
        return id(array)

    def constant_item(self, key: Hashable, numbers: Array, index: Index) -> Value:
        """`numbers[index]`, from a constant table of integers."""
        type = I32 if numbers.max() < 2**31 else I64
        return self.constant(key, lambda: numbers.astype(type.dtype)).item(index, type).to(I64)

    def tensor(self, place: Place, image: Index) -> Value:
        """A pointer to the values of one of the tile's images."""
        number = self._image + image
        if place not in self._pointers and place.owner is Owner.CALLER:
            with self.code.at_entry():
                self._pointers[place] = self._arrays.item(place.number, POINTER)
        elif place not in self._pointers:
            self._add_operand(place, place)
        start = self._pointers[place]
        is_one_image = place.owner in (Owner.THREAD, Owner.TILE)
        return start if is_one_image else start + number * place.layout.size

    def keep_in_scratch(self, place: Place, first_pixel: Index, pixels: int) -> None:
        """Gives a tensor room for so many of its pixels, from the first on."""
        size = place.layout.pixel_size
        self._pointers[place] = self.scratch(pixels * size) + first_pixel * -size

    def scratch(self, size: int) -> Value:
        """A pointer to aligned bytes of this thread's. They are not initialised."""
        with self.code.at_entry():
            start = self._scratch + self.scratch_size
        self.scratch_size += round_up(size, memory.ALIGNMENT)
        return start

    def _add_operand(self, key: Hashable, operand: Array | Place) -> None:
        with self.code.at_entry():
            self._pointers[key] = self._table.item(len(self.operands), POINTER)
        self.operands.append(operand)


@dataclass(frozen=True)
class Pixel:
    """It lies at column `x + right`. Neighbours share `x`, and so one address register."""

    image: Index  # in the tile
    y: Index  # in the map
    x: Index
    right: int = 0


@dataclass(frozen=True)
class Word:
    """Up to WORD channels, from `first + offset`. Neighbours share `first`, and so an address."""

    scope: Scope
    first: Index
    offset: int
    count: int

    @property
    def channel(self) -> Index:
        return self.first + self.offset

    @property
    def lanes(self) -> int:
        return memory.register_lanes(self.count)

    def table(self, key: object, make: Callable[[], Array], type: Type, row: Index = 0) -> Value:
        """These channels of a constant whose last axis is the channel. `row` is in elements."""
        scope = self.scope
        table = scope.constant(key, lambda: pad_last(make().astype(type.dtype), scope.word))
        start = table + (row + self.first) * type.size
        return (start + self.offset * type.size).load(type * self.lanes)

    def floats(self, values: Array) -> Value:
        return self.table(self.scope.key_of(values), lambda: values, F32)

    def integers(self, values: Array, type: Type) -> Value:
        """From one value, or one a channel. They wrap round to the type."""
        if values.min() == values.max():
            return self.scope.code.value(int(values[0]), type * self.lanes)
        return self.table((self.scope.key_of(values), type), lambda: values, type)

    def bits(self, passed: Value) -> Value:
        """Packs a comparison, with 0 for the lanes that hold no channel."""
        bits = self.scope.target.pack_bits(passed)
        return bits if self.count == self.lanes else bits & (1 << self.count) - 1


def as_floats(x: Value, tensor: TensorType) -> Value:
    if tensor.format != BINARY:
        return x.to(F32)
    return x.view(I1 * x.type.bits).choose(x.code.value(1.0, F32 * x.type.bits), -1.0)


class Access:
    """Reads and writes a word of one pixel for a stage, wherever its tensors lie."""

    def __init__(self, scope: Scope, plan: Plan, placement: Placement, stage: Stage) -> None:
        self.scope, self.plan, self.stage, self.types = scope, plan, stage, plan.types
        self.places = placement.tensors
        # For each of the stage's stores, where it goes and which channels it takes.
        self.destinations = [
            (placement.place_of(s), s.part or Part(s.name, 0, plan.types[s.name].channels))
            for s in stage.stores
        ]

    @property
    def is_plain(self) -> bool:
        """Whether each load and store is one instruction, so that they are cheap to unroll."""
        stage = self.stage
        return (
            not self.touches_planes
            and all(self.types[name].channels >= stage.domain.channels for name in stage.loads)
            and all(self._is_whole(part) and part.repeat == (1, 1) for _, part in self.destinations)
        )

    @property
    def touches_planes(self) -> bool:
        return any(place.layout.planes > 1 for place, _ in self._touched())

    def read(self, name: str, pixel: Pixel, word: Word) -> Value:
        """Channels that the tensor has. One of a single pixel serves all pixels."""
        tensor, place = self.types[name], self.places[name]
        if tensor.extent == (1, 1):
            pixel = Pixel(pixel.image, 0, 0)
        start = self._address(place, tensor, pixel, word.first)
        value = place.layout.load(start, pixel.right, word.offset, word.count)
        if tensor.format == BINARY:
            return value
        return value.to(number_type(tensor), signed=not tensor.format.is_unsigned)

    def read_one(self, name: str, pixel: Pixel, channel: Index) -> Value:
        """One channel, as a vector of one lane."""
        return self.read(name, pixel, Word(self.scope, channel, 0, 1)).resize(1)

    def load(self, name: str, pixel: Pixel, word: Word) -> Value:
        """An operand. A shortcut with fewer channels counts as 0 past its end."""
        code, tensor = self.scope.code, self.types[name]
        if tensor.channels >= self.stage.domain.channels:
            return self.read(name, pixel, word)
        value = code.variable(0, number_type(tensor) * word.lanes)
        left = code.value(tensor.channels - word.channel, I64)
        for count in sorted({word.count, min(tensor.channels % self.scope.word, word.count)} - {0}):
            with code.when(left >= count if count == word.count else left.equals(count)):
                value.set(self.read(name, pixel, replace(word, count=count)).resize(word.lanes))
        return value.get()

    def store(self, values: Mapping[str, Value], pixel: Pixel, word: Word) -> None:
        """Writes those of the values that the stage stores."""
        code = self.scope.code
        for store, (place, part) in zip(self.stage.stores, self.destinations, strict=True):
            if part.value not in values:
                continue
            value, tensor = values[part.value], self.types[store.name]
            if tensor.format != BINARY:
                value = value.to(place.layout.element)
            elif not isinstance(place.layout, Packed):
                value = as_floats(value, tensor)
            if part.repeat == (1, 1):
                self._store_part(place, part, tensor, pixel, word, value)
                continue
            down, across = part.repeat
            with code.loop(0, down) as row, code.loop(0, across) as column:
                y, x = pixel.y * down + row, (pixel.x + pixel.right) * across + column
                self._store_part(place, part, tensor, Pixel(pixel.image, y, x), word, value)

    def prefetch(self, pixel: Pixel, channel: Index) -> None:
        """Asks for the lines that a plain stage will load and store there."""
        for place, offset in self._touched():
            start = self._address(place, self.stage.domain, pixel, channel + offset)
            place.layout.address(start, pixel.right, 0).prefetch()

    def clear_halos(self, tiles: int) -> None:
        """Zeros the tile's share of each halo, since other tensors use the same memory."""
        scope, tile = self.scope, self.scope.tile
        for place in dict.fromkeys(place for place, _ in self.destinations):
            if isinstance(layout := place.layout, Haloed):
                gaps = layout.extent[0] + 1
                with (
                    scope.code.loop(0, scope.images) as image,
                    scope.code.loop(tile * gaps // tiles, (tile + 1) * gaps // tiles) as gap,
                ):
                    layout.clear_gap(scope.tensor(place, image), gap)

    def _touched(self) -> list[tuple[Place, int]]:
        """The tensors that the epilogue loads and stores, with its first channel in each."""
        loaded = [(self.places[name], 0) for name in self.stage.loads]
        return loaded + [(place, part.offset) for place, part in self.destinations]

    def _is_whole(self, part: Part) -> bool:
        return part.count == self.types[part.value].channels

    def _store_part(
        self, place: Place, part: Part, tensor: TensorType, pixel: Pixel, word: Word, value: Value
    ) -> None:
        code, layout = self.scope.code, place.layout
        start = self._address(place, tensor, pixel, word.first + (part.offset - part.first))
        by_lanes = layout.planes > 1 and len(self.stage.stores) > _MOST_UNROLLED_STORES
        if self._is_whole(part) and not by_lanes:
            layout.store(start, pixel.right, word.offset, word.count, value)
            return
        first_lane = ir.maximum(part.first - word.channel, 0)
        end_lane = ir.minimum(part.first + part.count - word.channel, word.count)
        if not by_lanes:
            is_inside = code.value(end_lane - first_lane, I64).equals(word.count)
            with code.when(is_inside):
                layout.store(start, pixel.right, word.offset, word.count, value)
        with code.when(by_lanes or is_inside ^ 1), code.loop(first_lane, end_lane) as lane:
            layout.address(start, pixel.right, word.offset + lane).store(value.lane(lane))

    def _address(self, place: Place, tensor: TensorType, pixel: Pixel, channel: Index) -> Value:
        index = place.layout.index(pixel.y, pixel.x, tensor.extent[1])
        return place.layout.address(self.scope.tensor(place, pixel.image), index, channel)
