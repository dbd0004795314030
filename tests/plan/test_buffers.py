import itertools
import random

import pytest

from popcnn.plan.buffers import halo, share_buffers
from popcnn.plan.fusion import make_plan
from popcnn.runtime.model import network_of
from tests.support import HAND_MADE


def test_a_chain_needs_two_buffers():
    steps = list(itertools.pairwise("abcdef"))
    assert set(share_buffers(steps, dict.fromkeys("abcdef", "bits")).values()) == {0, 1}


@pytest.mark.parametrize("seed", range(10))
def test_tensors_that_share_have_one_layout_and_never_live_together(seed):
    draw = random.Random(seed)
    steps = [[draw.randrange(max(i - 4, 0), i), i - 1, i, "caller's"] for i in range(1, 30)]
    layouts = {tensor: draw.choice("ab") for tensor in range(30)}
    buffers = share_buffers(steps, layouts)
    assert buffers.keys() == layouts.keys()
    assert len(set(buffers.values())) < 12
    uses = {tensor: [i for i, step in enumerate(steps) if tensor in step] for tensor in layouts}
    for first, second in itertools.combinations(layouts, 2):
        if buffers[first] == buffers[second]:
            assert layouts[first] == layouts[second]
            assert max(uses[first]) < min(uses[second])


def test_a_halo_serves_every_reader():
    plan = make_plan(network_of(HAND_MADE["readers_with_different_padding"]().model).graph)
    readers = plan.convs_of("sign1")
    assert halo(readers) == ((2, 2), (2, 2))
    assert halo(readers[1:]) == ((0, 2), (1, 0))
    assert halo([]) == ((0, 0), (0, 0))
