"""ONNX. Importing this package imports `onnx`, which takes a while, so callers do it late."""

from popcnn.formats.onnx import operators, qonnx, quantized  # noqa: F401 (they register operators)
from popcnn.formats.onnx.importing import import_onnx
from popcnn.formats.onnx.reading import read_onnx

__all__ = ["import_onnx", "read_onnx"]
