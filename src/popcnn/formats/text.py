"""Moved to `popcnn.formats`."""

from popcnn.formats import read_text

__all__ = ["read_text"]
