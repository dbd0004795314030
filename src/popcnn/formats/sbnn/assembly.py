"""Moved to `popcnn.formats.sbnn`."""

from popcnn.formats.sbnn import assemble

__all__ = ["assemble"]
