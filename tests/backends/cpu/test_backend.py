"""Outputs that other software recorded, the summary and the profile, on every path."""

import numpy as np
import pytest

from popcnn.backends.cpu.runtime import host
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from tests.support import HAND_MADE, NAMES, six_network, xilinx_cnv
from tests.support.number_cases import NumberSketch

PATHS = list(INSTRUCTION_SETS)


@pytest.fixture(scope="module", params=NAMES)
def network(request, tmp_path_factory):
    return six_network(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def cnv(shared, tmp_path_factory):
    return xilinx_cnv(shared, tmp_path_factory.mktemp("cnv"))


def test_six_networks(network, isa, request):
    """Numbers of threads and forms of input take turns, so that each path meets them all."""
    turn = NAMES.index(request.node.callspec.params["network"]) + PATHS.index(isa)
    engine = network.model.compile("cpu", 1 + turn % 3)
    logits = engine(network.floats if turn % 2 else network.pixels)
    np.testing.assert_array_equal(logits, network.logits, strict=True)


def test_xilinx_cnv(cnv, isa):
    engine = cnv.model.compile("cpu", 1 + PATHS.index(isa) % 3)
    np.testing.assert_array_equal(engine(cnv.floats[:100]), cnv.logits[:100])
    scores = engine(cnv.pixels)
    np.testing.assert_array_equal(scores, cnv.logits)
    assert np.count_nonzero(scores[:, :10].argmax(axis=1) == cnv.classes) == 805


@pytest.fixture
def case():
    return HAND_MADE["mixed_scales_before_sign"]()


@pytest.mark.parametrize("path", ["generic", "avx2"])
def test_a_cpu_with_no_optional_features(case, path, monkeypatch):
    bare = Target(INSTRUCTION_SETS[path], host_target().triple, "generic", frozenset())
    monkeypatch.setattr(host, "host_target", lambda: bare)
    engine, reference = case.model.compile("cpu", 2), case.model.compile("reference")
    for inputs in case.inputs():
        np.testing.assert_array_equal(engine(*inputs), reference(*inputs))


def test_the_summary_names_the_path_and_why_it_is_slow(case, isa):
    summary = case.model.compile("cpu", 1).summary()
    assert isa in summary.device
    assert all(stage.kernel.startswith(isa) for stage in summary.stages)
    is_native, note = host_target().is_native, summary.stages[1].note
    assert ("lowered" in summary.device) == ("emulated" in note) == (not is_native)
    assert ("portable" in note) == (isa == "generic")


def test_the_profile_covers_every_stage(isa):
    case = HAND_MADE["overlapping_pools"]()
    engine = case.model.compile("cpu", 2)
    stages, profiles = engine.summary().stages, engine.profile(case.pixels(35))
    assert [(p.name, p.kernel) for p in profiles] == [(s.name, s.kernel) for s in stages]
    assert all(profile.seconds > 0 for profile in profiles)
    assert [bool(p.share_of_ceiling) for p in profiles] == [s.macs > 0 for s in stages]


def test_the_profile_names_each_kernel_and_the_summary_what_is_slow(monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "generic")
    b = NumberSketch()
    x = b.floats(b.depthwise(b.stem(16, (8, 8))), 16, groups=8)
    boxes = b.decode_boxes(b.scaled(b.sums(b.quantize(b.softmax(b.reorg(x))), 6)), [(0.5, 0.5)])
    engine = b.build(boxes).compile("cpu", 1)
    stages, profiles = engine.summary().stages, engine.profile(np.ones((1, 3, 8, 8)))
    assert [profile.kernel.removeprefix("generic ") for profile in profiles] == [
        *("float32", "depthwise", "float32", "rearrange", "softmax", "elementwise"),
        *("int8 pairs", "boxes"),
    ]
    assert [bool(p.share_of_ceiling) for p in profiles] == [s.macs > 0 for s in stages]
    assert ["fill 2 of 4 lanes" in stage.note for stage in stages[:3]] == [False, False, True]
