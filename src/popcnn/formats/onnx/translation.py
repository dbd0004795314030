"""Walks an ONNX graph node by node, and builds a `Graph` from the tensors that the nodes made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import inliner

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import budget
from popcnn.formats.onnx.constants import can_evaluate
from popcnn.formats.onnx.file import array_of, attributes_of, domain_of, name_of, subgraphs_of

# Each of these modules adds its operators to `OPERATORS`.
from popcnn.formats.onnx.operators import (  # noqa: F401
    OPERATORS,
    Call,
    arithmetic,
    convolutions,
    quantized,
    reductions,
    resizing,
    shapes,
)
from popcnn.formats.onnx.variables import MixesImages, Tensor, Value, Variable, ancestors
from popcnn.graph.file import MALFORMED
from popcnn.graph.graph import Graph, Node

OLDEST_OPSET = 7
_MOST_NAMES_SHOWN = 5
_ROUNDINGS = ("Floor", "Ceil", "Round")  # some exporters apply them to integers, which is harmless


def translate(graph: onnx.GraphProto, given: Mapping[str, Value], opset: int) -> list[Value]:
    """The graph's outputs, from its inputs and, for a branch, what surrounds it."""
    values: dict[str, Value] = dict(given)
    values |= {tensor.name: array_of(tensor) for tensor in graph.initializer}
    values |= {tensor.values.name: array_of(tensor) for tensor in graph.sparse_initializer}
    nodes = _live_nodes(graph)
    _require_supported(nodes, (name for name, x in values.items() if isinstance(x, Variable)))
    for node in nodes:
        where = f"node {name_of(node)!r} ({node.op_type})"
        try:
            with np.errstate(all="ignore"):
                results = _results(node, values, opset)
            stored = (x for x in results if isinstance(x, np.ndarray) and any(x.strides))
            budget().constants.add(sum(x.nbytes for x in stored))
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


def build_graph(inputs: Mapping[str, Tensor], outputs: Sequence[tuple[str, Tensor]]) -> Graph:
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


def _name_new_tensors(result: Tensor, name: str) -> None:
    for step, tensor in enumerate(ancestors([result], stop_at_names=True), 1):
        tensor.name = name if tensor is result else f"{name}.{step}"


# The nodes to translate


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
    for graph in subgraphs_of(node):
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
        listed = "; ".join(f"{op_type} ({_some(names)})" for op_type, names in missing.items())
        raise ModelError(
            f"popcnn does not run these operators: {listed}. Export the model without those "
            f"layers, or cut it before them with onnx.utils.extract_model"
        )


def _some(names: Sequence[str]) -> str:
    shown, more = ", ".join(map(repr, names[:_MOST_NAMES_SHOWN])), len(names) - _MOST_NAMES_SHOWN
    return f"node{'s' * (len(names) > 1)} {shown}" + (f" and {more} more" if more > 0 else "")


# Before the walk: the opset, and local functions


def opset_of(model: onnx.ModelProto) -> int:
    newest: int = onnx.defs.onnx_opset_version()
    opset = next((int(x.version) for x in model.opset_import if not domain_of(x)), newest)
    if opset < OLDEST_OPSET and any(_changed_since(opset, node) for node in model.graph.node):
        raise ModelError(
            f"it has opset {opset}, and popcnn reads opset {OLDEST_OPSET} onwards. "
            f"Convert it with onnx.version_converter"
        )
    return min(max(opset, OLDEST_OPSET), newest)


def _changed_since(opset: int, node: onnx.NodeProto) -> bool:
    is_plain = not domain_of(node) and onnx.defs.has(node.op_type, OLDEST_OPSET)
    return is_plain and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        subject = "with its functions inlined, it" if model.functions else "it"
        limits.ONNX_NODES.require(_inlined_total(model, lambda _: 1), subject)
        if not model.functions:
            return model
        _require_small_inlined(model, subject)
        return inliner.inline_local_functions(model)
    except RecursionError:
        raise ModelError("one of its functions calls itself. Export it again") from None
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"its functions cannot be inlined ({error})") from None


def _require_small_inlined(model: onnx.ModelProto, subject: str) -> None:
    stored = [x.ByteSize() for x in (*model.graph.node, *model.functions)]
    largest = max(stored)

    def size(node: onnx.NodeProto) -> int:
        borrowed = [entry for entry in node.attribute if entry.ref_attr_name]
        if any(entry.type in (entry.GRAPH, entry.GRAPHS) for entry in borrowed):
            raise ModelError("one of its functions takes a graph. Inline it with onnx.inliner")
        # What a caller passes in is no larger than the largest thing that is stored.
        bulky = sum(entry.type not in (entry.INT, entry.FLOAT) for entry in borrowed)
        return int(node.ByteSize() + bulky * largest)

    limits.UNPACKED_BYTES.for_file(sum(stored)).require(_inlined_total(model, size), subject)


def _inlined_total(model: onnx.ModelProto, measure: Callable[[onnx.NodeProto], int]) -> int:
    """The sum of `measure` over the nodes that inlining would give, without making them."""
    bodies = {(x.domain, x.name, x.overload): x.node for x in model.functions}

    @functools.cache
    def of_body(key: tuple[str, str, str]) -> int:
        return total(bodies[key])

    def of_node(node: onnx.NodeProto) -> int:
        key = (node.domain, node.op_type, node.overload)
        own = of_body(key) if key in bodies else measure(node)
        return own + sum(total(graph.node) for graph in subgraphs_of(node))

    def total(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(map(of_node, nodes))

    return total(model.graph.node)
