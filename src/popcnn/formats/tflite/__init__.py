"""Imports TensorFlow Lite (LiteRT) models, by way of the ONNX importer.

`file` rewrites the flatbuffer as an ONNX model whose nodes are TFLite's own operators, in a domain
of their own. `operators` and `detection` translate each into ONNX's. So the walk, the views that
make NHWC free, and the limits are that importer's.

The graph holds real numbers. A quantised tensor is rounded to bytes and widened again, and
`transforms/fixed_point.py` then replaces the floats between two such roundings with integers.
"""

from __future__ import annotations

import ast
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from popcnn import limits
from popcnn.errors import naming
from popcnn.formats.onnx import InputShape, import_onnx
from popcnn.formats.onnx.ultralytics import with_head_and_labels
from popcnn.formats.tflite import detection  # noqa: F401 (it adds to the operators)
from popcnn.formats.tflite.file import Declared, read_flatbuffer
from popcnn.graph.file import MALFORMED
from popcnn.graph.interface import Port
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import Preprocessing, with_channels_first

_DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def read_tflite(path: Path, name: str, input_shape: InputShape | None = None) -> Network:
    """Errors begin with `name`."""
    with naming(name):
        model, takes, gives = read_flatbuffer(path)
    network = import_onnx(model, name, input_shape)
    with naming(name):
        interface = network.declared_interface
        inputs, outputs = _quantized(interface.inputs, takes), _quantized(interface.outputs, gives)
        interface = replace(interface, inputs=inputs, outputs=outputs)
        if not interface.is_implied_by(network.graph):
            network = replace(network, interface=interface)
        text = _appended_text(path)
        network = (_with_ultralytics_notes if text.startswith("{") else _with_labels)(network, text)
        # LiteRT's callers give such an image model its pixels as they are.
        if inputs[0].dtype == "uint8" and with_channels_first(network.graph):
            mean, scale = float(inputs[0].zero), inputs[0].scale or 1.0
            network = network.with_preprocessing(Preprocessing((mean,), (scale,), "stretch"))
        return network


def _quantized(ports: Sequence[Port], tensors: Sequence[Declared]) -> tuple[Port, ...]:
    return tuple(
        Port(port.shape, x.dtype.name, x.scales.item(), x.zeros.item()) if x.is_quantized else port
        for port, x in zip(ports, tensors, strict=True)
    )


def _appended_text(path: Path) -> str:
    """Tools append a zip archive to the file, whose first entry has labels or their own notes."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as file:
            return file.read(limits.TEXT_LENGTH.most).decode("utf-8-sig")
    except (IndexError, *_DAMAGED_ZIP):
        return ""


def _with_labels(network: Network, text: str) -> Network:
    """A classifier's, one a line."""
    labels, (first, *others) = tuple(map(str.strip, text.splitlines())), network.graph.outputs
    is_suited = not others and len(labels) == network.classes == network.graph.types[first].size
    return replace(network, labels=labels) if is_suited else network


def _with_ultralytics_notes(network: Network, text: str) -> Network:
    """They are the entries of its ONNX files, as JSON or in older files a Python literal."""
    try:
        notes = json.loads(text) if text[1:].lstrip().startswith('"') else ast.literal_eval(text)
        notes["names"] = (
            list(names.values()) if isinstance(names := notes["names"], dict) else names
        )
        entries = {key: str(value) for key, value in notes.items()}
    except (MemoryError, SyntaxError, *MALFORMED):
        return network
    return with_head_and_labels(network, entries)
