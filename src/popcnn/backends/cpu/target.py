"""The CPU that code is generated for, and the instructions that portable IR cannot ask for.

A new instruction set is a row of `INSTRUCTION_SETS`, and its intrinsics in the tables below.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from popcnn.backends.cpu.ir import (
    BF16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    VOID,
    Function,
    Type,
    Value,
    concatenate,
    integer,
)


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bytes: int
    registers: int
    needs: frozenset[str] = frozenset()  # LLVM's names for CPU features
    excludes: str = ""  # a feature that this path leaves unused, with all that builds on it
    has_lookup: bool = False  # whether table lookup can beat its popcount
    has_tiles: bool = False  # AMX's registers of matrices
    unrolls: bool = True  # whether a register tile's loop may take several steps a pass
    has_vpadd: bool = False  # 32-bit Arm's sum of neighbouring lanes


_AVX512 = frozenset({"avx512f", "avx512bw", "avx512vl"})
_AMX = _AVX512 | {"amx-tile", "amx-int8", "amx-bf16"}

# The first that a CPU has is its default, so those after "generic" run only when asked for.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512", 64, 32, _AVX512, has_lookup=True),
        InstructionSet("avx2", 32, 16, frozenset({"avx2", "fma"}), "avx512f", has_lookup=True),
        InstructionSet("neon", 16, 32, frozenset({"neon"})),
        InstructionSet("generic", 16, 16, excludes="avx"),
        InstructionSet("amx", 64, 32, _AMX, has_lookup=True, has_tiles=True),
    )
}

# Only for exports. Its vectors are its 32-bit registers.
CORTEX_M4 = InstructionSet("cortex-m4", 4, 14, frozenset({"dsp"}))
# Only for exports. V8 has 15 of x86's registers, and may load all that a pass of a loop reads
# before it multiplies. So a pass is one step, and a tile leaves room for all of that step's input.
SIMD128 = InstructionSet("simd128", 16, 12, frozenset({"simd128"}), has_lookup=True, unrolls=False)

# For each operation: (CPU feature, bytes in a vector, intrinsic), widest first.
_Intrinsics = tuple[tuple[str, int, str], ...]

_LOOK_UP = (
    ("avx512bw", 64, "llvm.x86.avx512.pshuf.b.512"),
    ("avx2", 32, "llvm.x86.avx2.pshuf.b"),
    ("ssse3", 16, "llvm.x86.ssse3.pshuf.b.128"),
    ("neon", 16, "llvm.aarch64.neon.tbl1.v16i8"),
    ("simd128", 16, "llvm.wasm.swizzle"),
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
    ("simd128", 16, "llvm.wasm.dot"),
)
_DOT_PRODUCT = (
    ("avx512vnni", 64, "llvm.x86.avx512.vpdpbusd.512"),
    ("avxvnni", 32, "llvm.x86.avx512.vpdpbusd.256"),
    ("dotprod", 16, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)
_SHORT_DOT_PRODUCT = (
    ("avx512vnni", 64, "llvm.x86.avx512.vpdpwssd.512"),
    ("avxvnni", 32, "llvm.x86.avx512.vpdpwssd.256"),
)

# As an index, this looks up 0.
NO_ENTRY = 0x80


@dataclass(frozen=True)
class Target:
    """A code path, and the CPU that its IR is lowered for. That CPU may lack the path."""

    isa: InstructionSet
    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str] = frozenset()  # a virtual machine can hide what `cpu` implies
    uses_bf16: bool = False  # whether float32 products may round their operands to bfloat16
    index: Type = I64  # an integer as wide as a pointer
    widest_float: Type = F64  # that it has instructions for
    scalar_floats: bool = False  # whether epilogues avoid the vector unit's float arithmetic

    @property
    def is_native(self) -> bool:
        return self.isa.needs <= self.features

    @property
    def is_wasm(self) -> bool:
        return self.isa == SIMD128

    @property
    def counts_words(self) -> bool:
        """Whether to count bits in 32-bit lanes. Elsewhere it is faster in bytes."""
        return self.isa.vector_bytes == 64 and (
            "avx512vpopcntdq" in self.features or not self.is_native
        )

    @property
    def llvm_features(self) -> str:
        excluded = self.features & {self.isa.excludes}
        flags = [f"+{name}" for name in sorted(self.features)]
        return ",".join(flags + [f"-{name}" for name in sorted(self.absent | excluded)])

    @property
    def description(self) -> str:
        lowered = "" if self.is_native else ", lowered for a CPU that lacks it"
        return f"{self.cpu}, {self.isa.name}{', bf16' * self.uses_bf16}{lowered}"

    @property
    def can_look_up(self) -> bool:
        return any(feature in self.features for feature, _, _ in _LOOK_UP)

    @property
    def can_look_up_64_bytes(self) -> bool:
        """A lowered path emulates it with shorter tables."""
        is_lowered = not self.is_native and self.can_look_up
        return self.isa.vector_bytes == 64 and ("avx512vbmi" in self.features or is_lowered)

    @property
    def can_look_up_floats(self) -> bool:
        return self.isa.vector_bytes >= 32 and "avx2" in self.features

    @property
    def has_dot_product(self) -> bool:
        """Of four bytes. A lowered path emulates it, so that any CPU can test its kernels."""
        if not self.is_native:
            return self.isa.name != "avx2"
        intrinsic = self._intrinsic(_DOT_PRODUCT, self.isa.vector_bytes)
        return intrinsic is not None and self.isa.name != "generic"

    @property
    def has_vnni(self) -> bool:
        return self.has_dot_product and not self.has_signed_dot_product

    @property
    def has_bf16(self) -> bool:
        """A lowered path emulates it, as it does the dot product."""
        return self.isa.vector_bytes == 64 and ("avx512bf16" in self.features or not self.is_native)

    @property
    def has_signed_dot_product(self) -> bool:
        """Arm's takes signed input, and x86's unsigned."""
        return self.isa.name == "neon"

    def function(self, *parameters: Type, returns: Type = VOID) -> Function:
        """One whose arithmetic keeps to what this CPU has."""
        code = Function(*parameters, returns=returns, index=self.index)
        code.scalar_floats, code.widest_float = self.scalar_floats, self.widest_float
        code.is_wasm = self.is_wasm
        return code

    def look_up(self, table: Value, indices: Value) -> Value:
        """`table[index]` for each byte. The table has 64 bytes; or 16, and NO_ENTRY is an index."""
        if table.type.size == 16:
            return self._permute(_LOOK_UP, table, indices)
        if "avx512vbmi" in self.features:
            return table.code.intrinsic(
                "llvm.x86.avx512.permvar.qi.512", table.type, table, indices
            )
        found = table.code.value(0, table.type)
        for first in range(0, 64, 16):
            part = self.look_up(table.shuffle(range(first, first + 16)), indices & 15)
            found = (indices >= first).choose(part, found)
        return found

    def look_up_floats(self, table: Value, indices: Value) -> Value:
        """`table[index]` for each 32-bit lane, from a table of 8 floats."""
        return self._permute(_LOOK_UP_FLOATS, table, indices)

    def pack_bits(self, passed: Value) -> Value:
        """An integer with a bit for each lane of a comparison, of which there are 8, 16 or 32."""
        code, lanes = passed.code, passed.type.lanes
        if not self.is_wasm:
            return passed.view(integer(lanes))
        masks, bits = passed.to(I16), code.value(0, I32)
        for first in range(0, lanes, 8):
            part = masks.shuffle(range(first, first + 8))
            bits |= code.intrinsic("llvm.wasm.bitmask.v8i16", I32, part) << first
        return bits.to(integer(lanes))

    def multiply_byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        """Multiplies bytes, and adds neighbours into 16-bit lanes. Those sums must fit."""
        if name := self._intrinsic(_MULTIPLY_BYTE_PAIRS, unsigned.type.size):
            return unsigned.code.intrinsic(name, I16 * (unsigned.type.lanes // 2), unsigned, signed)
        x, w = unsigned.as_lanes(I16), signed.as_lanes(I16)
        return (x & 0xFF) * (w << 8).signed_shift(8) + (x >> 8) * w.signed_shift(8)

    def add_short_pairs(self, shorts: Value) -> Value:
        """Adds neighbouring signed 16-bit lanes into 32-bit lanes."""
        if "avx2" in self.features and shorts.type.size == 32:
            ones = shorts.code.value(1, shorts.type)
            return shorts.code.intrinsic("llvm.x86.avx2.pmadd.wd", I32 * 8, shorts, ones)
        words = shorts.as_lanes(I32)
        return (words << 16).signed_shift(16) + words.signed_shift(16)

    def multiply_short_pairs(self, x: Value, w: Value) -> Value:
        """Multiplies the signed halves of 32-bit lanes, and adds each lane's two products."""
        if name := self._intrinsic(_MULTIPLY_SHORT_PAIRS, x.type.size):
            return x.code.intrinsic(name, x.type, x.as_lanes(I16), w.as_lanes(I16))
        if self.isa.has_vpadd:  # such a CPU takes lanes apart only in place, and so with copies
            products = x.as_lanes(I16).to(I32) * w.as_lanes(I16).to(I32)
            a, b, c, d = (products.shuffle((lane, lane + 1)) for lane in range(0, 8, 2))
            add = functools.partial(x.code.intrinsic, "llvm.arm.neon.vpadd.v2i32", a.type)
            return concatenate([add(a, b), add(c, d)])
        return _sum_of_products(x.as_lanes(I16), w.as_lanes(I16), signed=True)

    def dot_product(self, sums: Value, x: Value, w: Value) -> Value:
        """Adds each 32-bit lane's four products, without saturation. `w` has signed bytes."""
        signed, name = self.has_signed_dot_product, self._intrinsic(_DOT_PRODUCT, x.type.size)
        if name is None:
            return sums + _sum_of_products(x.as_lanes(I8), w.as_lanes(I8), signed)
        factors = (x.as_lanes(I8), w.as_lanes(I8)) if signed else (x, w)
        return x.code.intrinsic(name, sums.type, sums, *factors)

    def short_dot_product(self, sums: Value, x: Value, w: Value) -> Value:
        """Adds `multiply_short_pairs(x, w)`, in one instruction where there is VNNI."""
        if name := self._intrinsic(_SHORT_DOT_PRODUCT, x.type.size):
            return x.code.intrinsic(name, sums.type, sums, x, w)
        return sums + self.multiply_short_pairs(x, w)

    def to_bf16(self, floats: Value) -> Value:
        """The bits of up to 16 floats, rounded to the nearest bfloat16, ties to even."""
        if "avx512bf16" in self.features:
            name, lanes = "llvm.x86.avx512bf16.cvtneps2bf16.512", floats.type.lanes
            return (
                floats.code.intrinsic(name, BF16 * 16, floats.resize(16))
                .as_lanes(I16)
                .resize(lanes)
            )
        bits = floats.as_lanes(I32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (floats.equals(floats).choose(rounded, -1) >> 16).to(I16)

    def multiply_bf16_pairs(self, sums: Value, x: Value, w: Value) -> Value:
        """Adds the two products of each 32-bit lane's bfloat16 halves."""
        if "avx512bf16" in self.features:
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            return x.code.intrinsic(name, sums.type, sums, x.as_lanes(BF16), w.as_lanes(BF16))
        for x_half, w_half in ((x & -0x10000, w & -0x10000), (x << 16, w << 16)):
            sums = x_half.as_lanes(F32).multiply_add(w_half.as_lanes(F32), sums)
        return sums

    def pause(self, code: Function) -> None:
        """Tells the core that this is a spin loop."""
        if "sse2" in self.features:
            code.intrinsic("llvm.x86.sse2.pause", VOID)
        elif "neon" in self.features:
            code.intrinsic("llvm.aarch64.isb", VOID, code.value(15, I32))

    def _intrinsic(self, rows: _Intrinsics, size: int) -> str | None:
        usable = (name for need, width, name in rows if need in self.features and width == size)
        return next(usable, None)

    def _permute(self, rows: _Intrinsics, table: Value, indices: Value) -> Value:
        """Takes the widest instruction that the CPU has, several times if the vector is wider."""
        usable = (row for row in rows if row[0] in self.features and row[1] <= indices.type.size)
        _, size, name = next(usable)
        repeated = table.shuffle(list(range(table.type.lanes)) * (size // table.type.size))
        width = repeated.type.lanes
        parts = [indices.shuffle(range(i, i + width)) for i in range(0, indices.type.lanes, width)]
        return concatenate([table.code.intrinsic(name, repeated.type, repeated, p) for p in parts])


def _sum_of_products(x: Value, w: Value, signed: bool) -> Value:
    """For each 32 bits, the sum of the products of their narrower lanes."""
    parts = I32.bits // x.type.bits
    picks = [range(part, x.type.lanes, parts) for part in range(parts)]
    first, *rest = (x.shuffle(p).to(I32, signed) * w.shuffle(p).to(I32) for p in picks)
    return sum(rest, first)
