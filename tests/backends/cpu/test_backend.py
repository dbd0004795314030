"""Paths, the summary, the profile and the cache."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import popcnn
from popcnn.backends import cache
from popcnn.backends.cpu import backend, idioms, jit
from popcnn.backends.cpu.driver import write_driver
from popcnn.backends.cpu.kernel import write_kernel
from popcnn.backends.cpu.products import choice
from popcnn.backends.cpu.schedule import make_schedule
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target, host_target
from popcnn.plan.fusion import make_plan
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize
from tests.support import HAND_MADE, assert_matches_reference


@pytest.fixture
def case():
    return HAND_MADE["mixed_scales_before_sign"]()


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The sources that were compiled, starting from an empty cache."""
    sources, object_code = [], jit.object_code
    monkeypatch.setenv("POPCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "_UNIT_LENGTH", 10**9)  # one unit, on any CPU
    monkeypatch.setattr(jit, "object_code", lambda *a: sources.append(a[0]) or object_code(*a))
    return sources


def check(case):
    pixels = case.pixels(2)
    expected = case.model.compile("reference")(pixels)
    np.testing.assert_array_equal(case.model.compile("cpu", 1)(pixels), expected)


def test_the_summary_names_the_path_and_why_it_is_slow(case, isa):
    summary = case.model.compile("cpu", 1).summary()
    assert isa in summary.device
    assert all(stage.kernel.startswith(isa) for stage in summary.stages)
    is_native, note = host_target().is_native, summary.stages[1].note
    assert ("lowered" in summary.device) == ("emulated" in note) == (not is_native)
    assert ("portable" in note) == (isa == "generic")


@pytest.mark.parametrize(
    ("system", "hwcap", "expected"),
    [
        ("linux", 0x10119FFF, True),  # a Raspberry Pi 5
        ("linux", 0x887, False),  # a Raspberry Pi 4
        ("darwin", 0, True),
        ("win32", 0, True),
    ],
)
def test_arms_dot_product_is_asked_of_the_system(system, hwcap, expected, monkeypatch):
    library = SimpleNamespace(getauxval={16: hwcap}.get, IsProcessorFeaturePresent={43: 1}.get)
    with monkeypatch.context() as patch:
        patch.setattr("llvmlite.binding.get_process_triple", lambda: "aarch64-unknown-any")
        patch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"crc": True})
        patch.setattr("ctypes.CDLL", lambda name: library)
        patch.setattr("sys.platform", system)
        target = host_target()
    assert target.isa.name == "neon"
    assert idioms.has_byte_quads(target) == expected


def test_an_unknown_path_is_an_error(case, monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "sse9")
    with pytest.raises(popcnn.DeviceError, match=r"'sse9'.*avx512, avx2, neon, generic"):
        case.model.compile("cpu")


@pytest.mark.parametrize("path", ["generic", "avx2"])
def test_a_cpu_with_no_optional_features(case, path, monkeypatch):
    bare = Target(INSTRUCTION_SETS[path], host_target().triple, "generic", frozenset())
    monkeypatch.setattr(backend, "host_target", lambda: bare)
    for inputs in case.inputs():
        assert_matches_reference(case.model.compile("cpu", 2), case.model, inputs)


@pytest.mark.parametrize(("use_lookup", "instruction"), [(True, "vpshufb"), (False, "vpopcntd")])
def test_avx512_compiles_to_its_own_instructions(case, use_lookup, instruction, monkeypatch):
    monkeypatch.setattr(choice, "prefers_lookup", lambda *_: use_lookup)
    isa = INSTRUCTION_SETS["avx512"]
    features = isa.needs | {"avx512vpopcntdq", "avx2", "fma", "ssse3", "sse2"}
    target = Target(isa, "x86_64-unknown-linux-gnu", "icelake-server", features)
    for graph in (network_of(case.model).graph, network_of(case.model).pixel_graph):
        plan = make_plan(optimize(graph), choice.KERNELS)
        schedule = make_schedule(plan)
        kernels = [write_kernel(plan, schedule, i, target) for i in range(4)]
        lines = jit.assembly(str(write_driver(schedule, kernels)), target).splitlines()
        assert any(instruction in line and "zmm" in line for line in lines)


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
    plan = make_plan(network_of(model).graph)
    kernel = write_kernel(plan, make_schedule(plan), 1, target)
    assert kernel.choice.kernel == f"avx512 {'lookup' if is_lookup else 'popcount'}"


def test_the_profile_covers_every_stage(isa):
    case = HAND_MADE["overlapping_pools"]()
    engine = case.model.compile("cpu", 2)
    stages, profiles = engine.summary().stages, engine.profile(case.pixels(35))
    assert [(p.name, p.kernel) for p in profiles] == [(s.name, s.kernel) for s in stages]
    assert all(profile.seconds > 0 for profile in profiles)
    assert [bool(p.share_of_ceiling) for p in profiles] == [s.macs > 0 for s in stages]


def test_a_second_start_compiles_nothing(case, compiles):
    check(case)
    check(case)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:99] + b[99:][::-1]]
)
def test_a_damaged_cache_costs_a_recompile(case, compiles, damage):
    check(case)
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check(case)
    check(case)
    assert len(compiles) == 2


def test_a_read_only_cache_costs_a_recompile(case, compiles, monkeypatch):
    def refuse(path, content):  # permissions would not stop root
        raise PermissionError(path)

    monkeypatch.setattr(cache, "write_atomically", refuse)
    check(case)
    check(case)
    assert len(compiles) == 2


def test_a_cache_that_is_no_folder_costs_a_recompile(case, compiles):
    cache.cache_folder().write_text("in the way")
    check(case)
    assert len(compiles) == 1


def test_the_dump_holds_no_layer_names(tmp_path, monkeypatch):
    monkeypatch.setenv("POPCNN_DUMP", str(tmp_path))
    builder = popcnn.Builder()
    x = builder.sign(builder.input((9,), name='secret "x"\n'), name="secret }")
    builder.build(builder.binary_dense(x, np.ones((2, 9)), name="secret")).compile("cpu", 1)
    (source,) = map(Path.read_text, tmp_path.glob("*.ll"))
    assert "define void @run" in source
    assert "secret" not in source
