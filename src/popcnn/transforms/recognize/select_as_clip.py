from __future__ import annotations

import numpy as np

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Clip, Operation, Select, WithConstant
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.steps import constant_of, is_uniform


def select_as_clip(graph: Graph) -> Graph:
    """`where(x > c, c, x)` is a clip, which later rewrites know to keep the order of values."""
    draft = Draft(graph)
    for node in draft.visit():
        test = draft.nodes.get(node.operands[0])
        if isinstance(node.operation, Select) and test and (clip := _clip(draft, node, test)):
            draft.define(node.name, clip, *test.operands)
    return draft.finish()


def _clip(draft: Draft, select: Node, test: Node) -> Operation | None:
    comparison, (x, *_), (_, if_true, if_false) = test.operation, test.operands, select.operands
    if not (isinstance(comparison, WithConstant) and comparison.function in ("less", "less_equal")):
        return None
    limits = constant_of(draft.operation(if_false if if_true == x else if_true))
    if x not in (if_true, if_false) or limits is None:
        return None
    if not (np.array_equal(limits, comparison.values) and np.isfinite(limits).all()):
        return None
    keeps_larger = comparison.value_first == (if_true == x)
    if not is_uniform(limits):
        return WithConstant("maximum" if keeps_larger else "minimum", limits)
    return Clip(float(limits[0]), None) if keeps_larger else Clip(None, float(limits[0]))
