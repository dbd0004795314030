"""Moved to `popcnn.formats.onnx.export`."""

from popcnn.formats.onnx.export import interface_of

__all__ = ["interface_of"]
