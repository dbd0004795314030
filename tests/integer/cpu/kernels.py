"""Random kernels with their arrays, and their comparison with the interpreter."""

import math

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.integer.cpu.machine import CpuMachine
from popcnn.integer.program.kernel import (
    Call,
    Direction,
    Instruction,
    Kernel,
    Level,
    Op,
    Product,
    padded,
)
from tests.integer.interpreter import run_kernel

_BINARY = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.AND, Op.XOR, Op.MINIMUM, Op.MAXIMUM)
_SHIFTS = (Op.SHIFT_LEFT, Op.SHIFT_RIGHT, Op.SHIFT_RIGHT_UNSIGNED)


def assert_match_the_interpreter(cases, threads):
    """Each case is a kernel and its arrays. They run as one phase."""
    copies = [[memory.aligned_copy(x.ravel()) for x in arrays] for _, arrays in cases]
    addresses = (tuple(map(memory.address, arrays)) for arrays in copies)
    phase = [Call(kernel, next(addresses)) for kernel, _ in cases]
    CpuMachine(threads).prepare([[phase]])[0]()
    for (kernel, arrays), found in zip(cases, copies, strict=True):
        expected = [x.flatten() for x in arrays]
        run_kernel(kernel, expected)
        for slot, pair in enumerate(zip(found, expected, strict=True)):
            assert np.array_equal(*pair), f"slot {slot} of {kernel}"


def product_case(product, draw):
    """`draw(shape, is_unsigned)` gives an operand."""
    depth, count = product.in_channels, product.out_channels

    def operand(shape, channels, is_unsigned=False):
        result = np.zeros((*shape, padded(channels)), np.int8)
        result[..., :channels] = draw((*shape, channels), is_unsigned)
        return result

    inputs = operand((product.images, *product.input_size), depth, product.input_is_unsigned)
    gradients = operand((product.images, *product.output_size), count)
    if product.direction is Direction.WEIGHTS:
        totals = np.ones(padded(count) * math.prod(product.window) * padded(depth), np.int64)
        return Kernel(0, 0, ("int8", "int8", "int64"), (), product), [gradients, inputs, totals]
    source, result = inputs, gradients
    if product.direction is Direction.BACKWARD:
        source, result, depth = gradients, inputs, count
    channels = result.shape[-1]
    sums = Instruction(Op.PRODUCT, 32, Level.ELEMENT)
    instructions = sums, Instruction(Op.STORE, 32, Level.ELEMENT, (0,), slot=2)
    slots = "int8", "int8", "int32"
    arrays = [source, operand((channels, *product.window), depth), np.ones(result.size, np.int32)]
    return Kernel(result.size // channels, channels, slots, instructions, product), arrays


def random_products(seed):
    """One convolution's three."""
    random = np.random.default_rng(seed)
    window, stride = random.integers(1, 5, 2), random.integers(1, 4, 2)
    before, after = random.integers(0, window + 1, (2, 2))
    size = np.maximum(random.integers(1, random.choice([3, 12, 30]), 2), window - before - after)
    pairs = size, (size + before + after - window) // stride + 1, window, stride, before
    shape = int(random.integers(1, 10)), *(tuple(pair.tolist()) for pair in pairs)
    channels = random.choice([1, 3, 6, 16, 17, 32, 50, 128], 2).tolist()

    def draw(shape, is_unsigned):
        return random.integers(-200, 200, shape).clip(0 if is_unsigned else -127, 127)

    return [product_case(Product(x, *shape, *channels, bool(seed % 2)), draw) for x in Direction]


def random_instructions(seed):
    """Every operation, at random levels and widths. Each result reaches an array."""
    random = np.random.default_rng(seed)
    pixels, channels = int(random.integers(1, 20)), int(random.choice([16, 48]))
    made, arrays = [], []

    def add(op, bits, *operands, level=Level.SCALAR, **others):
        for operand in operands if op not in (Op.LARGEST, Op.ADD_INTO, Op.MAXIMUM_INTO) else ():
            level |= made[operand].level
        made.append(Instruction(op, bits, Level(level), operands, **others))
        return len(made) - 1

    def slot(dtype, is_zero=False):
        content = np.frombuffer(random.bytes(pixels * channels * np.dtype(dtype).itemsize), dtype)
        arrays.append(np.zeros_like(content) if is_zero else content)
        return len(arrays) - 1

    def read(op, *operands, level=Level.SCALAR):
        dtype = str(random.choice(["uint8", "int8", "int16", "int32", "int64", "int64"]))
        return add(op, 64 if dtype == "int64" else 32, *operands, level=level, slot=slot(dtype))

    def pick(bits=None, level=Level.ELEMENT):
        index = int(random.choice([i for i in values if made[i].level | level == level]))
        return index if bits in (None, made[index].bits) else add(Op.CAST, bits, index)

    def with_number(op, index, number):
        return add(op, made[index].bits, index, add(Op.CONSTANT, made[index].bits, number=number))

    levels = Level.SCALAR, Level.CHANNEL, Level.ELEMENT
    values = [read(Op.LOAD, level=level) for level in levels * 2]
    values += [add(Op.PIXEL, 32, level=Level.PIXEL), add(Op.CHANNEL, 32, level=Level.CHANNEL)]
    for op in random.permutation(np.array(list(Op), object)):
        bits, other = random.choice([32, 64], 2).tolist()
        if op in _BINARY:
            values.append(add(op, bits, pick(bits), pick(bits)))
        elif op in _SHIFTS:
            values.append(add(op, bits, pick(bits), with_number(Op.AND, pick(32), bits - 1)))
        elif op is Op.MULTIPLY_WIDE:
            values.append(add(op, 64, pick(32), pick(32)))
        elif op is Op.DIVIDE:
            values.append(add(op, bits, pick(bits), with_number(Op.MAXIMUM, pick(bits), 3)))
        elif op is Op.ABSOLUTE:
            values.append(add(op, bits, pick(bits)))
        elif op is Op.IF_LESS:
            values.append(add(op, bits, pick(other), pick(other), pick(bits), pick(bits)))
        elif op is Op.BIT_LENGTH:
            values.append(add(op, 32, with_number(Op.MAXIMUM, pick(), 0)))
        elif op is Op.LARGEST:
            x = add(Op.XOR, bits, pick(bits, Level.CHANNEL), add(Op.CAST, bits, values[7]))
            values.append(add(op, bits, with_number(Op.MAXIMUM, x, 0)))
        elif op is Op.GATHER:
            values.append(read(op, with_number(Op.AND, pick(), 15)))
        elif op is Op.LOAD_PIXEL:
            pixel = with_number(Op.AND, pick(32, Level.PIXEL), pixels - 1)
            values.append(read(op, pixel, level=Level.ELEMENT))
    for index in values[8:]:
        bits, level = made[index].bits, made[index].level
        level = Level.ELEMENT if level & Level.PIXEL else level
        add(Op.STORE, bits, index, level=level, slot=slot(f"int{bits}"))
    for level in levels[:2]:
        bits, bound = int(random.choice([32, 64])), int(random.choice([127, 2**31 - 1]))
        x = add(Op.XOR, bits, pick(bits), add(Op.CAST, bits, values[2]))
        add(Op.MAXIMUM_INTO, bits, x, level=level, slot=slot("int64", True))
        x = with_number(Op.MAXIMUM, with_number(Op.MINIMUM, x, bound), -bound)
        add(Op.ADD_INTO, bits, x, level=level, slot=slot("int64", True), number=bound)
    return Kernel(pixels, channels, tuple(x.dtype.name for x in arrays), tuple(made)), arrays
