"""Moved to `popcnn.formats`."""

from popcnn.formats import DAMAGED_GZIP, read_unpacked

__all__ = ["DAMAGED_GZIP", "read_unpacked"]
