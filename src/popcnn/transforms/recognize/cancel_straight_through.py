from __future__ import annotations

from popcnn.graph.graph import Graph
from popcnn.graph.operations import Add, Affine, Combine
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.steps import is_step

_Term = tuple[str, int]  # a tensor and its sign


def cancel_straight_through(graph: Graph) -> Graph:
    """`x + (y - x)`, in any order of its terms, is `y`. Training writes it to get x's gradient."""
    draft = Draft(graph)
    for node in draft.visit():
        outer = _terms(draft, (node.name, 1))
        for opened, (name, sign) in zip(outer, reversed(outer), strict=True):
            inner = _terms(draft, opened)
            # Of the three terms, two must cancel, and the third be added.
            for term, (rest, rest_sign) in zip(inner, reversed(inner), strict=True):
                if term == (name, -sign) and rest_sign > 0:
                    draft.alias(node.name, rest)
            if inner and inner[0] == (inner[1][0], -inner[1][1]) and sign > 0:
                draft.alias(node.name, name)
    return draft.finish()


def _terms(draft: Draft, term: _Term) -> list[_Term]:
    """The two terms of a sum or a difference, or none."""
    node, sign = draft.nodes.get(term[0]), term[1]
    if not (node and is_step(node, draft.types)):
        return []
    match node.operation:
        case Add() | Combine("add"):
            return [_unnegated(draft, name, sign) for name in node.operands]
        case Combine("subtract"):
            first, second = node.operands
            return [_unnegated(draft, first, sign), _unnegated(draft, second, -sign)]
    return []


def _unnegated(draft: Draft, name: str, sign: int) -> _Term:
    match draft.operation(name):
        case Affine(scale, bias) if (scale == -1).all() and not bias.any():
            return draft.nodes[name].operands[0], -sign
    return name, sign
