"""What Ultralytics' exporters record in an ONNX file's metadata, as Python literals.

YOLOv5 writes `stride` and `names`. The `ultralytics` package adds `task`, `imgsz` and more.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Mapping
from dataclasses import replace

from popcnn.errors import ModelError
from popcnn.graph.network import Network


def with_head_and_labels(network: Network, metadata: Mapping[str, str]) -> Network:
    """Entries that do not suit the graph are ignored, since a tool may have edited it."""
    if "stride" not in metadata or not (labels := _labels(metadata)):
        return network
    if metadata.get("task") == "classify" and len(labels) == network.classes:
        return replace(network, labels=labels)
    for head in _possible_heads(metadata):
        with contextlib.suppress(ModelError):
            return replace(network.with_head(head), labels=labels)
    return network


def exported_extent(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """The height and width that a model with a dynamic input was exported for."""
    match _literal(metadata, "imgsz"):
        case [int(height), int(width)] if "stride" in metadata:
            return height, width
    return None


def _possible_heads(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """None for masks, keypoints and turned boxes, whose outputs would be lost among the boxes."""
    if "task" not in metadata:
        return ("yolov5",)
    # RT-DETR's rows may have six values too, but they are other ones.
    is_detr = "detr" in metadata.get("head", metadata.get("description", "")).lower()
    if metadata["task"] != "detect" or is_detr:
        return ()
    arguments = _literal(metadata, "args")
    has_nms = isinstance(arguments, dict) and arguments.get("nms") is True
    return ("final",) if has_nms or _literal(metadata, "end2end") is True else ("yolov8", "final")


def _labels(metadata: Mapping[str, str]) -> tuple[str, ...]:
    match _literal(metadata, "names"):
        case list(names):
            return tuple(map(str, names))
        case dict(names) if names.keys() == set(range(len(names))):
            return tuple(str(names[number]) for number in range(len(names)))
    return ()


def _literal(metadata: Mapping[str, str], key: str) -> object:
    with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return ast.literal_eval(metadata.get(key, "None"))
    return None
