from __future__ import annotations

import numpy as np

from popcnn.graph.graph import Graph
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.steps import is_step


def share_repeats(graph: Graph) -> Graph:
    """Computes equal element-wise steps once, so that later rewrites see equal tensors as one."""
    draft = Draft(graph)
    first: dict[object, str] = {}
    for node in draft.visit():
        if is_step(node, draft.types):
            fields = vars(node.operation).values()
            settings = tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in fields)
            earlier = first.setdefault((type(node.operation), settings, node.operands), node.name)
            if earlier != node.name:
                draft.alias(node.name, earlier)
    return draft.finish()
