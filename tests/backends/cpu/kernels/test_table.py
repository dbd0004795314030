"""Which microkernel a convolution gets, and that a new one takes only a class and a row."""

import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu.codegen.compiler import assembly, generate, plan_for
from popcnn.backends.cpu.ir import I8
from popcnn.backends.cpu.kernels import table
from popcnn.backends.cpu.kernels.microkernels import Int8Dot
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.backends.rounding import pad_last
from popcnn.graph import operations as ops
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.runtime.model import network_of
from tests.support import EXACT_CASES, Case, assert_matches_reference
from tests.support.int8_cpus import each_int8_cpu
from tests.support.number_cases import NumberSketch


def kernel_names(model, target):
    code = generate(plan_for(network_of(model).graph, target), target, 1, lambda *_: b"")
    return [stage.choice.kernel for stage in code.stages]


def instructions(graph, target):
    code = generate(plan_for(graph, target), target, 1, assembly)
    return "".join(code.objects).splitlines()


@pytest.mark.parametrize(
    ("cpu", "counts_words", "filters", "size", "is_lookup"),
    [
        ("skylake-avx512", False, 16, 1, True),
        ("znver5", True, 128, 3, False),
        ("sapphirerapids", True, 128, 3, True),
        ("sapphirerapids", True, 32, 3, False),
        ("sapphirerapids", True, 128, 1, False),
    ],
)
def test_lookup_or_popcount_follows_from_cpu_and_shape(cpu, counts_words, filters, size, is_lookup):
    isa, builder = INSTRUCTION_SETS["avx512"], popcnn.Builder()
    features = isa.needs | ({"avx512vpopcntdq"} if counts_words else set())
    target = Target(isa, "x86_64-unknown-linux-gnu", cpu, features)
    x = builder.sign(builder.input((64, 8, 8)))
    model = builder.build(builder.binary_conv(x, np.ones((filters, 64, size, size))))
    assert kernel_names(model, target)[1] == f"avx512 {'lookup' if is_lookup else 'popcount'}"


@pytest.mark.parametrize(("filters", "instruction"), [(64, "vpshufb"), (32, "vpopcntd")])
def test_avx512_compiles_to_its_own_instructions(filters, instruction):
    isa, b = INSTRUCTION_SETS["avx512"], popcnn.Builder()
    features = isa.needs | {"avx512vpopcntdq", "avx2", "fma", "ssse3", "sse2"}
    target = Target(isa, "x86_64-unknown-linux-gnu", "icelake-server", features)
    x = b.sign(b.binary_conv(b.input((3, 8, 8)), np.ones((16, 3, 3, 3))))
    model = b.build(b.sign(b.binary_conv(x, np.ones((filters, 16, 3, 3)))))
    lines = instructions(network_of(model).graph, target)
    assert any(instruction in line and "zmm" in line for line in lines)


@each_int8_cpu
def test_int8_compiles_to_each_cpus_own_instruction(target, instruction, register):
    graph = network_of(EXACT_CASES["int8_sums_that_would_saturate_in_pairs"]().model).graph
    assert any(instruction in line and register in line for line in instructions(graph, target))


class Int4Dot(Int8Dot):
    """Eight weights in a lane: the first four in the low nibbles, and the others above them."""

    name = "int4 dot"
    macs = 8

    def pack(self, runs):
        low, high = np.moveaxis(pad_last(runs, 8).reshape(len(runs), -1, 2, 4), 2, 0)
        return np.ascontiguousarray(low & 15 | high << 4).view(np.int32)[..., 0]

    def load_input(self, address):
        return [Int8Dot.load_input(self, address + offset) for offset in (0, 4)]

    def step(self, accumulator, x, w):
        for values, nibbles in zip(x, (w.as_lanes(I8) << 4, w.as_lanes(I8)), strict=True):
            accumulator = super().step(accumulator, values, nibbles.binary("ashr", 4).view(w.type))
        return accumulator


def test_a_new_precision_is_one_microkernel_and_one_row(guards, monkeypatch):
    int8 = next(row for row in table.TABLE if row.microkernel is Int8Dot)
    row = int8._replace(microkernel=Int4Dot, accepts=lambda _, conv: abs(conv.filters).max() < 8)
    monkeypatch.setattr(table, "TABLE", (row, *table.TABLE))
    b = NumberSketch()
    x = b.quantize(b.input((11, 6, 7)))
    weights = Weights.of(b.random.integers(-7, 8, (37, 3, 3, 11), np.int8))
    model = b.build(b.raw(ops.Conv(weights, Window((3, 3)), zero=100), x))
    engine = model.compile("cpu", 2)
    assert engine.summary().stages[-1].kernel.endswith("int4 dot")
    assert_matches_reference(engine, model, Case(model).floats(3))
