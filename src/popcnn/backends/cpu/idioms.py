"""The few operations that portable IR cannot ask for, spelled for each instruction set."""

from __future__ import annotations

from popcnn.backends.cpu.ir import I8, I16, I32, VOID, Function, Value, concatenate
from popcnn.backends.cpu.target import Target

# For each idiom: (CPU feature, bytes in a vector, intrinsic), widest first.
_LOOK_UP = (
    ("avx512bw", 64, "llvm.x86.avx512.pshuf.b.512"),
    ("avx2", 32, "llvm.x86.avx2.pshuf.b"),
    ("ssse3", 16, "llvm.x86.ssse3.pshuf.b.128"),
    ("neon", 16, "llvm.aarch64.neon.tbl1.v16i8"),
)
_MULTIPLY_BYTE_PAIRS = (
    ("avx512bw", 64, "llvm.x86.avx512.pmaddubs.w.512"),
    ("avx2", 32, "llvm.x86.avx2.pmadd.ub.sw"),
    ("ssse3", 16, "llvm.x86.ssse3.pmadd.ub.sw.128"),
)
_LOOK_UP_FLOATS = (
    ("avx512f", 64, "llvm.x86.avx512.permvar.sf.512"),
    ("avx2", 32, "llvm.x86.avx2.permps"),
)
_MULTIPLY_SHORT_PAIRS = (
    ("avx512bw", 64, "llvm.x86.avx512.pmaddw.d.512"),
    ("avx2", 32, "llvm.x86.avx2.pmadd.wd"),
    ("sse2", 16, "llvm.x86.sse2.pmadd.wd"),
)
_ADD_BYTE_QUADS = (
    ("avx512vnni", 64, "llvm.x86.avx512.vpdpbusd.512"),
    ("avxvnni", 32, "llvm.x86.avx512.vpdpbusd.256"),
    ("dotprod", 16, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)

# As an index, this looks up 0.
NO_ENTRY = 0x80


def can_look_up(target: Target) -> bool:
    return any(feature in target.features for feature, _, _ in _LOOK_UP)


def look_up(target: Target, table: Value, indices: Value) -> Value:
    """`table[index]` for each byte: the table has 16 bytes, and an index is 0-15 or NO_ENTRY."""
    return _permute(target, _LOOK_UP, table, indices)


def can_look_up_floats(target: Target) -> bool:
    return target.isa.vector_bytes >= 32 and "avx2" in target.features


def look_up_floats(target: Target, table: Value, indices: Value) -> Value:
    """`table[index]` for each 32-bit lane, from a table of 8 floats."""
    return _permute(target, _LOOK_UP_FLOATS, table, indices)


def multiply_byte_pairs(target: Target, unsigned: Value, signs: Value) -> Value:
    """Multiplies unsigned bytes by -1, 0 or 1, and adds neighbours into 16-bit lanes."""
    if name := _spelling(target, _MULTIPLY_BYTE_PAIRS, unsigned.type.size):
        return unsigned.code.intrinsic(name, I16 * (unsigned.type.lanes // 2), unsigned, signs)
    x, w = unsigned.as_lanes(I16), signs.as_lanes(I16)
    return (x & 0xFF) * (w << 8).binary("ashr", 8) + (x >> 8) * w.binary("ashr", 8)


def add_short_pairs(target: Target, shorts: Value) -> Value:
    """Adds neighbouring signed 16-bit lanes into 32-bit lanes."""
    if "avx2" in target.features and shorts.type.size == 32:
        ones = shorts.code.value(1, shorts.type)
        return shorts.code.intrinsic("llvm.x86.avx2.pmadd.wd", I32 * 8, shorts, ones)
    words = shorts.as_lanes(I32)
    return (words << 16).binary("ashr", 16) + words.binary("ashr", 16)


def multiply_short_pairs(target: Target, x: Value, w: Value) -> Value:
    """Multiplies the signed halves of 32-bit lanes, and adds each lane's two products."""
    if name := _spelling(target, _MULTIPLY_SHORT_PAIRS, x.type.size):
        return x.code.intrinsic(name, x.type, x.as_lanes(I16), w.as_lanes(I16))
    return _sum_of_products(x.as_lanes(I16), w.as_lanes(I16), signed=True)


def has_byte_quads(target: Target) -> bool:
    """A lowered path takes them too, so that any CPU can test their layout and their sums."""
    if not target.is_native:
        return target.isa.name != "avx2"
    spelling = _spelling(target, _ADD_BYTE_QUADS, target.isa.vector_bytes)
    return spelling is not None and target.isa.name != "generic"


def has_signed_quads(target: Target) -> bool:
    return target.isa.name == "neon"


def add_byte_quads(target: Target, sums: Value, x: Value, w: Value) -> Value:
    """Adds each 32-bit lane's four products, with no saturation. The bytes of `w` are signed."""
    signed, name = has_signed_quads(target), _spelling(target, _ADD_BYTE_QUADS, x.type.size)
    if name is None:
        return sums + _sum_of_products(x.as_lanes(I8), w.as_lanes(I8), signed)
    factors = (x.as_lanes(I8), w.as_lanes(I8)) if signed else (x, w)
    return x.code.intrinsic(name, sums.type, sums, *factors)


def pause(target: Target, code: Function) -> None:
    """Tells the core that this is a waiting loop."""
    if "sse2" in target.features:
        code.intrinsic("llvm.x86.sse2.pause", VOID)
    elif "neon" in target.features:
        code.intrinsic("llvm.aarch64.isb", VOID, code.value(15, I32))


def _spelling(target: Target, spellings: tuple[tuple[str, int, str], ...], size: int) -> str | None:
    usable = (name for need, width, name in spellings if need in target.features and width == size)
    return next(usable, None)


def _sum_of_products(x: Value, w: Value, signed: bool) -> Value:
    """For each 32 bits, the sum of the products of their narrower lanes."""
    parts = I32.bits // x.type.bits
    picks = [range(part, x.type.lanes, parts) for part in range(parts)]
    first, *rest = (x.shuffle(p).to(I32, signed) * w.shuffle(p).to(I32) for p in picks)
    return sum(rest, first)


def _permute(
    target: Target, spellings: tuple[tuple[str, int, str], ...], table: Value, indices: Value
) -> Value:
    """Takes the widest instruction that the CPU has, several times if the vector is wider."""
    usable = (row for row in spellings if row[0] in target.features and row[1] <= indices.type.size)
    _, size, name = next(usable)
    repeated = table.shuffle(list(range(table.type.lanes)) * (size // table.type.size))
    width = repeated.type.lanes
    parts = [indices.shuffle(range(i, i + width)) for i in range(0, indices.type.lanes, width)]
    return concatenate([table.code.intrinsic(name, repeated.type, repeated, p) for p in parts])
