"""`drop_unused` is in `graph/rewriter.py`. This goes once its two importers take it from there."""

from popcnn.graph.rewriter import drop_unused

__all__ = ["drop_unused"]
