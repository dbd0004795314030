"""Intel's AMX: eight registers that each hold a matrix, and one instruction that multiplies them.

A register has up to 16 rows of up to 64 bytes. A *word* is four bytes, or two bfloat16:

    sums[pixel][filter] += inputs[pixel][word] . weights[word][filter]      for each word

`TileRegisters` writes the instructions. For a CPU that lacks them, `EmulatedTileRegisters` writes
loops that do what the pseudocode in Intel's manual does.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from popcnn.backends.cpu.ir import F32, I8, I32, I64, POINTER, VOID, Function, Index, Value
from popcnn.backends.cpu.target import Target

REGISTERS, MOST_ROWS, ROW_BYTES = 8, 16, 64

# Palette, first row, each register's bytes in a row, and each one's rows. The rest must be 0.
_CONFIGURATION = struct.Struct("<BB14x8H16x8B8x")
_PALETTE = 1  # with 0, the registers are not in use
_ROW = I32 * (ROW_BYTES // I32.size)
_LEAST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def tile_registers(
    code: Function, target: Target, shapes: Sequence[tuple[int, int]]
) -> TileRegisters:
    """`shapes` has each register's rows, and its bytes in a row."""
    rows, sizes = zip(*shapes, strict=True)
    kind = TileRegisters if target.is_native else EmulatedTileRegisters
    return kind(code, target, _CONFIGURATION.pack(_PALETTE, 0, *sizes, *rows))


class TileRegisters:
    """LLVM assumes that these intrinsics touch any memory, so it moves no access across them."""

    def __init__(self, code: Function, target: Target, configuration: bytes) -> None:
        self._code, self._target, self._configuration = code, target, configuration

    @contextmanager
    def configured(self) -> Iterator[None]:
        """The instructions work only inside this. It leaves the thread's configuration as it was.

        Another library may count on keeping its own. Released registers cost nothing to save when
        the system switches threads.
        """
        ours, theirs = (self._on_stack(_CONFIGURATION.size) for _ in range(2))
        ours.store(self._code.vector(I8, self._configuration))
        self._instruction("sttilecfg", theirs)
        self._instruction("ldtilecfg", ours)
        yield
        self._instruction("tilerelease")
        with self._code.when(theirs.load(I8).differs(0)):
            self._instruction("ldtilecfg", theirs)

    def zero(self, register: int) -> None:
        self._instruction("tilezero", register)

    def load(self, register: int, start: Value, stride: int) -> None:
        """In memory, rows are `stride` bytes apart. They may overlap."""
        self._instruction("tileloadd64", register, start, self._code.value(stride, I64))

    def store(self, register: int, start: Value, stride: int) -> None:
        self._instruction("tilestored64", register, start, self._code.value(stride, I64))

    def multiply(self, sums: int, inputs: int, weights: int, is_float: bool) -> None:
        """bfloat16 into float32; or else unsigned by signed bytes, into sums that wrap."""
        self._instruction("tdpbf16ps" if is_float else "tdpbusd", sums, inputs, weights)

    def _instruction(self, name: str, *operands: Index) -> None:
        values = (self._code.value(operand, I8) for operand in operands)
        self._code.intrinsic(f"llvm.x86.{name}", VOID, *values)

    def _on_stack(self, size: int) -> Value:
        with self._code.at_entry():
            return self._code.emit(POINTER, f"alloca [{size} x i8], align {ROW_BYTES}")


class EmulatedTileRegisters(TileRegisters):
    """The registers lie on the stack. What would fault on the CPU fails an assertion here."""

    _shapes: Sequence[tuple[int, int]] = ()

    @contextmanager
    def configured(self) -> Iterator[None]:
        fields = _CONFIGURATION.unpack(self._configuration)[2:]
        self._shapes = list(zip(fields[REGISTERS:], fields[:REGISTERS], strict=True))
        for rows, size in self._shapes:
            assert 0 < rows <= MOST_ROWS
            assert size in range(I32.size, ROW_BYTES + 1, I32.size)
        self._start = self._on_stack(REGISTERS * MOST_ROWS * ROW_BYTES)
        with self._code.loop(0, REGISTERS * MOST_ROWS) as row:
            self._row(0, row).store(self._code.value(0, _ROW))
        yield
        self._shapes = ()

    def zero(self, register: int) -> None:
        with self._code.loop(0, self._shapes[register][0]) as row:
            self._row(register, row).store(self._code.value(0, _ROW))

    def load(self, register: int, start: Value, stride: int) -> None:
        rows, size = self._shapes[register]
        with self._code.loop(0, rows) as row:
            loaded = (start + row * stride).load(I8 * size, volatile=True)
            self._row(register, row).store(loaded.resize(ROW_BYTES))

    def store(self, register: int, start: Value, stride: int) -> None:
        rows, size = self._shapes[register]
        with self._code.loop(0, rows) as row:
            (start + row * stride).store(self._row(register, row).load(I8 * size))

    def multiply(self, sums: int, inputs: int, weights: int, is_float: bool) -> None:
        code, (rows, size), words = self._code, self._shapes[sums], self._shapes[weights][0]
        assert len({sums, inputs, weights}) == 3
        assert (self._shapes[inputs], self._shapes[weights][1]) == ((rows, words * I32.size), size)
        type = F32 * _ROW.lanes if is_float else _ROW
        with code.loop(0, rows) as row:
            # A word's first and second bfloat16 have a sum each, and the two meet at the end.
            even, odd = code.variable(0, type), code.variable(0, type)
            with code.loop(0, words) as word:
                x = self._row(inputs, row).item(word, I32).broadcast(_ROW.lanes)
                w = self._row(weights, word).load(_ROW)
                if is_float:
                    even.set(_multiply_add(x << 16, w << 16, even.get()))
                    odd.set(_multiply_add(x & -0x10000, w & -0x10000, odd.get()))
                else:
                    even.set(self._target.dot_product(even.get(), x, w))
            earlier, added = _flushed(self._row(sums, row).load(type)), even.get() + odd.get()
            self._row(sums, row).store(_flushed(earlier + _flushed(added)))

    def _row(self, register: int, row: Index) -> Value:
        return self._start + (row + register * MOST_ROWS) * ROW_BYTES


def _multiply_add(x: Value, w: Value, total: Value) -> Value:
    return _flushed(_flushed(x.as_lanes(F32)).multiply_add(_flushed(w.as_lanes(F32)), total))


def _flushed(x: Value) -> Value:
    """Subnormal floats count as 0."""
    return (abs(x) < _LEAST_NORMAL).choose(x * 0.0, x) if x.type.is_float else x
