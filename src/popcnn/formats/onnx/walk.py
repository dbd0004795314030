"""Translates an ONNX graph node by node, each with its function in `operators`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from popcnn.errors import ModelError, listed
from popcnn.formats.onnx import file
from popcnn.formats.onnx.budget import budget
from popcnn.formats.onnx.constants import can_evaluate
from popcnn.formats.onnx.file import array_of, domain_of, name_of

# Each of these modules adds its operators to `OPERATORS`.
from popcnn.formats.onnx.operators import (  # noqa: F401
    OPERATORS,
    Call,
    arithmetic,
    convolutions,
    einsum,
    indexing,
    matrices,
    pools,
    quantized,
    recurrent,
    reductions,
    resizing,
    sampling,
    shapes,
    suppression,
    vendors,
)
from popcnn.formats.onnx.ragged import RaggedValues
from popcnn.formats.onnx.variables import MixesImages, Value, Variable, name_new_tensors
from popcnn.graph.file import MALFORMED

_ROUNDINGS = ("Floor", "Ceil", "Round")  # some exporters apply them to integers, which is harmless


def translate(graph: onnx.GraphProto, given: Mapping[str, Value], opset: int) -> list[Value]:
    """The graph's outputs, from its inputs."""
    ragged = RaggedValues()
    values = _walk(graph, given, opset, ragged)
    return [ragged.as_output(y.name, value) for y, value in zip(graph.output, values, strict=True)]


def _walk(
    graph: onnx.GraphProto, given: Mapping[str, Value], opset: int, ragged: RaggedValues
) -> list[Value]:
    """The same for a branch, whose inputs are what surrounds it."""
    values: dict[str, Value] = dict(given)
    values |= {tensor.name: array_of(tensor) for tensor in graph.initializer}
    values |= {tensor.values.name: array_of(tensor) for tensor in graph.sparse_initializer}
    nodes = _live_nodes(graph)
    _require_supported(nodes, (name for name, x in values.items() if isinstance(x, Variable)))
    read = {y.name for y in graph.output}.union(*map(_reads, nodes))
    for node in nodes:
        where = f"node {name_of(node)!r} ({node.op_type})"
        try:
            with np.errstate(all="ignore"):
                results = _results(node, _call(node, values, opset, read), values, ragged)
            stored = (x for x in results if isinstance(x, np.ndarray) and any(x.strides))
            budget().constants.add(sum(x.nbytes for x in stored))
        except MixesImages as reason:
            raise type(reason)(where) from None
        except ModelError as error:
            raise ModelError(f"{where}: {error}") from None
        except MALFORMED as error:
            raise ModelError(
                f"{where} is malformed: its attributes do not suit its inputs ({error})"
            ) from None
        for name, result in zip(node.output, results, strict=False):
            values[name] = result
            if isinstance(result, Variable):
                name_new_tensors(result.tensor, str(name or name_of(node)))
    return [_value(values, output.name, "it gives") for output in graph.output]


def _call(node: onnx.NodeProto, values: Mapping[str, Value], opset: int, read: set[str]) -> Call:
    inputs = tuple(_value(values, name, "it reads") if name else None for name in node.input)
    attributes = file.attributes_of(node)
    used = frozenset(index for index, name in enumerate(node.output) if name in read)
    return Call(node.op_type, inputs, attributes, opset, domain_of(node), len(node.output), used)


def _results(
    node: onnx.NodeProto, call: Call, values: Mapping[str, Value], ragged: RaggedValues
) -> Sequence[Value]:
    if (call.domain, call.op_type) == ("", "If"):
        branch = call.attribute("then_branch" if call.constant(0).item() else "else_branch")
        ragged.require_fixed(node.input[0])
        results = _walk(branch, values, call.opset, ragged)
        ragged.rename([y.name for y in branch.output], node.output)
        return results
    _require_floats_where_needed(call)
    return ragged.results(call, node.input, node.output)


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


def _live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that the outputs depend on, each after the nodes that it reads."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    waiting = [(makers[y.name], False) for y in graph.output if y.name in makers]
    seen: set[int] = set()
    order = []
    while waiting:
        index, is_ready = waiting.pop()
        if is_ready:
            order.append(index)
        elif index not in seen:
            seen.add(index)
            waiting.append((index, True))
            waiting += [(makers[x], False) for x in _reads(nodes[index]) if x in makers]
    # The file's own order is kept if it is a valid one: it decides how long tensors live.
    is_sorted = all(makers.get(x, -1) < index for index in order for x in _reads(nodes[index]))
    return [nodes[index] for index in (sorted(order) if is_sorted else order)]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in file.subgraphs_of(node):
        yield from (name for inner in graph.node for name in _reads(inner))
        yield from (output.name for output in graph.output)


def _require_supported(nodes: Sequence[onnx.NodeProto], variables: Iterable[str]) -> None:
    """Names every missing operator in one error, before any node is translated."""
    computed, missing = set(variables), dict[str, list[str]]()
    for node in nodes:
        key = (domain_of(node), node.op_type)
        is_constant = key in (("", "Shape"), ("", "Size")) or computed.isdisjoint(_reads(node))
        if not is_constant:
            computed.update(name for name in node.output if name)
        is_known = key in OPERATORS or key == ("", "If")
        if not (is_known or (is_constant and not key[0] and can_evaluate(str(node.op_type)))):
            missing.setdefault(".".join(map(str, filter(None, key))), []).append(name_of(node))
    if missing:
        found = "; ".join(f"{op_type} ({_nodes(names)})" for op_type, names in missing.items())
        raise ModelError(
            f"popcnn does not run these operators: {found}. Export the model without those "
            f"layers, or cut it before them with onnx.utils.extract_model"
        )


def _nodes(names: Sequence[str]) -> str:
    return f"node{'s' * (len(names) > 1)} {listed([repr(name) for name in names])}"
