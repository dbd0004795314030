"""Rewrites from graph to graph. Each keeps every output exactly."""

from __future__ import annotations

from popcnn.graph.graph import Graph
from popcnn.transforms.optimize.bound_truncation import bound_truncation
from popcnn.transforms.optimize.concatenate_last import concatenate_last
from popcnn.transforms.optimize.drop_identities import drop_identities
from popcnn.transforms.optimize.drop_unused import drop_unused
from popcnn.transforms.optimize.flatten_input import flatten_input
from popcnn.transforms.optimize.fold_into_threshold import fold_into_threshold
from popcnn.transforms.optimize.merge_rescales import merge_rescales
from popcnn.transforms.optimize.pool_last import pool_last
from popcnn.transforms.optimize.rescale_pixels import rescale_pixels

PASSES = (
    drop_identities,
    rescale_pixels,
    drop_unused,
    bound_truncation,
    pool_last,  # norm, pool, sign: the sign comes up to the norm
    fold_into_threshold,
    pool_last,  # pool, norm, sign: the norm has gone
    fold_into_threshold,  # scale, pool, norm, sign: the sign has come up to the scale
    merge_rescales,
    concatenate_last,
    flatten_input,
)


def optimize(graph: Graph) -> Graph:
    for rewrite in PASSES:
        graph = rewrite(graph)
    return graph
