"""AMX: its kernels in guarded memory, emulated on a CPU that lacks it, and its machine code."""

import ctypes
import errno
import os
import re
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu.codegen.compiler import assembly, generate, plan_for
from popcnn.backends.cpu.ir import I64, POINTER, Function, Module
from popcnn.backends.cpu.kernels import amx
from popcnn.backends.cpu.kernels.tile_registers import tile_registers
from popcnn.backends.cpu.runtime import host, program
from popcnn.backends.cpu.runtime.loader import load
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.graph import operations as ops
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.runtime.model import network_of
from tests.support import Case, assert_close, assert_matches_reference, random_graph, random_sbnn
from tests.support.number_cases import NumberSketch
from tests.support.random_number_graphs import check_number_graph, random_number_graph

SEEDS = int(os.environ.get("POPCNN_TEST_SEEDS", 4))
AMX = INSTRUCTION_SETS["amx"]
FEATURES = AMX.needs | {"avx2", "fma", "avx512vnni", "avx512vbmi", "avx512vpopcntdq", "avx512bf16"}
SAPPHIRE_RAPIDS = Target(
    AMX, "x86_64-unknown-linux-gnu", "sapphirerapids", FEATURES, uses_bf16=True
)

pytestmark = pytest.mark.usefixtures("always_shared")


@pytest.fixture(autouse=True)
def on_the_path(monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "amx")


@pytest.fixture
def forced(monkeypatch):
    """Every layer that can run on tile registers does."""
    monkeypatch.setattr(amx, "_macs_per_cycle", lambda conv: np.inf)


def kernels(engine):
    return [stage.kernel for stage in engine.summary().stages if stage.macs]


def bits(b, x, filters, size=3, groups=1, **options):
    weights = b.random.normal(size=(filters, x.shape[0] // groups, *np.broadcast_to(size, 2)))
    return b.binary_conv(x, weights, groups=groups, **options)


def odd_window(random, size):
    dilation = random.choice([1, 1, 2, 3], 2)
    padding = np.tile(size // 2 * dilation, 2) + random.integers(0, 1 + (size > 2), 4)
    return {"stride": random.choice([1, 1, 2, 3], 2), "dilation": dilation, "padding": padding}


def assert_exact(model, inputs, threads, names):
    engine = model.compile("cpu", threads)
    assert kernels(engine) == [f"amx {name} tiles" for name in names]
    for result, expected in zip(engine(inputs), model.compile("reference")(inputs), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_int8_on_odd_shapes(seed, forced, guards):
    b, guards.at_start = NumberSketch(seed), seed % 4 == 3
    channels, size, groups = (int(b.random.integers(1, end)) for end in (150, 5, 4))
    x = b.quantize(b.input((channels, *b.random.integers(2, (30, 10)[seed % 2], 2))))
    x = b.requantized(x, groups * int(b.random.integers(2, 50)), size, **odd_window(b.random, size))
    grouped = b.sums(x, groups * 32 * (1 + seed % 3), groups=groups, zero=seed % 2 * 77)
    x = b.max_pool(b.quantize(b.scaled(grouped)), 2, ceil_mode=True, padding=(1, 1, 0, 0))
    model = b.build(b.sums(x, int(b.random.integers(1, 99)), None), x)
    assert_exact(model, *Case(model).floats((2, 19)[seed % 2]), 1 + seed % 3, ["int8"] * 3)


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_binary_weights_on_odd_shapes(seed, forced, guards):
    b, guards.at_start = NumberSketch(seed), seed % 4 == 3
    channels, size, groups, depth = (int(b.random.integers(1, end)) for end in (150, 5, 4, 10))
    x = b.input((3, *b.random.integers(2, 40, 2)))
    x = b.sign(bits(b, x, channels, 3 + size, padding=3, stride=1 + seed % 2))
    x = b.sign(bits(b, x, groups * depth * 8, size, **odd_window(b.random, size)))
    first, second = (
        bits(b, x, groups * 32 * (1 + seed % 3), groups=groups, padding=1, pad_value=value)
        for value in (0, seed % 2 * 2 - 1)
    )
    x = b.sign(b.max_pool(b.add(first, second), 2, ceil_mode=True, padding=(1, 1, 0, 0)))
    model = b.finish(bits(b, x, int(b.random.integers(1, 99)), x.shape[1:]), x)
    pixels = Case(model).pixels((2, 19)[seed % 2])
    engine, reference = model.compile("cpu", 1 + seed % 3), model.compile("reference")
    assert kernels(engine)[1:] == ["amx binary tiles"] * 4
    for result, expected in zip(engine(pixels), reference(pixels), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def rounded(floats):
    return floats.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_bf16_rounds_the_operands_and_keeps_nan_in_its_windows(seed, forced, guards):
    random, guards.at_start = np.random.default_rng(seed), seed % 4 == 3
    groups, size = 1 + seed // 2 % 2, int(random.integers(1, 5))
    depth, filters = random.integers(2, (9, 90)[seed % 2]), random.integers(1, 99)
    weights = random.normal(size=(64 if groups > 1 else filters, depth, size, size))
    x = random.normal(size=(3, groups * depth, *random.integers(1, 30, 2))).astype(np.float32)
    x[0, -1, x.shape[2] // 2, x.shape[3] // 2] = np.nan
    bias, window = random.normal(size=len(weights)), odd_window(random, size)

    def model(weights):
        b = popcnn.Builder()
        return b.build(b.conv(b.input(x.shape[1:]), weights, bias, groups=groups, **window))

    one, three = (model(weights).compile("cpu", threads, precision="bf16") for threads in (1, 3))
    assert kernels(one) == ["amx bf16 tiles"]
    assert_close(one(x), model(rounded(weights)).compile("reference")(rounded(x)))
    np.testing.assert_array_equal(three(x), one(x))


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_random_networks(seed, forced, guards):
    case = (random_sbnn, random_graph)[seed % 2](500 + seed)
    assert_matches_reference(case.model.compile("cpu", 1 + seed % 3), case.model, case.inputs()[-1])
    case = random_number_graph(500 + seed)
    check_number_graph(case.model.compile("cpu", 1 + seed % 3), case, case.inputs()[0])


@pytest.mark.parametrize("extent", [(1, 37), (37, 1), (1, 1)])
def test_thin_maps_and_windows_far_off_them(extent, forced, guards):
    b = NumberSketch()
    x = b.input((3, *extent))
    windows = {"stride": 2**28, "padding": 1}, {"stride": 9, "padding": 30}
    windows += ({"dilation": 40, "padding": 40},)
    integers = [b.sums(b.quantize(x), 3, **window) for window in windows]
    model = b.build(*integers, *(bits(b, b.sign(x), 3, **window) for window in windows[::2]))
    assert_exact(model, *Case(model).floats(2), 1, ["int8"] * 3 + ["binary"] * 2)


@pytest.mark.parametrize("zero", [0, 128, 255])
def test_the_largest_sums_are_exact(zero, forced, guards):
    """With a zero point of 128, the products pass 32 bits before it is taken off."""
    b, channels = NumberSketch(), (2**31 - 1) // (128 * max(zero, 255 - zero) * 9)
    weights = np.int8([-128, 127]).repeat(9 * channels).reshape(2, 3, 3, channels)
    x = b.input((channels, 3, 4))
    sums = b.raw(ops.Conv(Weights.of(weights), Window((3, 3)), zero=zero), b.quantize(x))
    model = b.build(sums, b.binary_conv(b.sign(x), weights.transpose(0, 3, 1, 2)))
    engine = model.compile("cpu", 1)
    assert sorted(kernels(engine)) == ["amx binary tiles", "amx int8 tiles"]
    sums, signs = engine(np.float32([99, -99]).repeat(12 * channels).reshape(2, channels, 3, 4))
    terms = 9 * channels
    assert (sums[:, :, 0, 1] == terms * np.outer([255 - zero, -zero], [-128, 127])).all()
    assert (signs[:, :, 0, 1] == terms * np.outer([1, -1], [-1, 1])).all()


def test_the_summary_and_the_profile_name_each_kernel(monkeypatch):
    monkeypatch.setattr(program, "_PROBE_REPEATS", 10)
    b = NumberSketch()
    x = b.sign(bits(b, b.input((3, 20, 20)), 64, 7, padding=3))
    x = b.floats(b.affine(bits(b, x, 64), 0.1, 0), 32)
    model = b.finish(b.sums(b.quantize(x), 32))
    engine = model.compile("cpu", 1, precision="bf16")
    profiles = [p for p in engine.profile(Case(model).pixels(1)) if p.share_of_ceiling]
    names = [f"amx {name} tiles" for name in ("uint8", "binary", "bf16", "int8")]
    assert [profile.kernel for profile in profiles] == names
    summary, is_emulated = engine.summary(), not host.host_target().is_native
    assert ("lowered" in summary.device) == ("emulated" in summary.stages[1].note) == is_emulated


def layer(kind, channels, side, filters, size=3, **options):
    b = NumberSketch()
    x = b.input((channels, side, side))
    if kind == "binary":
        y = bits(b, b.sign(x), filters, size, padding=size // 2, **options)
    else:
        y = (
            b.floats(x, filters)
            if kind == "bf16"
            else b.sums(b.quantize(x), filters, size, **options)
        )
    return network_of(b.build(y)).graph


@pytest.mark.parametrize(
    ("shape", "options", "kernel"),
    [
        (("binary", 64, 28, 64), {}, "binary tiles"),
        (("binary", 256, 14, 256), {}, "binary tiles"),
        (("binary", 256, 7, 256), {}, "6-bit lookup"),
        (("binary", 512, 1, 512, 1), {}, "popcount"),
        (("int8", 256, 7, 256), {}, "int8 tiles"),
        (("int8", 512, 1, 100, None), {}, "int8 tiles"),
        (("int8", 16, 28, 64, 1), {}, "int8 dot"),
        (("int8", 64, 14, 64), {"groups": 4}, "int8 dot"),
        (("int8", 64, 14, 64), {"groups": 64}, "depthwise"),
        (("bf16", 64, 14, 64), {}, "bf16 tiles"),
    ],
)
def test_each_shape_takes_the_kernel_that_should_be_fastest(shape, options, kernel):
    plan = plan_for(layer(*shape, **options), SAPPHIRE_RAPIDS)
    assert plan.stages[-1].conv.kernel.microkernel.name == kernel


def test_floats_stay_float32_by_default():
    target = replace(SAPPHIRE_RAPIDS, uses_bf16=False)
    (stage,) = plan_for(layer("bf16", 64, 14, 64), target).stages
    assert stage.conv.kernel.microkernel.name == "float32"


@pytest.mark.parametrize(
    ("kind", "product"), [("binary", "tdpbusd"), ("int8", "tdpbusd"), ("bf16", "tdpbf16ps")]
)
def test_it_compiles_to_tile_instructions(kind, product):
    plan = plan_for(layer(kind, 128, 14, 32), SAPPHIRE_RAPIDS)
    text = "".join(generate(plan, SAPPHIRE_RAPIDS, 1, assembly).objects)
    names = " ".join(re.findall(r"^\s+(\w*tile\w+|tdp\w+)", text, re.MULTILINE))
    step = f"tileloadd tileloadd {product} tileloadd {product} tileloadd {product} {product} "
    assert all(part in names for part in ("tilezero " * 4, step, "tilestored " * 4))
    assert names.startswith("sttilecfg ldtilecfg ")
    assert names.endswith(" tilerelease ldtilecfg")


def test_llvm_moves_no_access_across_a_tile_load_or_store():
    """If it thought them apart, it would drop the first store and take the load from the second."""
    code, module = Function(POINTER, returns=I64), Module()
    (data,), tiles = code.parameters, tile_registers(code, SAPPHIRE_RAPIDS, [(16, 64)] * 8)
    data.set_item(16, 111)
    tiles.load(0, data, 64)
    data.set_item(16, 222)
    tiles.store(0, data, 64)
    code.leave(data.item(16))
    module.add("order", code)
    found = re.findall(
        r"\$111|\$222|tile\w+|128\(%rdi\), %rax", assembly(str(module), SAPPHIRE_RAPIDS)
    )
    assert found == ["$111", "tileloadd", "$222", "tilestored", "128(%rdi), %rax"]


def test_a_register_touches_only_its_rows_and_bytes(guards):
    code, module, target = Function(POINTER, POINTER), Module(), host.Processor(1).target
    tiles = tile_registers(code, target, [(3, 12)] * 8)
    with tiles.configured():
        tiles.load(5, code.parameters[0], 7)
        tiles.store(5, code.parameters[1], 20)
    module.add("copy", code)
    source, copy = guards.copy(np.arange(2 * 7 + 12, dtype=np.uint8)), guards.allocate(2 * 20 + 12)
    load(module, target).function("copy", 2)(source.ctypes.data, copy.ctypes.data)
    assert copy.tolist() == [*range(12), *[255] * 8, *range(7, 19), *[255] * 8, *range(14, 26)]


@pytest.fixture
def linux_with_amx(monkeypatch):
    """Records system calls, and answers each with its `result`."""
    linux = SimpleNamespace(calls=[], result=0)

    def syscall(*arguments):
        linux.calls.append([argument.value for argument in arguments])
        ctypes.set_errno(errno.EINVAL)
        return linux.result

    monkeypatch.setattr(host.llvm, "get_process_triple", lambda: SAPPHIRE_RAPIDS.triple)
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: dict.fromkeys(FEATURES, True))
    monkeypatch.setattr("ctypes.CDLL", lambda *_, **__: SimpleNamespace(syscall=syscall))
    monkeypatch.setattr("sys.platform", "linux")
    return linux


def test_it_is_never_the_default(linux_with_amx, monkeypatch):
    monkeypatch.delenv("POPCNN_ISA")
    assert host.Processor(1).target.isa.name == "avx512"
    assert not linux_with_amx.calls


def test_linux_is_asked_for_the_registers(linux_with_amx):
    assert host.Processor(1).target.is_native
    assert linux_with_amx.calls == [[158, 0x1023, 18]]
    linux_with_amx.result = -1
    with pytest.raises(popcnn.DeviceError, match=r"refused .*Invalid argument.*Unset POPCNN_ISA"):
        host.Processor(1)
