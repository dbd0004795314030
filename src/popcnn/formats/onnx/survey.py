"""What is known of a model before translating it: its opset, its live nodes, what it lacks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx
from onnx import inliner

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import OPERATORS
from popcnn.formats.onnx.evaluator import can_evaluate
from popcnn.formats.onnx.reading import subgraphs_of

OLDEST_OPSET = 7
_MOST_NAMES_SHOWN = 5


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def name_of(node: onnx.NodeProto) -> str:
    """Nodes need no name, and then go by their first output's."""
    return str(node.name or next(iter(node.output), ""))


def opset_of(model: onnx.ModelProto) -> int:
    newest: int = onnx.defs.onnx_opset_version()
    opset = next((int(x.version) for x in model.opset_import if not domain_of(x)), newest)
    if opset < OLDEST_OPSET and any(_changed_since(opset, node) for node in model.graph.node):
        raise ModelError(
            f"it has opset {opset}, and popcnn reads opset {OLDEST_OPSET} onwards. "
            f"Convert it with onnx.version_converter"
        )
    return min(max(opset, OLDEST_OPSET), newest)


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


def live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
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


def require_supported(nodes: Sequence[onnx.NodeProto], variables: Iterable[str]) -> None:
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


def _changed_since(opset: int, node: onnx.NodeProto) -> bool:
    is_plain = not domain_of(node) and onnx.defs.has(node.op_type, OLDEST_OPSET)
    return is_plain and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs_of(node):
        yield from (name for inner in graph.node for name in _reads(inner))
        yield from (output.name for output in graph.output)


def _some(names: Sequence[str]) -> str:
    shown, more = ", ".join(map(repr, names[:_MOST_NAMES_SHOWN])), len(names) - _MOST_NAMES_SHOWN
    return f"node{'s' * (len(names) > 1)} {shown}" + (f" and {more} more" if more > 0 else "")
