from dataclasses import replace

import pytest

from popcnn.backends.cuda.codegen.target import Path
from popcnn.graph import operations as ops
from popcnn.graph.tensor import INT8
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import A100, H100, launch_plan_of
from tests.support.few_bits import FewBitSketch


def choices_of(b, *outputs, target=H100):
    """For the convolutions."""
    launch_plan = launch_plan_of(network_of(b.build(*outputs)).graph, target)
    pairs = zip(launch_plan.plan.stages, launch_plan.choices(), strict=True)
    return [choice for stage, choice in pairs if stage.conv]


@pytest.mark.parametrize(
    ("widths", "channels", "options", "target", "reason"),
    [
        (("1", "2"), 64, {}, H100, ""),
        (("2", "3"), 256, {}, H100, ""),
        (("2", "2"), 64, {"size": None}, A100, ""),
        (("4", "4"), 256, {}, H100, "16 products of bit planes"),
        (("2", "3"), 256, {}, A100, "6 products of bit planes"),
        (("2", "2"), 64, {"size": 1}, H100, "a window of this size"),
        (("1", "2"), 64, {"groups": 4}, H100, "groups are too narrow"),
        (("1", "2"), 64, {}, replace(A100, capability=120, path=Path.INT8), "no one-bit tensor"),
    ],
)
def test_a_layer_runs_on_planes_or_says_why_not(widths, channels, options, target, reason):
    b = FewBitSketch(*widths)
    sums = b.sums(b.levels(b.input((channels, 8, 8))), channels, **options)
    (choice,) = choices_of(b, sums, target=target)
    assert ("u8" if reason else "b1") in choice.kernel
    assert reason in choice.reason if reason else not choice.reason


def test_a_short_window_follows_a_long_one_on_the_same_input():
    b = FewBitSketch("2", "2")
    x = b.levels(b.input((64, 8, 8)))
    choices = choices_of(b, b.sums(x, 128, stride=2), b.sums(x, 128, 1, stride=2))
    assert all("b1" in choice.kernel for choice in choices)


@pytest.mark.parametrize("user", ["int8", "rearranges it", "writes it", "splits an octet"])
def test_a_tensor_stays_bytes_for_a_stage_that_needs_them(user):
    b = FewBitSketch("1", "2")
    x, others = b.levels(b.input((64, 8, 8))), []
    turn = ops.Rearrange.transposing(x.shape, (0, 2, 1), x.shape)
    if user == "int8":
        others = [b.sums(x, 8, format=INT8)]
    elif user == "rearranges it":
        others = [b.raw(turn, x)]
    else:
        x = b.raw(turn if user == "writes it" else ops.Slice(3, 64), x)
    *_, choice = choices_of(b, b.sums(x, 64), *others)
    assert "u8" in choice.kernel and "for the sake of another layer" in choice.reason
