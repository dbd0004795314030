"""Imports the nodes that `export` writes for a head, a suppression or a fixed-point layer.

A pattern finds each group, and one node of popcnn's own domain replaces it. That node's translation
gives back the operation that was exported. This module matches patterns, and `detection` and
`fixed_point` define them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from popcnn.formats.onnx.file import array_of, domain_of

DOMAIN = "popcnn"  # of the nodes that stand for groups. They exist only during an import
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
# Tools that rewrite a model may spell these out.
_DEFAULTS = {"allowzero": 0, "fmod": 0, "noop_with_empty_axes": 0, "saturate": 1}


class Pattern:
    """A node with exactly these attributes.

    Each input is a pattern, or a name or `Constant` that is the same tensor wherever it occurs.
    """

    def __init__(self, op_type: str, *inputs: Pattern | Constant | str, **attributes: Any) -> None:
        self.op_type, self.inputs, self.attributes = op_type, inputs, attributes


@dataclass(frozen=True)
class Constant:
    """A constant of this type and, if that is given, with this many axes."""

    name: str
    data_type: int
    rank: int | None = None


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

    def match(self, tensor: str, pattern: Pattern) -> dict[str, Any] | None:
        """If `pattern` gives `tensor`: the tensor of each name, and the values of each constant."""
        bound: dict[Constant | str, str] = {}
        if not self._bind(tensor, pattern, bound):
            return None
        constants = {x.name: self._constants[bound[x]] for x in bound if isinstance(x, Constant)}
        names = {x: bound[x] for x in bound if isinstance(x, str)}
        return names | {name: array_of(stored) for name, stored in constants.items()}

    def _bind(self, tensor: str, pattern: Pattern | Constant | str, bound: dict[Any, str]) -> bool:
        if isinstance(pattern, Constant):
            stored = self._constants.get(tensor)
            if stored is None or stored.data_type != pattern.data_type:
                return False
            if pattern.rank not in (None, len(stored.dims)):
                return False
        if not isinstance(pattern, Pattern):
            return bound.setdefault(pattern, tensor) == tensor
        node = self.producers.get(tensor)
        if not node or node.op_type != pattern.op_type or len(node.input) != len(pattern.inputs):
            return False
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        return _DEFAULTS | attributes == _DEFAULTS | pattern.attributes and all(
            self._bind(name, inner, bound)
            for name, inner in zip(node.input, pattern.inputs, strict=True)
        )


def replacement(op_type: str, inputs: list[str], output: str, **attributes: Any) -> onnx.NodeProto:
    """The node that stands for a group."""
    for key, value in attributes.items():
        attributes[key] = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
    return helper.make_node(op_type, inputs, [output], domain=DOMAIN, layer=output, **attributes)


def with_replacements(
    graph: onnx.GraphProto, replacements: Mapping[str, onnx.NodeProto]
) -> onnx.GraphProto:
    """Each takes the place of the node that gave its tensor. Nothing then reads the rest."""
    if not replacements:
        return graph
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    for node in copy.node:
        if len(node.output) == 1 and node.output[0] in replacements:
            node.CopyFrom(replacements[node.output[0]])
    return copy
