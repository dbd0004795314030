"""All hand-made cases and some random ones, for the tests of what lies before the back ends."""

import functools

from popcnn.runtime.model import network_of
from tests.support.hand_made import HAND_MADE
from tests.support.random_graphs import random_graph
from tests.support.random_networks import random_sbnn

_MAKERS = {
    **HAND_MADE,
    **{f"sbnn-{seed}": functools.partial(random_sbnn, seed) for seed in range(12)},
    **{f"graph-{seed}": functools.partial(random_graph, seed) for seed in range(40)},
}
EVERY_CASE = {name: functools.cache(make) for name, make in _MAKERS.items()}


def graphs_and_inputs(case, batch=2):
    """The graph that takes floats and the one that takes pixels, each with its inputs."""
    network = network_of(case.model)
    return zip((network.graph, network.pixel_graph), case.inputs(batch), strict=False)
