"""Finds groups of ONNX nodes by their structure, and puts one node in the place of each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from popcnn.formats.onnx.reading import array_of
from popcnn.formats.onnx.survey import domain_of
from popcnn.graph.tensor import Array

DOMAIN = "popcnn"  # of the nodes that stand for groups. They exist only during an import

# Tools that rewrite a model may spell these out.
_DEFAULTS = {"allowzero": 0, "fmod": 0, "noop_with_empty_axes": 0, "saturate": 1}


class Pattern:
    """A node with exactly these attributes.

    Each input is a pattern, or a variable that stands for the same tensor wherever it occurs.
    """

    def __init__(self, op_type: str, *inputs: Pattern | str, **attributes: Any) -> None:
        self.op_type, self.inputs, self.attributes = op_type, inputs, attributes


class Matcher:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.producers = {
            name: node for node in graph.node if not domain_of(node) for name in node.output
        }
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._constants |= {
            name: entry.t
            for name, node in self.producers.items()
            if node.op_type == "Constant"
            for entry in node.attribute
            if entry.name == "value"
        }

    def match(self, tensor: str, pattern: Pattern) -> dict[str, str] | None:
        """The tensor that each variable stands for, if `pattern` is what gives `tensor`."""
        found: dict[str, str] = {}
        return found if self._bind(tensor, pattern, found) else None

    def constant(self, tensor: str, dtype: type[np.generic]) -> Array | None:
        """A tensor's values, if it is a constant of this type."""
        stored = self._constants.get(tensor)
        if stored is None or stored.data_type != helper.np_dtype_to_tensor_dtype(np.dtype(dtype)):
            return None
        return array_of(stored)

    def _bind(self, tensor: str, pattern: Pattern | str, found: dict[str, str]) -> bool:
        if isinstance(pattern, str):
            return found.setdefault(pattern, tensor) == tensor
        node = self.producers.get(tensor)
        if node is None or (node.op_type, len(node.input)) != (
            pattern.op_type,
            len(pattern.inputs),
        ):
            return False
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        return _DEFAULTS | attributes == _DEFAULTS | pattern.attributes and all(
            self._bind(name, inner, found)
            for name, inner in zip(node.input, pattern.inputs, strict=True)
        )


def replacement(op_type: str, inputs: list[str], output: str, **attributes: Any) -> onnx.NodeProto:
    """The node that stands for a group. Attributes that are None are left out."""
    return helper.make_node(op_type, inputs, [output], domain=DOMAIN, layer=output, **attributes)


def with_replacements(
    graph: onnx.GraphProto, replacements: Mapping[str, onnx.NodeProto]
) -> onnx.GraphProto:
    """Each takes the place of the node that gave its tensor. The rest of its group goes unread."""
    if not replacements:
        return graph
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    for node in copy.node:
        if len(node.output) == 1 and node.output[0] in replacements:
            node.CopyFrom(replacements[node.output[0]])
    return copy
