"""A machine that runs kernels in NumPy. It tests the lowering apart from any back end."""

import numpy as np

from popcnn.integer.program.kernel import Direction, Level, Op, padded

_BINARY = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.MULTIPLY_WIDE: np.multiply,
    Op.AND: np.bitwise_and,
    Op.XOR: np.bitwise_xor,
    Op.MINIMUM: np.minimum,
    Op.MAXIMUM: np.maximum,
    Op.ABSOLUTE: np.abs,
    Op.CAST: lambda a: a,
    Op.IF_LESS: lambda a, b, c, d: np.where(a < b, c, d),
    Op.BIT_LENGTH: np.vectorize(lambda a: int(a).bit_length()),
    Op.LARGEST: lambda a: a.max(keepdims=True),
}


class HostMemory:
    def __init__(self, size):
        whole = np.zeros(size + 128, np.uint8)
        self.bytes = whole[-whole.ctypes.data % 128 :][:size]
        self.address = self.bytes.ctypes.data

    def write(self, offset, content):
        self.bytes[offset : offset + content.nbytes] = content.reshape(-1).view(np.uint8)

    def read(self, offset, size):
        return self.bytes[offset : offset + size].copy()

    def totals(self, offset, count):
        return self.bytes[offset : offset + 8 * count].view(np.int64)


class Interpreter:
    description, stream = "interpreter", None

    def __init__(self):
        self._memories = []

    def allocate(self, size):
        self._memories.append(HostMemory(size))
        return self._memories[-1]

    def prepare(self, runs):
        return [lambda phases=phases: self._run(phases) for phases in runs]

    def _run(self, phases):
        for phase in phases:
            for call in reversed(phase):  # any order must do
                run_kernel(call.kernel, list(map(self._view, call.addresses, call.kernel.slots)))

    def _view(self, address, dtype):
        memory = next(m for m in self._memories if 0 <= address - m.address < len(m.bytes))
        rest = memory.bytes[address - memory.address :]
        return rest[: len(rest) - len(rest) % np.dtype(dtype).itemsize].view(dtype)


def run_kernel(kernel, slots):
    """`slots` are flat arrays. Values are `int64`, and broadcast to (pixels, channels)."""
    sums = kernel.product and multiply(kernel.product, *slots[:3])
    pixels, channels = np.arange(kernel.pixels)[:, None], np.arange(kernel.channels)[None]
    places = {
        Level.SCALAR: np.zeros((1, 1), int),
        Level.CHANNEL: channels,
        Level.ELEMENT: pixels * kernel.channels + channels,
    }
    results = []
    for each in kernel.instructions:
        args, slot = [results[i] for i in each.operands], slots[each.slot]
        unsigned = [a.astype(f"uint{each.bits}") for a in args]
        axis = 0 if each.level else None
        match each.op:
            case Op.CONSTANT:
                result = np.full((1, 1), each.number)
            case Op.PIXEL | Op.CHANNEL | Op.PRODUCT:
                result = {Op.PIXEL: pixels, Op.CHANNEL: channels, Op.PRODUCT: sums}[each.op]
            case Op.LOAD:
                result = slot[places[each.level]]
            case Op.LOAD_PIXEL | Op.GATHER:
                assert args[0].min() >= 0
                result = slot[
                    args[0] if each.op is Op.GATHER else args[0] * kernel.channels + channels
                ]
            case Op.DIVIDE:
                assert unsigned[1].all()
                result = unsigned[0] // unsigned[1]
            case Op.SHIFT_LEFT | Op.SHIFT_RIGHT | Op.SHIFT_RIGHT_UNSIGNED:
                assert 0 <= args[1].min() <= args[1].max() < each.bits
                shift = np.left_shift if each.op is Op.SHIFT_LEFT else np.right_shift
                result = shift(*(unsigned if each.op is Op.SHIFT_RIGHT_UNSIGNED else args))
            case Op.STORE:
                result = args[0]
                assert (result.astype(slot.dtype) == result).all()
                slot[places[each.level]] = result
            case Op.ADD_INTO:
                result = np.broadcast_to(args[0], places[Level.ELEMENT].shape)
                assert np.abs(result).max() <= each.number
                slot[places[each.level]] += result.sum(axis)
            case Op.MAXIMUM_INTO:
                result, place = args[0], places[each.level]
                slot[place] = np.maximum(slot[place], result.max(axis))
            case _:
                result = _BINARY[each.op](*args)
        results.append(result.astype(f"int{each.bits}").astype(np.int64))


def multiply(product, first, second, total=None):
    inputs = (product.images, *product.input_size, padded(product.in_channels))
    outputs = (product.images, *product.output_size, padded(product.out_channels))
    filters = (outputs[3], *product.window, inputs[3])
    shapes = {
        Direction.FORWARD: (inputs, filters),
        Direction.BACKWARD: (outputs, (inputs[3], *product.window, outputs[3])),
        Direction.WEIGHTS: (outputs, inputs),
    }[product.direction]
    a, b = (
        x[: np.prod(shape)].reshape(shape).astype(np.int64)
        for x, shape in zip((first, second), shapes, strict=True)
    )
    result = np.zeros(inputs if product.direction is Direction.BACKWARD else outputs, np.int64)
    for tap in np.ndindex(product.window):
        met = [
            np.arange(product.output_size[i]) * product.stride[i] - product.padding[i] + tap[i]
            for i in (0, 1)
        ]
        inside = [(at >= 0) & (at < size) for at, size in zip(met, product.input_size, strict=True)]
        output = (slice(None), *np.ix_(*inside))
        source = (slice(None), *np.ix_(met[0][inside[0]], met[1][inside[1]]))
        if product.direction is Direction.FORWARD:
            result[output] += a[source] @ b[:, tap[0], tap[1]].T
        elif product.direction is Direction.BACKWARD:
            result[source] += a[output] @ b[:, tap[0], tap[1]].T
        else:
            part = np.einsum("nyxo,nyxi->oi", a[output], b[source])
            total[: np.prod(filters)].reshape(filters)[:, tap[0], tap[1]] += part
    return result.reshape(-1, result.shape[3])
