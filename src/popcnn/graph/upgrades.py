"""Reads the operations of earlier versions of the model file as today's.

Version 2 added operations, and fields whose defaults are what version 1 meant. Version 3 added
Rescale and IntegerMean. Version 4 added a detector's distance_power and family and a letterbox's
fill, and merged operations.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.rewriter import Rewriter, as_pass
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, UINT8, Array


def upgrade_entry(entry: Mapping[str, Any], arrays: Mapping[str, Array]) -> dict[str, Any]:
    """A node of versions 1 to 3, as JSON."""
    operation, fields = entry["operation"], dict(entry["fields"])
    match operation:
        case "Curve":
            operation = "Activation"
        case "Multiply":
            operation, fields = "Combine", {"function": "multiply"}
        case "Conv" | "Dense":
            shape, data = fields["weights"]["shape"], fields["weights"]["packed"]
            weights = {"format": asdict(BINARY), "shape": shape, "data": data}
            operation, fields = "Conv", {"window": None} | fields | {"weights": weights}
        case "FloatProduct" | "ByteProduct":
            format, data = FLOAT32 if operation == "FloatProduct" else INT8, fields["weights"]
            weights = {"format": asdict(format), "shape": list(arrays[data].shape), "data": data}
            operation, fields = "Conv", fields | {"weights": weights}
    return {**entry, "operation": operation, "fields": fields}


@as_pass
def upgrade_graph(rewriter: Rewriter, node: Node) -> None:
    """Versions 2 and 3 hold binary weights on uint8 as three nodes, with floats between them."""
    sums = rewriter.nodes.get(node.operands[0])
    centred = rewriter.nodes.get(sums.operands[0]) if sums else None
    if not (sums and centred):
        return
    match centred.operation, sums.operation, node.operation:
        case ops.Normalize(mean, scale), ops.Conv(weights) as conv, ops.Truncate(bound):
            (source,), zero = centred.operands, int(mean[0].clip(0, 255))
            if (
                (rewriter.types[source].format, weights.format) == (UINT8, BINARY)
                and (mean == zero).all()
                and (scale == 1).all()
                and weights.fan_in * max(zero, 255 - zero) <= bound
            ):
                rewriter.define(node.name, replace(conv, zero=zero), source)
