"""A pool ends its stage, so a sign or a quantiser behind one would be a stage of its own.

The pass `pool_last` does the like only where no value can be NaN, which float inputs rule out.
"""

from __future__ import annotations

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.monotone import exact_slopes
from popcnn.graph.tensor import Array
from popcnn.transforms.optimize.negation import negated, readers_can_negate
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.encoding import threshold_steps


def narrow_before_pools(graph: Graph) -> Graph:
    draft = Draft(graph)
    flipped: dict[str, Array] = {}
    for node in draft.visit():
        if (falls := flipped.get(node.operands[0])) is not None:
            draft.define(node.name, negated(node, falls).operation, *node.operands)
        if not isinstance(node.operation, ops.Threshold | ops.Quantize):
            continue
        pool, steps, falls = _way_from_a_pool(graph, node)
        if pool is None:
            continue
        last: list[ops.Operation] = [node.operation]
        if falls.any():
            if not (
                isinstance(node.operation, ops.Threshold) and readers_can_negate(graph, node.name)
            ):
                continue
            # There the bit is set where no value of the window fails, so pool the failures.
            last, flipped[node.name] = threshold_steps(node.operation.levels, falls), falls
        draft.define_chain(node.name, [*steps, *last, pool.operation], *pool.operands)
    return draft.finish()


def _way_from_a_pool(graph: Graph, node: Node) -> tuple[Node | None, list[ops.Operation], Array]:
    """A pool that can move, the monotone steps from there, and the channels in which they fall."""
    steps: list[ops.Operation] = []
    slopes, is_shared = np.ones(graph.types[node.name].channels), False
    while earlier := graph.producers.get(node.operands[0]):
        node, is_shared = earlier, is_shared or not graph.only_reader(earlier.name)
        if isinstance(node.operation, ops.MaxPool):
            # Where the floats are pooled too, one stage does both only if windows do not overlap.
            window = node.operation.window
            return None if is_shared and window.stride != window.size else node, steps, slopes < 0
        if (own := exact_slopes(node.operation)) is None:
            break
        steps.insert(0, node.operation)
        slopes *= own
    return None, steps, slopes < 0
