"""Folds a scaling into the float product beside it, and a shift after a shortcut into a bias."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import FLOAT32, Array
from popcnn.graph.weights import Weights
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.padding import is_padded
from popcnn.transforms.recognize.products import by_input, weighted
from popcnn.transforms.recognize.scalings import Segment, terms_of
from popcnn.transforms.recognize.sensitivity import sensitive_tensors
from popcnn.transforms.recognize.steps import is_step


def scale_filters(graph: Graph) -> Graph:
    draft, sensitive = Draft(graph), sensitive_tensors(graph)
    for node in draft.visit():
        first = draft.nodes.get(node.operands[0])
        if not (first and graph.only_reader(first.name)) or node.name in sensitive:
            continue
        if line := _line(draft, node):
            if ops.is_conv(first.operation, FLOAT32):
                _define(draft, node.name, _followed_by(first.operation, *line), first.operands)
            elif isinstance(first.operation, ops.Add) and (line[0] == 1).all():
                _shift_a_term(graph, draft, node.name, first, line[1])
        elif ops.is_conv(node.operation, FLOAT32) and first.operands[0] in graph.inputs:
            # An input's normalisation would be a stage of its own. The padding is not shifted.
            line = _line(draft, first)
            if line and not (line[1].any() and is_padded(node.operation.window)):
                _define(draft, node.name, _preceded_by(node.operation, *line), first.operands)
    return draft.finish()


def _line(draft: Draft, node: Node) -> tuple[Array, Array] | None:
    terms = terms_of(node.operation)
    return None if terms is None else Segment(terms).line(draft.types[node.name].channels)


def _with(product: ops.Conv, factors: Array, bias: Array) -> ops.Conv:
    weights = Weights.of(product.weights.values() * factors.astype(np.float32))
    return replace(product, weights=weights, bias=bias.astype(np.float32))


def _followed_by(product: ops.Conv, scale: Array, bias: Array) -> ops.Conv:
    return _with(product, scale[:, None, None, None], product.bias * scale + bias)


def _preceded_by(product: ops.Conv, scale: Array, bias: Array) -> ops.Conv:
    return _with(product, by_input(product, scale), product.bias + weighted(product, bias))


def _define(draft: Draft, name: str, product: ops.Conv, operands: tuple[str, ...]) -> None:
    if np.isfinite(product.weights.values()).all() and np.isfinite(product.bias).all():
        draft.define(name, product, *operands)


def _shift_a_term(graph: Graph, draft: Draft, name: str, total: Node, shift: Array) -> None:
    for place, term in enumerate(map(draft.nodes.get, total.operands)):
        is_private = term and term.name in graph.types and graph.only_reader(term.name)
        if not (term and is_private and is_step(total, draft.types)):
            continue
        if isinstance(term.operation, ops.Affine) or ops.is_conv(term.operation, FLOAT32):
            shifted = replace(term.operation, bias=(term.operation.bias + shift).astype(np.float32))
            operands = list(total.operands)
            operands[place] = draft.add(f"{term.name}.shifted", shifted, *term.operands)
            draft.define(name, total.operation, *operands)
            return
