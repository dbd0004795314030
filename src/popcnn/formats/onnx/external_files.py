"""Moved to `popcnn.formats.onnx.file`."""

from popcnn.formats.onnx.file import external_files

__all__ = ["external_files"]
