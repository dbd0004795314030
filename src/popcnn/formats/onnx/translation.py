"""Walks an ONNX graph, and gathers the tensors that its nodes made into a `Graph`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from popcnn.errors import ModelError
from popcnn.formats.onnx.allowance import allowance
from popcnn.formats.onnx.calls import Call
from popcnn.formats.onnx.reading import array_of, attributes_of
from popcnn.formats.onnx.survey import domain_of, live_nodes, name_of, require_supported
from popcnn.formats.onnx.variables import MixesImages, Tensor, Value, Variable, ancestors
from popcnn.graph.file import MALFORMED
from popcnn.graph.graph import Graph, Node

_ROUNDINGS = ("Floor", "Ceil", "Round")  # some exporters apply them to integers, which is harmless


def translate(graph: onnx.GraphProto, given: Mapping[str, Value], opset: int) -> list[Value]:
    """The graph's outputs, from its inputs and, for a branch, what surrounds it."""
    values: dict[str, Value] = dict(given)
    values |= {tensor.name: array_of(tensor) for tensor in graph.initializer}
    values |= {tensor.values.name: array_of(tensor) for tensor in graph.sparse_initializer}
    nodes = live_nodes(graph)
    require_supported(nodes, (name for name, x in values.items() if isinstance(x, Variable)))
    for node in nodes:
        where = f"node {name_of(node)!r} ({node.op_type})"
        try:
            with np.errstate(all="ignore"):
                results = _results(node, values, opset)
            stored = (x for x in results if isinstance(x, np.ndarray) and any(x.strides))
            allowance().constants.add(sum(x.nbytes for x in stored))
        except MixesImages:
            raise MixesImages(where) from None
        except ModelError as error:
            raise ModelError(f"{where}: {error}") from None
        except MALFORMED as error:
            raise ModelError(
                f"{where} is malformed: its attributes do not suit its inputs ({error})"
            ) from None
        for name, result in zip(node.output, results, strict=False):
            values[name] = result
            if isinstance(result, Variable):
                _name_new_tensors(result.tensor, str(name or name_of(node)))
    return [_value(values, output.name, "it gives") for output in graph.output]


def gather(inputs: Mapping[str, Tensor], outputs: Sequence[tuple[str, Tensor]]) -> Graph:
    """Inputs and outputs keep their ONNX names. A name that is taken gains primes."""
    names: dict[Tensor, str] = {}
    taken: set[str] = set()
    for name, tensor in outputs:
        _name_new_tensors(tensor, name)
    tensors = ancestors(tensor for _, tensor in outputs)
    wanted = [*inputs.items(), *outputs, *((str(x.name), x) for x in tensors)]
    for name, tensor in wanted:
        if tensor not in names:
            unique = name
            while unique in taken:
                unique += "'"
            names[tensor] = unique
            taken.add(unique)
    nodes = tuple(
        Node(names[x], x.operation, tuple(names[operand] for operand in x.operands))
        for x in tensors
        if x.operation
    )
    types = {name: tensor.type for name, tensor in inputs.items()}
    return Graph(types, nodes, tuple(names[tensor] for _, tensor in outputs))


def _results(node: onnx.NodeProto, values: Mapping[str, Value], opset: int) -> Sequence[Value]:
    inputs = tuple(_value(values, name, "it reads") if name else None for name in node.input)
    call = Call(node.op_type, inputs, attributes_of(node), opset, domain_of(node), len(node.output))
    if (call.domain, call.op_type) == ("", "If"):
        branch = call.attribute("then_branch" if call.constant(0).item() else "else_branch")
        return translate(branch, values, opset)
    _require_floats_where_needed(call)
    return call.results()


def _require_floats_where_needed(call: Call) -> None:
    """An operator that ONNX defines for floats alone would put fractions in an integer tensor."""
    x = call.optional(0)
    if x is None or x.dtype.kind not in "iu" or call.domain or call.op_type in _ROUNDINGS:
        return
    if onnx.defs.has(call.op_type):
        inputs = onnx.defs.get_schema(call.op_type).inputs
        if inputs and not any("int" in name for name in inputs[0].types):
            raise ModelError(
                f"its input is {x.dtype.name}, but ONNX does not define it for integers. "
                f"Put a Cast to float before it"
            )


def _value(values: Mapping[str, Value], name: str, verb: str) -> Value:
    if name not in values:
        raise ModelError(
            f"{verb} {name!r}, which no earlier node gives, or which is an optional output "
            f"that popcnn does not compute"
        )
    return values[name]


def _name_new_tensors(result: Tensor, name: str) -> None:
    for step, tensor in enumerate(ancestors([result], stop_at_names=True), 1):
        tensor.name = name if tensor is result else f"{name}.{step}"
