"""One kernel as a device function, which each of its blocks runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from popcnn.backends.rounding import divide_up, round_up
from popcnn.integer.cuda.tiles import THREADS, WARPS, choose_tile, choose_weight_tile
from popcnn.integer.numbers import INT32
from popcnn.integer.program.kernel import (
    EFFECTS,
    Direction,
    Instruction,
    Kernel,
    Level,
    Op,
    Product,
    padded,
)

_TYPES = {"uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"}
_SPELLINGS = {
    Op.PIXEL: "pixel",
    Op.CHANNEL: "channel",
    Op.PRODUCT: "sums[row][j]",
    Op.ADD: "add({}, {})",
    Op.SUBTRACT: "subtract({}, {})",
    Op.MULTIPLY: "multiply({}, {})",
    Op.MULTIPLY_WIDE: "multiply_wide({}, {})",
    Op.DIVIDE: "divide({}, {})",
    Op.AND: "{} & {}",
    Op.XOR: "{} ^ {}",
    Op.SHIFT_LEFT: "bits({}) << {}",
    Op.SHIFT_RIGHT: "{} >> {}",
    Op.SHIFT_RIGHT_UNSIGNED: "bits({}) >> {}",
    Op.MINIMUM: "min({}, {})",
    Op.MAXIMUM: "max({}, {})",
    Op.ABSOLUTE: "absolute({})",
    Op.IF_LESS: "{} < {} ? {} : {}",
    Op.CAST: "{}",
    Op.BIT_LENGTH: "bit_length({})",
}
_FOLDS = {Op.ADD_INTO: "Sum", Op.MAXIMUM_INTO: "Maximum"}
_FEW = 4  # channel instructions, which each thread can afford to repeat for its own channels


@dataclass(frozen=True)
class Function:
    body: str  # it sees `slots` and `block`
    blocks: int
    shared_bytes: int


def write_function(kernel: Kernel, multiprocessors: int) -> Function:
    if not (product := kernel.product) or product.direction is not Direction.WEIGHTS:
        return _Writer(kernel, multiprocessors).write()
    tile = choose_weight_tile(product, multiprocessors)
    pixels = product.images * math.prod(product.output_size)
    sizes = pixels, padded(product.in_channels), padded(product.out_channels)
    settings = _listed([*_axes(product), *sizes, tile.tall, tile.wide, tile.share])
    body = f"sum_weight_gradients<{settings}>(block, slots[0], slots[1], slots[2]);"
    return Function(body, tile.blocks, tile.shared_bytes)


class _Writer:
    """Instruction `i` gives `v{i}`, after `m{i}` if that comes from a vector in memory.

    Uniform instructions that are costly run on the block's first threads, its *leaders*, one to a
    channel. They leave their results in shared memory, while the others' loads are under way.
    """

    def __init__(self, kernel: Kernel, multiprocessors: int) -> None:
        self._kernel, self._all = kernel, dict(enumerate(kernel.instructions))
        self._uniform = {i: each for i, each in self._all.items() if each.is_uniform}
        self._tile = choose_tile(kernel, multiprocessors) if kernel.pixels else None
        self._leaders = min(round_up(kernel.channels or 1, 32), THREADS)
        self._shared_bytes = 0
        ops = [x.op for x in self._uniform.values() if x.level and x.op is not Op.LOAD]
        has_largest = any(each.op is Op.LARGEST for each in kernel.instructions)
        self._is_led = not self._tile or len(ops) > _FEW or Op.STORE in ops or has_largest
        self._vectors: set[int] = set()

    def write(self) -> Function:
        kernel, tile = self._kernel, self._tile
        if not tile:
            body = "\n".join(self._lead(f"block * {THREADS}", "true", []))
            return Function(body, divide_up(kernel.channels or 1, THREADS), self._shared_bytes)
        lines = [
            f"using Mine = Tile<{kernel.pixels}, {kernel.channels}, {tile.width}, {tile.rows}>;",
            "const Mine tile(block);",
            *(
                f"const Rows<{self._type(each)}, Mine> m{i}(tile, slots[{each.slot}]);"
                for i, each in self._all.items()
                if each.op is Op.LOAD and each.level is Level.ELEMENT
            ),
            *(self._lead_and_share() if self._is_led else self._repeat_uniform()),
            *(self._convolve(kernel.product) if kernel.product else ()),
            *self._sweep(tile.width, tile.rows),
        ]
        return Function("\n".join(lines), tile.blocks, self._shared_bytes)

    def _repeat_uniform(self) -> Iterator[str]:
        for i, each in self._uniform.items():
            if each.op is Op.STORE:
                continue
            if each.level is Level.SCALAR:
                yield self._define(i)
            elif each.op is Op.LOAD:
                self._vectors.add(i)
                yield f"const auto m{i} = tile.vector<{self._type(each)}>(slots[{each.slot}]);"

    def _lead_and_share(self) -> Iterator[str]:
        read = {i for each in self._all.values() if not each.is_uniform for i in each.operands}
        wanted = sorted(read.intersection(self._uniform))
        stores, loads = [], []
        for i in wanted:
            each = self._all[i]
            if each.op is Op.CONSTANT:
                loads.append(self._define(i))
                continue
            kind, place = f"i{each.bits}", self._reserve(self._leaders if each.level else 1)
            shelf = f"shared_bytes({place})"
            stores.append(f"at<{kind}>({shelf}, {'threadIdx.x' if each.level else 0}) = v{i};")
            if each.level:
                self._vectors.add(i)
                vector, index = (
                    f"Vector<{kind}, Mine::WIDTH>",
                    "tile.channel % THREADS / Mine::WIDTH",
                )
                loads.append(f"const auto m{i} = at<{vector}>({shelf}, {index});")
            else:
                loads.append(f"const {kind} v{i} = at<{kind}>({shelf}, 0);")
        yield from self._lead(
            "tile.block_channel / THREADS * THREADS", "block < Mine::ACROSS", stores
        )
        yield "__syncthreads();"
        yield from loads

    def _lead(self, first_channel: str, publishes: str, then: list[str]) -> Iterator[str]:
        last = max(self._kernel.channels - 1, 0)
        yield f"if (threadIdx.x < {self._leaders}) {{"
        yield f"const i32 channel = min(i32({first_channel} + threadIdx.x), {last});"
        # Loads come first, since none is moved across a barrier.
        results = [i for i, each in self._uniform.items() if each.op is not Op.STORE]
        yield from map(self._define, sorted(results, key=lambda i: bool(self._all[i].operands)))
        yield from then
        yield f"if ({publishes}) {{"
        yield from self._uniform_stores()
        yield "}}"

    def _uniform_stores(self) -> Iterator[str]:
        for each in self._uniform.values():
            if each.op is Op.STORE:
                yield f"{self._place(each)} = v{each.operands[0]};"

    def _convolve(self, product: Product) -> Iterator[str]:
        is_forward = product.direction is Direction.FORWARD
        depth = padded(product.in_channels if is_forward else product.out_channels)
        yield "i32 sums[Mine::ROWS][Mine::WIDTH];"
        settings = _listed([int(is_forward), *_axes(product), depth])
        yield f"convolve<{settings}>(tile, slots[0], slots[1], sums);"

    def _sweep(self, width: int, rows: int) -> Iterator[str]:
        looped = {i: each for i, each in self._all.items() if not each.is_uniform}
        totals = {i: each for i, each in looped.items() if each.op in _FOLDS}
        stores = {i: each for i, each in looped.items() if each.op is Op.STORE}
        for i, each in totals.items():
            count = width if each.level else 1
            fits = each.bits == 32 and each.number * rows * 32 * width // count <= INT32
            place = self._reserve(WARPS * (4 * count if each.level else 1))
            yield f"Total<{_FOLDS[each.op]}, i{32 if fits else 64}, {count}, {place}> t{i};"
        yield "#pragma unroll\nfor (int row = 0; row < Mine::ROWS; ++row) {"
        yield "if (!tile.has(row)) break;\nconst i32 pixel = tile.pixel(row);"
        for i, each in looped.items():
            if each.level is Level.PIXEL:
                yield self._define(i)
            elif each.op is Op.LOAD_PIXEL:
                self._vectors.add(i)
                source = f"slots[{each.slot}], v{each.operands[0]}"
                yield f"const auto m{i} = tile.vector<{self._type(each)}>({source});"
        yield from (f"i{each.bits} s{i}[Mine::WIDTH];" for i, each in stores.items())
        yield "#pragma unroll\nfor (int j = 0; j < Mine::WIDTH; ++j) {"
        yield "const i32 channel = tile.channel + j;"
        for i, each in self._all.items():
            if i in totals:
                yield f"t{i}.fold(j, v{each.operands[0]});"
            elif i in stores:
                yield f"s{i}[j] = v{each.operands[0]};"
            elif i in self._vectors:
                yield f"const i{each.bits} v{i} = m{i}[j];"
            elif each.level is Level.ELEMENT or (each.level is Level.CHANNEL and not self._is_led):
                yield self._define(i)
        yield "}"
        for i, each in stores.items():
            kind = self._type(each)
            packed = f"Vector<{kind}, Mine::WIDTH>::pack(s{i})"
            yield f"tile.vector<{kind}>(slots[{each.slot}], pixel) = {packed};"
        yield "}"
        if not self._is_led:
            yield from ("if (block == 0 && threadIdx.x == 0) {", *self._uniform_stores(), "}")
        if totals:
            yield from (*(f"t{i}.park();" for i in totals), "__syncthreads();")
        for depositor, (i, each) in enumerate(totals.items()):
            yield f"t{i}.deposit({depositor}, slots[{each.slot}], tile.block_channel);"

    def _define(self, i: int) -> str:
        each = self._all[i]
        assert each.op not in EFFECTS
        names = [f"v{operand}" for operand in each.operands]
        if each.op is Op.CONSTANT:
            value = f"{each.number % 2**each.bits:#x}ull"
        elif each.op is Op.LOAD and each.level is Level.ELEMENT:
            value = f"m{i}.rows[row][j]"
        elif each.op in (Op.LOAD, Op.GATHER):
            value = self._place(each)
        elif each.op is Op.LARGEST:
            value = self._largest(each.operands[0])
        else:
            value = _SPELLINGS[each.op].format(*names)
        return f"const i{each.bits} v{i} = {value};"

    def _largest(self, operand: int) -> str:
        """With more channels than leaders, each computes the operand again for several."""
        own, channels = f"v{operand}", self._kernel.channels
        if channels > THREADS:
            cone = {operand}
            for i in reversed(range(operand + 1)):
                if i in cone:
                    cone.update(x for x in self._all[i].operands if self._all[x].level)
            steps = "\n".join(map(self._define, sorted(cone)))
            own = f"largest_of_own<{channels}>([&](i32 channel) {{\n{steps}\nreturn {own}; }})"
        return f"largest<{self._leaders}>({own}, {self._reserve(WARPS)})"

    def _place(self, each: Instruction) -> str:
        index = "channel" if each.level else "0"
        index = f"v{each.operands[0]}" if each.op is Op.GATHER else index
        return f"at<{self._type(each)}>(slots[{each.slot}], {index})"

    def _type(self, each: Instruction) -> str:
        return _TYPES[self._kernel.slots[each.slot]]

    def _reserve(self, count: int) -> int:
        """The offset of room in shared memory for that many values."""
        offset = self._shared_bytes
        self._shared_bytes += round_up(8 * count, 16)
        return offset


def _axes(product: Product) -> list[str]:
    pairs = product.input_size, product.output_size, product.window, product.stride, product.padding
    return [f"Axis<{_listed(numbers)}>" for numbers in zip(*pairs, strict=True)]


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
