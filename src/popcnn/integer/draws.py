"""Random numbers that depend only on the seed, the step, the site and an element's index."""

from __future__ import annotations

import itertools

import numpy as np

from popcnn.graph.tensor import Array

GOLDEN = 0x9E3779B9
MIXING = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))  # a shift to fold in, then a factor
INITIAL_STEP = 2**32 - 1
LFSR_PERIOD = 255


def _next_state(x: int, _: object) -> int:
    return (x << 1 & 255) | (x >> 7 ^ x >> 5 ^ x >> 4 ^ x >> 3) & 1


LFSR_STATES = np.array([*itertools.accumulate(range(254), _next_state, initial=255)], np.uint8)


def mix(x: Array) -> Array:
    """On `uint32`."""
    for shift, factor in MIXING:
        x = (x ^ x >> shift) * np.uint32(factor)
    return x


def key(seed: int, step: int, site: int) -> int:
    start = np.array([(seed + GOLDEN) % 2**32], np.uint32)
    return int(mix(mix(mix(start) ^ int(step)) ^ int(site))[0])


def counter_draws(key: int, count: int) -> Array:
    return mix(np.arange(count, dtype=np.uint32) * np.uint32(GOLDEN) + key).astype(np.int64)


def lfsr_draws(key: int, count: int) -> Array:
    """The register is never 0, so alone it rounds up too often. The key makes each draw uniform."""
    states = LFSR_STATES[(key + np.arange(count)) % LFSR_PERIOD].astype(np.int64)
    return ((states << 24) + key) % 2**32
