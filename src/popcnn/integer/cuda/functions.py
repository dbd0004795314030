"""One kernel as a device function, which each of its blocks runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from popcnn.backends.rounding import divide_up
from popcnn.integer.cuda.spelling import Speller
from popcnn.integer.cuda.tiles import THREADS, WARPS, choose_tile, choose_weight_tile
from popcnn.integer.numbers import INT32
from popcnn.integer.program.kernel import (
    Direction,
    Kernel,
    Level,
    Op,
    Product,
    padded,
)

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


class _Writer(Speller):
    """Costly uniform instructions run on the block's first threads, its *leaders*.

    Each has one channel. They leave their results in shared memory, while the loads of all the
    threads are under way.
    """

    def __init__(self, kernel: Kernel, multiprocessors: int) -> None:
        super().__init__(kernel)
        self._all = dict(enumerate(kernel.instructions))
        self._uniform = {i: each for i, each in self._all.items() if each.is_uniform}
        self._tile = choose_tile(kernel, multiprocessors) if kernel.pixels else None
        ops = [x.op for x in self._uniform.values() if x.level and x.op is not Op.LOAD]
        has_largest = any(each.op is Op.LARGEST for each in kernel.instructions)
        self._is_led = not self._tile or len(ops) > _FEW or Op.STORE in ops or has_largest
        self._vectors: set[int] = set()

    def write(self) -> Function:
        kernel, tile = self._kernel, self._tile
        if not tile:
            body = "\n".join(self._lead(f"block * {THREADS}", "true", []))
            return Function(body, divide_up(kernel.channels or 1, THREADS), self.shared_bytes)
        lines = [
            f"using Mine = Tile<{kernel.pixels}, {kernel.channels}, {tile.width}, {tile.rows}>;",
            "const Mine tile(block);",
            *(
                f"const Rows<{self.stored_type(each)}, Mine> m{i}(tile, slots[{each.slot}]);"
                for i, each in self._all.items()
                if each.op is Op.LOAD and each.level is Level.ELEMENT
            ),
            *(self._lead_and_share() if self._is_led else self._repeat_uniform()),
            *(self._convolve(kernel.product) if kernel.product else ()),
            *self._sweep(tile.width, tile.rows),
        ]
        return Function("\n".join(lines), tile.blocks, self.shared_bytes)

    def _repeat_uniform(self) -> Iterator[str]:
        for i, each in self._uniform.items():
            if each.op is Op.STORE:
                continue
            if each.level is Level.SCALAR:
                yield self.define(i)
            elif each.op is Op.LOAD:
                self._vectors.add(i)
                kind = self.stored_type(each)
                yield f"const auto m{i} = tile.vector<{kind}>(slots[{each.slot}]);"

    def _lead_and_share(self) -> Iterator[str]:
        read = {i for each in self._all.values() if not each.is_uniform for i in each.operands}
        wanted = sorted(read.intersection(self._uniform))
        stores, loads = [], []
        for i in wanted:
            each = self._all[i]
            if each.op is Op.CONSTANT:
                loads.append(self.define(i))
                continue
            kind, place = f"i{each.bits}", self.reserve(self.leaders if each.level else 1)
            shelf = f"shared_bytes({place})"
            if each.level:
                self._vectors.add(i)
                index = "tile.channel % THREADS / Mine::WIDTH"
                stores.append(f"at<{kind}>({shelf}, threadIdx.x) = v{i};")
                loads.append(
                    f"const auto m{i} = at<Vector<{kind}, Mine::WIDTH>>({shelf}, {index});"
                )
            else:
                stores.append(f"if (threadIdx.x == 0) at<{kind}>({shelf}, 0) = v{i};")
                loads.append(f"const {kind} v{i} = at<{kind}>({shelf}, 0);")
        first_channel = "tile.block_channel / THREADS * THREADS"
        yield from self._lead(first_channel, "block < Mine::ACROSS", stores)
        yield "__syncthreads();"
        yield from loads

    def _lead(self, first_channel: str, publishes: str, then: list[str]) -> Iterator[str]:
        last = max(self._kernel.channels - 1, 0)
        yield f"if (threadIdx.x < {self.leaders}) {{"
        yield f"const i32 channel = min(i32({first_channel} + threadIdx.x), {last});"
        # Loads come first, since none is moved across a barrier.
        results = [i for i, each in self._uniform.items() if each.op is not Op.STORE]
        yield from map(self.define, sorted(results, key=lambda i: bool(self._all[i].operands)))
        yield from then
        yield f"if ({publishes}) {{"
        yield from self._uniform_stores()
        yield "}}"
        if 32 < self.leaders < THREADS:
            # The others join the barriers of `largest`. racecheck cannot follow a barrier that some
            # warps pass while the rest wait at a later one.
            count = sum(each.op is Op.LARGEST for each in self._uniform.values())
            yield f"else {{ {'sync_team(1, THREADS); ' * count}}}"

    def _uniform_stores(self) -> Iterator[str]:
        for each in self._uniform.values():
            if each.op is Op.STORE:
                yield f"{self.place(each)} = v{each.operands[0]};"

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
            place = self.reserve(WARPS * (4 * count if each.level else 1))
            yield f"Total<{_FOLDS[each.op]}, i{32 if fits else 64}, {count}, {place}> t{i};"
        yield "#pragma unroll\nfor (int row = 0; row < Mine::ROWS; ++row) {"
        yield "if (!tile.has(row)) break;\nconst i32 pixel = tile.pixel(row);"
        for i, each in looped.items():
            if each.level is Level.PIXEL:
                yield self.define(i)
            elif each.op is Op.LOAD_PIXEL:
                self._vectors.add(i)
                source = f"slots[{each.slot}], v{each.operands[0]}"
                yield f"const auto m{i} = tile.vector<{self.stored_type(each)}>({source});"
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
                yield self.define(i)
        yield "}"
        for i, each in stores.items():
            kind = self.stored_type(each)
            packed = f"Vector<{kind}, Mine::WIDTH>::pack(s{i})"
            yield f"tile.vector<{kind}>(slots[{each.slot}], pixel) = {packed};"
        yield "}"
        if not self._is_led:
            yield from ("if (block == 0 && threadIdx.x == 0) {", *self._uniform_stores(), "}")
        if totals:
            yield from (*(f"t{i}.park();" for i in totals), "__syncthreads();")
        for depositor, (i, each) in enumerate(totals.items()):
            yield f"t{i}.deposit({depositor}, slots[{each.slot}], tile.block_channel);"


def _axes(product: Product) -> list[str]:
    pairs = product.input_size, product.output_size, product.window, product.stride, product.padding
    return [f"Axis<{_listed(numbers)}>" for numbers in zip(*pairs, strict=True)]


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
