"""The trainer's phases as launches, and their CUDA C++. It needs no GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from popcnn.backends.cuda.codegen.launch_plan import MAX_SLOTS
from popcnn.backends.cuda.codegen.source import instantiate, with_headers
from popcnn.backends.rounding import divide_up, round_up
from popcnn.integer.numbers import INT32, MAX_TERMS
from popcnn.integer.program.kernel import (
    EFFECTS,
    Call,
    Direction,
    Instruction,
    Kernel,
    Level,
    Op,
    Phase,
    Product,
    padded,
)

THREADS = 256
_WARPS = THREADS // 32
_MOST_ELEMENTS = 32  # of a thread
_LONG_KERNEL = 100  # instructions for each element, past which a thread has one row
_BLOCK_COST = 6  # of starting a block and of its totals, in elements of each thread
_FEW = 4  # channel instructions, which each thread can afford to repeat for its own channels

_FOLDS = {Op.ADD_INTO: "Sum", Op.MAXIMUM_INTO: "Maximum"}
_TYPES = {"uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"}
_EXPRESSIONS = {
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


def bundle(phase: Phase, multiprocessors: int) -> Iterator[tuple[Bundle, list[int]]]:
    """A phase as the fewest launches that hold its arguments, each with its calls' addresses."""
    pending: dict[Kernel, list[Call]] = {}
    slots = 0
    for call in phase:
        if slots + len(call.addresses) > MAX_SLOTS:
            yield _bundled(pending, multiprocessors)
            pending, slots = {}, 0
        pending.setdefault(call.kernel, []).append(call)
        slots += len(call.addresses)
    if pending:
        yield _bundled(pending, multiprocessors)


def _bundled(calls: dict[Kernel, list[Call]], multiprocessors: int) -> tuple[Bundle, list[int]]:
    members = tuple((kernel, len(same)) for kernel, same in calls.items())
    addresses = [address for same in calls.values() for call in same for address in call.addresses]
    return Bundle(members, multiprocessors), addresses


def write_unit(kernels: Sequence[str]) -> str:
    header = (resources.files("popcnn.integer.cuda") / "training.cuh").read_text()
    return "\n".join([with_headers([], {"THREADS": THREADS}), header, *kernels])


@dataclass(frozen=True)
class Bundle:
    """One launch's kernels, each with its count of calls. Each call has blocks of its own."""

    members: tuple[tuple[Kernel, int], ...]
    multiprocessors: int

    @functools.cached_property
    def _functions(self) -> list[_Function]:
        return [_write_function(kernel, self.multiprocessors) for kernel, _ in self.members]

    @property
    def blocks(self) -> int:
        pairs = zip(self._functions, self.members, strict=True)
        return sum(function.blocks * calls for function, (_, calls) in pairs)

    @property
    def shared_bytes(self) -> int:
        return max(function.shared_bytes for function in self._functions)

    def write(self, name: str) -> str:
        branches, first_block, first_slot = [], 0, 0
        for function, (kernel, calls) in zip(self._functions, self.members, strict=True):
            stop = first_block + function.blocks * calls
            index = f"(blockIdx.x - {first_block})"
            call = f"{index} / {function.blocks}" if calls > 1 else "0"
            branches += [
                f"if (blockIdx.x < {stop}) {{",
                f"const u32 block = {index}{f' % {function.blocks}' if calls > 1 else ''};",
                f"char* const* slots = call.slots + {first_slot} + {call} * {len(kernel.slots)};",
                function.body,
                "return;\n}",
            ]
            first_block, first_slot = stop, first_slot + len(kernel.slots) * calls
        opening = f"PAIRED_KERNEL({name}, THREADS, Call<{first_slot}>) {{"
        # It does not release the next kernel early, whose blocks would crowd onto the few
        # multiprocessors that have room.
        return "\n".join([opening, "await_previous_kernel();", *branches, "}"])


@dataclass(frozen=True)
class _Function:
    """One kernel as device code, which each of its blocks runs."""

    body: str  # it sees `slots` and `block`
    blocks: int
    shared_bytes: int


def _write_function(kernel: Kernel, multiprocessors: int) -> _Function:
    if kernel.product and kernel.product.direction is Direction.WEIGHTS:
        return _weight_gradients(kernel.product, multiprocessors)
    return _Emitter(kernel, multiprocessors).write()


def _weight_gradients(product: Product, multiprocessors: int) -> _Function:
    """training.cuh says what `tall`, `wide` and `share` mean."""
    depth, filters = padded(product.in_channels), padded(product.out_channels)
    pixels = product.images * math.prod(product.output_size)
    groups = divide_up(math.prod(product.window) * depth, 32)
    tall, wide = (1, 4 if groups > 2 else 2) if filters % 32 else (2, 2 if groups > 1 else 1)
    tiles = filters // (16 * tall) * divide_up(groups, wide)
    # One block on each multiprocessor: the other product of its phase needs room too.
    shares = max(multiprocessors // tiles, 1)
    share = min(round_up(divide_up(pixels, shares), THREADS), MAX_TERMS // THREADS * THREADS)
    settings = (*_axes(product), pixels, depth, filters, tall, wide, share)
    body = instantiate("sum_weight_gradients", *settings) + "(block, slots[0], slots[1], slots[2]);"
    return _Function(body, tiles * divide_up(pixels, share), 4 * (16 * tall * wide) * 33)


class _Emitter:
    """Instruction `i` gives `v{i}`, after `m{i}` if that comes from a vector in memory.

    Costly uniform instructions run on the block's first threads, its *leaders*. Each has one
    channel. They leave their results in shared memory, while all the threads' loads are under way.
    """

    def __init__(self, kernel: Kernel, multiprocessors: int) -> None:
        self._kernel = kernel
        self._leaders = min(round_up(kernel.channels or 1, 32), THREADS)
        self._shared_bytes = 0
        self._all = dict(enumerate(kernel.instructions))
        self._uniform = {i: each for i, each in self._all.items() if each.is_uniform}
        self._tile = _choose_tile(kernel, multiprocessors) if kernel.pixels else None
        ops = [x.op for x in self._uniform.values() if x.level and x.op is not Op.LOAD]
        has_largest = any(each.op is Op.LARGEST for each in kernel.instructions)
        self._is_led = not self._tile or len(ops) > _FEW or Op.STORE in ops or has_largest
        self._vectors: set[int] = set()

    def write(self) -> _Function:
        kernel, tile = self._kernel, self._tile
        if not tile:
            body = "\n".join(self._lead(f"block * {THREADS}", "true", []))
            return _Function(body, divide_up(kernel.channels or 1, THREADS), self._shared_bytes)
        lines = [
            f"using Mine = Tile<{kernel.pixels}, {kernel.channels}, {tile.width}, {tile.rows}>;",
            "const Mine tile(block);",
            *(
                f"const Rows<{self._stored_type(each)}, Mine> m{i}(tile, slots[{each.slot}]);"
                for i, each in self._all.items()
                if each.op is Op.LOAD and each.level is Level.ELEMENT
            ),
            *(self._lead_and_share() if self._is_led else self._repeat_uniform()),
            *(self._convolve(kernel.product) if kernel.product else ()),
            *self._sweep(tile.width, tile.rows),
        ]
        return _Function("\n".join(lines), tile.blocks, self._shared_bytes)

    def _repeat_uniform(self) -> Iterator[str]:
        for i, each in self._uniform.items():
            if each.op is Op.STORE:
                continue
            if each.level is Level.SCALAR:
                yield self._define(i)
            elif each.op is Op.LOAD:
                self._vectors.add(i)
                kind = self._stored_type(each)
                yield f"const auto m{i} = tile.vector<{kind}>(slots[{each.slot}]);"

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
            room = f"shared_bytes({place})"
            if each.level:
                self._vectors.add(i)
                index = "tile.channel % THREADS / Mine::WIDTH"
                stores.append(f"at<{kind}>({room}, threadIdx.x) = v{i};")
                loads.append(f"const auto m{i} = at<Vector<{kind}, Mine::WIDTH>>({room}, {index});")
            else:
                stores.append(f"if (threadIdx.x == 0) at<{kind}>({room}, 0) = v{i};")
                loads.append(f"const {kind} v{i} = at<{kind}>({room}, 0);")
        first_channel = "tile.block_channel / THREADS * THREADS"
        yield from self._lead(first_channel, "block < Mine::ACROSS", stores)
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
        if 32 < self._leaders < THREADS:
            # The others join the barriers of `largest`. racecheck cannot follow a barrier that some
            # warps pass while the rest wait at a later one.
            count = sum(each.op is Op.LARGEST for each in self._uniform.values())
            yield f"else {{ {'sync_team(1, THREADS); ' * count}}}"

    def _uniform_stores(self) -> Iterator[str]:
        for each in self._uniform.values():
            if each.op is Op.STORE:
                yield f"{self._place(each)} = v{each.operands[0]};"

    def _convolve(self, product: Product) -> Iterator[str]:
        is_forward = product.direction is Direction.FORWARD
        depth = padded(product.in_channels if is_forward else product.out_channels)
        yield "i32 sums[Mine::ROWS][Mine::WIDTH];"
        function = instantiate("convolve", int(is_forward), *_axes(product), depth)
        yield f"{function}(tile, slots[0], slots[1], sums);"

    def _sweep(self, width: int, rows: int) -> Iterator[str]:
        looped = {i: each for i, each in self._all.items() if not each.is_uniform}
        totals = {i: each for i, each in looped.items() if each.op in _FOLDS}
        stores = {i: each for i, each in looped.items() if each.op is Op.STORE}
        for i, each in totals.items():
            count = width if each.level else 1
            fits = each.bits == 32 and each.number * rows * 32 * width // count <= INT32
            place = self._reserve(_WARPS * (4 * count if each.level else 1))
            yield f"Total<{_FOLDS[each.op]}, i{32 if fits else 64}, {count}, {place}> t{i};"
        yield "UNROLL for (int row = 0; row < Mine::ROWS; ++row) {"
        yield "if (!tile.has(row)) break;\nconst i32 pixel = tile.pixel(row);"
        for i, each in looped.items():
            if each.level is Level.PIXEL:
                yield self._define(i)
            elif each.op is Op.LOAD_PIXEL:
                self._vectors.add(i)
                source = f"slots[{each.slot}], v{each.operands[0]}"
                yield f"const auto m{i} = tile.vector<{self._stored_type(each)}>({source});"
        yield from (f"i{each.bits} s{i}[Mine::WIDTH];" for i, each in stores.items())
        yield "UNROLL for (int j = 0; j < Mine::WIDTH; ++j) {"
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
            kind = self._stored_type(each)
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
            value = _EXPRESSIONS[each.op].format(*names)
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
        return f"largest<{self._leaders}>({own}, {self._reserve(_WARPS)})"

    def _place(self, each: Instruction) -> str:
        index = "channel" if each.level else "0"
        index = f"v{each.operands[0]}" if each.op is Op.GATHER else index
        return f"at<{self._stored_type(each)}>(slots[{each.slot}], {index})"

    def _stored_type(self, each: Instruction) -> str:
        return _TYPES[self._kernel.slots[each.slot]]

    def _reserve(self, count: int) -> int:
        """The offset of room in shared memory for that many values."""
        offset = self._shared_bytes
        self._shared_bytes += round_up(8 * count, 16)
        return offset


def _axes(product: Product) -> list[str]:
    pairs = product.input_size, product.output_size, product.window, product.stride, product.padding
    return [instantiate("Axis", *axis) for axis in zip(*pairs, strict=True)]


@dataclass(frozen=True)
class _Tile:
    """How a kernel's elements are dealt to threads. training.cuh has the diagram."""

    width: int
    rows: int
    blocks: int


def _choose_tile(kernel: Kernel, multiprocessors: int) -> _Tile:
    """The one that leaves the busiest multiprocessor the least work."""
    is_long = sum(not each.is_uniform for each in kernel.instructions) > _LONG_KERNEL
    width = 4 if kernel.channels % 32 or is_long else 8
    least = 2 if kernel.product else 1  # a tensor core has 16 pixels
    most = least if is_long else _MOST_ELEMENTS // width

    def tile(rows: int) -> _Tile:
        down = divide_up(kernel.pixels, _WARPS * 8 * rows)
        return _Tile(width, rows, down * kernel.channels // (4 * width))

    def cost(tile: _Tile) -> int:
        return divide_up(tile.blocks, multiprocessors) * (tile.rows * width + _BLOCK_COST)

    return min(map(tile, range(least, most + 1, least)), key=cost)
