"""Single instructions as CUDA C++."""

from __future__ import annotations

from popcnn.backends.rounding import round_up
from popcnn.integer.cuda.tiles import THREADS, WARPS
from popcnn.integer.program.kernel import EFFECTS, Instruction, Kernel, Level, Op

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


class Speller:
    """Instruction `i` gives `v{i}`, after `m{i}` if that comes from a vector in memory."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.leaders = min(round_up(kernel.channels or 1, 32), THREADS)
        self.shared_bytes = 0

    def define(self, i: int) -> str:
        each = self._kernel.instructions[i]
        assert each.op not in EFFECTS
        names = [f"v{operand}" for operand in each.operands]
        if each.op is Op.CONSTANT:
            value = f"{each.number % 2**each.bits:#x}ull"
        elif each.op is Op.LOAD and each.level is Level.ELEMENT:
            value = f"m{i}.rows[row][j]"
        elif each.op in (Op.LOAD, Op.GATHER):
            value = self.place(each)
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
                    cone.update(
                        x
                        for x in self._kernel.instructions[i].operands
                        if self._kernel.instructions[x].level
                    )
            steps = "\n".join(map(self.define, sorted(cone)))
            own = f"largest_of_own<{channels}>([&](i32 channel) {{\n{steps}\nreturn {own}; }})"
        return f"largest<{self.leaders}>({own}, {self.reserve(WARPS)})"

    def place(self, each: Instruction) -> str:
        index = "channel" if each.level else "0"
        index = f"v{each.operands[0]}" if each.op is Op.GATHER else index
        return f"at<{self.stored_type(each)}>(slots[{each.slot}], {index})"

    def stored_type(self, each: Instruction) -> str:
        return _TYPES[self._kernel.slots[each.slot]]

    def reserve(self, count: int) -> int:
        """The offset of room in shared memory for that many values."""
        offset = self.shared_bytes
        self.shared_bytes += round_up(8 * count, 16)
        return offset
