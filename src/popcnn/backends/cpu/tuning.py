"""Lookup or popcount for binary convolutions: known for most CPUs, and timed for the rest."""

from __future__ import annotations

import functools

import numpy as np

from popcnn.backends.cache import compile_cached
from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.program import CpuProgram
from popcnn.backends.cpu.target import Target
from popcnn.backends.cpu.timing import least_seconds
from popcnn.graph.builder import GraphBuilder, build_graph
from popcnn.plan.fusion import make_plan

# Filters that fill one vector leave lookup less to share, so they get a trial of their own.
_NARROW, _WIDE = 64, 256
_SAMPLE_EXTENT = (14, 14)


def prefers_lookup(target: Target, filters: int) -> bool:
    if not (target.isa.has_lookup and idioms.can_look_up(target)):
        return False
    if not (target.counts_words and target.is_native):
        return True  # popcount is then made of lookups itself
    return lookup_wins(target, _NARROW if filters <= _NARROW else _WIDE)


@functools.cache
def lookup_wins(target: Target, filters: int) -> bool:
    """The verdict is cached on disk too, so that every start makes the same choice."""

    def trial() -> bytes:
        lookup, popcount = (_sample_seconds(target, filters, way) for way in (True, False))
        return b"lookup" if lookup < popcount else b"popcount"

    question = f"lookup or popcount for {filters} filters?"
    settings = [target.isa.name, target.cpu, target.llvm_features]
    return compile_cached(question, ".txt", settings, trial) == b"lookup"


def _sample_seconds(target: Target, filters: int, use_lookup: bool) -> float:
    """The time of a 3x3 layer from bits to bits, with the stages that feed and drain it."""
    random, builder = np.random.default_rng(0), GraphBuilder()
    x = builder.sign(builder.input((filters, *_SAMPLE_EXTENT)))
    x = builder.sign(
        builder.binary_conv(x, random.random((filters, filters, 3, 3)) < 0.5, padding=1)
    )
    graph = build_graph(builder, builder.binary_dense(x, np.ones((1, np.prod(x.shape)), bool)))
    program = CpuProgram(make_plan(graph), target, lambda _: use_lookup, team=None)
    floats = random.standard_normal((1, filters, *_SAMPLE_EXTENT), np.float32)
    sums = np.empty((1, 1), np.int32)
    return least_seconds(lambda: program.run([floats], [sums]))
