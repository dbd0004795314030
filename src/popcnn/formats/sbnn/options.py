"""Moved to `popcnn.formats.sbnn.architecture`."""

from popcnn.formats.sbnn.architecture import Conv, Dense, Output

__all__ = ["Conv", "Dense", "Output"]
