from itertools import combinations

import numpy as np
import pytest

from popcnn.backends.cpu.export.workspace import Block, place_blocks


def test_a_chain_needs_only_its_largest_pair():
    """Placed by size alone, these would need 7 kB."""
    sizes = (3072, 2048, 2048, 4096)
    assert place_blocks(Block(size, step, step + 1) for step, size in enumerate(sizes)) == 6144


@pytest.mark.parametrize("seed", range(5))
def test_blocks_that_share_a_step_never_overlap(seed):
    rows = np.random.default_rng(seed).integers(0, (5000, 20, 5), (40, 3)).tolist()
    blocks = [Block(size, first, first + steps) for size, first, steps in rows]
    assert place_blocks(blocks) == max(block.end for block in blocks)
    for a, b in combinations(blocks, 2):
        assert a.last < b.first or b.last < a.first or a.end <= b.offset or b.end <= a.offset
