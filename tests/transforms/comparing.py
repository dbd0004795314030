"""Compares a graph with what a pass has made of it."""

import numpy as np

from popcnn.backends.reference import evaluate
from popcnn.transforms.optimize import optimize
from tests.transforms.recognize.plain import quarters


def run(graph, inputs):
    """Rewrites may read an input as a vector, in memory order."""
    sources = graph.inputs.values()
    shaped = [
        x.reshape(len(x), -1) if len(source.shape) == 1 else x
        for x, source in zip(inputs, sources, strict=True)
    ]
    return evaluate(graph, shaped)


def assert_same_outputs(graph, rewritten, inputs):
    for actual, expected in zip(run(rewritten, inputs), run(graph, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def operations(graph):
    return " ".join(type(node.operation).__name__ for node in graph.nodes)


def optimized_kinds(graph, x=None):
    x, optimized = quarters(graph) if x is None else x, optimize(graph)
    assert_same_outputs(graph, optimized, [x])
    return [type(node.operation) for node in optimized.nodes]
