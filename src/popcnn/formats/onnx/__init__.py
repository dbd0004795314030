"""Imports ONNX: from a `ModelProto` to a network, with its inputs, its batch and its outputs.

`file` reads the model, and `translate` walks its nodes. For each node, a function in `operators`
turns constants (NumPy arrays) and `variables` into the graph's operations. `export` goes the other
way. This package imports `onnx`, which takes a while, so callers import it late.

The graph is translated for one image, and the engine repeats that for a batch. So a model that
declares a batch of 1 runs at any size. Other models are translated with several images in their
shapes, which shows whether the first axis really is a batch.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from popcnn.errors import ModelError, naming, warn_about_model
from popcnn.formats.onnx import file, patterns
from popcnn.formats.onnx.broadcasting import combine
from popcnn.formats.onnx.budget import budget, new_budget, require_size
from popcnn.formats.onnx.constants import can_evaluate
from popcnn.formats.onnx.file import array_of, domain_of, name_of, read_onnx

# Each of these modules adds its operators to `OPERATORS`.
from popcnn.formats.onnx.operators import (  # noqa: F401
    OPERATORS,
    Call,
    arithmetic,
    convolutions,
    einsum,
    indexing,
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
from popcnn.formats.onnx.variables import (
    DependsOnBatch,
    MixesImages,
    Tensor,
    Value,
    Variable,
    ancestors,
    storable,
)
from popcnn.graph.file import MALFORMED
from popcnn.graph.graph import Graph, Node
from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network
from popcnn.graph.operations import AsFloat, Operation, Truncate
from popcnn.graph.preprocessing import inputs_turned_late
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.graph.weights import Weights

__all__ = ["import_onnx", "read_onnx", "translate"]
InputShape = Sequence[int] | Mapping[str, Sequence[int]]  # the first input's, or by name
# These stand in for a symbolic batch. They are primes, so they divide few other lengths.
_TRIAL_BATCHES = (7, 11)
_MOST_NAMES_SHOWN = 5
_ROUNDINGS = ("Floor", "Ceil", "Round")  # some exporters apply them to integers, which is harmless


@dataclass(frozen=True)
class _Input:
    name: str
    shape: tuple[int, ...]  # whose first length is 0 if it is symbolic
    dtype: np.dtype[Any]


def import_onnx(
    model: onnx.ModelProto, name: str, input_shape: InputShape | None = None
) -> Network:
    """The model as float32 operations, but for fixed-point layers. Errors begin with `name`."""
    try:
        opset, graph = file.opset_of(model), file.with_functions_inlined(model).graph
        inputs, matcher = _inputs(graph, input_shape), patterns.Matcher(graph)
        fixed_point = patterns.fixed_point_layers(graph, matcher)
        heads = patterns.box_heads(graph, matcher) | patterns.suppressions(matcher)
        graph = patterns.with_replacements(graph, fixed_point | heads)
        with _naming_the_exported_size(graph, inputs[0]):
            network = _with_any_batch(graph, inputs, opset)
        if fixed_point:
            patterns.require_exact(network.graph)
        return file.with_metadata(network, model)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except MALFORMED as error:
        raise ModelError(f"{name} is malformed ({error!r}). Export it again") from None


def _inputs(graph: onnx.GraphProto, input_shape: InputShape | None) -> list[_Input]:
    constants = {x.name for x in graph.initializer}
    constants |= {x.values.name for x in graph.sparse_initializer}
    declared = [x for x in graph.input if x.name not in constants]
    if not declared:
        raise ModelError("it has no inputs")
    given = _shapes_by_name(input_shape, [x.name for x in declared])
    # An input whose shape is not given follows the others where it shares their symbols.
    symbols: dict[str, int] = {}
    inputs = {}
    for at, x in sorted(enumerate(declared), key=lambda pair: pair[1].name not in given):
        with naming(f"input {x.name!r}"):
            inputs[at] = _input(x, given.get(x.name), symbols, is_first=not at)
    return [inputs[at] for at in range(len(declared))]


def _shapes_by_name(given: InputShape | None, names: Sequence[str]) -> Mapping[str, Sequence[int]]:
    if not isinstance(given, Mapping):
        return {} if given is None else {names[0]: given}
    if unknown := [name for name in given if name not in names]:
        raise ModelError(
            f"a shape is given for {unknown[0]!r}, but its inputs are {_listed(names)}"
        )
    return given


def _input(
    x: onnx.ValueInfoProto, given: Sequence[int] | None, symbols: dict[str, int], is_first: bool
) -> _Input:
    if not x.type.HasField("tensor_type"):
        raise ModelError("it is not a tensor, and popcnn takes only tensors")
    dtype, axes = file.number_type(x.type.tensor_type.elem_type), x.type.tensor_type.shape.dim
    has_shape = x.type.tensor_type.HasField("shape")
    shown = f"({', '.join(str(axis.dim_value or axis.dim_param or '?') for axis in axes)})"
    shape = [max(axis.dim_value, 0) or symbols.get(axis.dim_param, 0) for axis in axes]
    if given is not None:
        if (has_shape and len(given) != len(axes) - 1) or min(given, default=1) < 1:
            raise ModelError(
                f"it has the shape {shown}, so the input shape is {max(len(axes) - 1, 0)} "
                f"positive lengths, without the batch; not {tuple(given)}"
            )
        shape = [shape[0] if shape else 0, *given]
        symbols |= {x.dim_param: n for x, n in zip(axes[1:], given, strict=False) if x.dim_param}
    elif not has_shape or 0 in shape[1:]:
        how = "--input-shape, or input_shape="
        if not is_first:
            how = f"--input-shape {x.name}=C,H,W, or input_shape={{{x.name!r}: ...}}"
        raise ModelError(
            f"its shape is {shown if has_shape else 'not declared'}, and popcnn compiles for known "
            f"sizes. Give them, without the batch, with {how} in Python"
        )
    require_size(shape[1:])
    return _Input(str(x.name), tuple(shape), dtype)


@contextlib.contextmanager
def _naming_the_exported_size(graph: onnx.GraphProto, x: _Input) -> Iterator[None]:
    """Adds a hint to errors at another input size: the constants may depend on the old one."""
    axes = next(y for y in graph.input if y.name == x.name).type.tensor_type.shape.dim[1:]
    own = tuple(max(axis.dim_value, 0) or n for axis, n in zip(axes, x.shape[1:], strict=False))
    try:
        yield
    except ModelError as error:
        if not own or own == x.shape[1:]:
            raise
        raise ModelError(
            f"{error}. It was exported for the input shape {own}. If its constants depend on "
            f"that, export it for {x.shape[1:]}"
        ) from None


def _with_any_batch(graph: onnx.GraphProto, inputs: Sequence[_Input], opset: int) -> Network:
    """Takes the first axis as a batch if the inputs agree on it and no node works across it."""
    firsts = {x.shape[0] if x.shape else None for x in inputs}
    if None not in firsts and len(firsts - {0}) <= 1:
        batch = max(x.shape[0] for x in inputs)
        try:
            if batch:
                return _network(graph, inputs, opset, batch)
            return _with_symbolic_batch(graph, inputs, opset)
        except MixesImages as reason:
            if not batch and isinstance(reason, DependsOnBatch):
                network = _network(graph, inputs, opset, 1)
                if all("float" in port.dtype for port in network.declared_interface.outputs):
                    return network
            if not batch:
                warn_about_model(
                    f"{reason}, so that axis is no batch, and takes the length 1. For another "
                    f"length, export the model with it fixed"
                )
        except ModelError:
            if batch:
                raise
            # Some exports call the batch symbolic, but reshape as if it were 1.
            return _network(graph, inputs, opset, 1)
    return _network(graph, inputs, opset, None)


def _with_symbolic_batch(graph: onnx.GraphProto, inputs: Sequence[_Input], opset: int) -> Network:
    network = _network(graph, inputs, opset, _TRIAL_BATCHES[0])
    # The batch's size may have flowed from a shape into a layer's constants.
    if any(node.op_type in ("Shape", "Size", "If") for node in graph.node):
        other = _network(graph, inputs, opset, _TRIAL_BATCHES[1])
        for node, twin in itertools.zip_longest(network.graph.nodes, other.graph.nodes):
            if not (node and twin and _are_equal(node.operation, twin.operation)):
                raise MixesImages(f"layer {(node or twin).name!r}")
    return network


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Operation | Weights):
        fields = vars(first).values(), vars(second).values()
        return type(first) is type(second) and all(map(_are_equal, *fields))
    if isinstance(first, np.ndarray | float):
        return np.array_equal(first, second, equal_nan=True)
    return bool(first == second)


@new_budget()
def _network(
    graph: onnx.GraphProto,
    inputs: Sequence[_Input],
    opset: int,
    batch: int | None,
    channels_last: frozenset[str] = frozenset(),
) -> Network:
    """Translates the graph for `batch` images. With None, the declared shapes are one image's.

    The inputs in `channels_last` are transposed to channels first before any node reads them.
    """
    sources, variables, takes = {}, {}, []
    for x in inputs:
        shape = (batch, *x.shape[1:]) if batch else tuple(length or 1 for length in x.shape)
        takes.append(Port((1, *shape[1:]) if batch else shape, x.dtype.name))
        stored = TensorType(FLOAT32, storable(shape[1:] if batch else shape))
        sources[x.name] = Tensor(stored, batch or 1, name=x.name)
        variables[x.name] = Variable.of(sources[x.name], shape, x.dtype)
        if x.name in channels_last:
            image = variables[x.name].transpose((0, 3, 1, 2)).in_order()
            variables[x.name] = image.transpose((0, 2, 3, 1))
    outputs, gives = [], []
    for declared, value in zip(graph.output, translate(graph, variables, opset), strict=True):
        y = _as_variable(value, variables[inputs[0].name], declared.name)
        images = y.tensor.batch
        if images > 1 and (not y.shape or y.shape[0] % images):
            raise MixesImages
        shape = (y.shape[0] // images, *y.shape[1:]) if y.shape else ()
        gives.append(Port(shape, y.dtype.name))
        stored_shape = storable(shape[1:] if batch and shape[:1] == (1,) else shape)
        outputs.append((str(declared.name), _as_output(y.stored_as(stored_shape), y.dtype)))
    result = _build_graph(sources, outputs)
    if batch and not channels_last:
        # Arithmetic and padding on an NHWC input fuse into a convolution only after the transpose.
        maps = {x.name for x in inputs if len(x.shape) == 4}
        if late := inputs_turned_late(result) & maps:
            return _network(graph, inputs, opset, batch, late)
    interface = Interface(tuple(takes), tuple(gives), has_batch=bool(batch))
    return Network(result, interface=None if interface.is_implied_by(result) else interface)


def _as_variable(value: Value, source: Variable, name: str) -> Variable:
    """A constant output is written by a stage too, which reads an input and ignores it."""
    if isinstance(value, Variable):
        return value
    if not value.size or value.dtype.kind not in "biuf":
        raise ModelError(f"its output {name!r} is empty, or is not numbers")
    first = source.reshape([source.size]).pick(0, range(1)).reshape(())
    return replace(combine("second", first, value), dtype=value.dtype)


def _as_output(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if dtype.kind == "f":
        return tensor if tensor.operation else tensor.then(AsFloat())
    if isinstance(tensor.operation, AsFloat) and tensor.operands[0].type.format.is_int32:
        return tensor.operands[0]
    return tensor.then(Truncate())


def _build_graph(inputs: Mapping[str, Tensor], outputs: Sequence[tuple[str, Tensor]]) -> Graph:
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


# The walk over the nodes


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
                _name_new_tensors(result.tensor, str(name or name_of(node)))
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
        listed = "; ".join(f"{op_type} ({_some(names)})" for op_type, names in missing.items())
        raise ModelError(
            f"popcnn does not run these operators: {listed}. Export the model without those "
            f"layers, or cut it before them with onnx.utils.extract_model"
        )


def _some(names: Sequence[str]) -> str:
    return f"node{'s' * (len(names) > 1)} {_listed(names)}"


def _listed(names: Sequence[str]) -> str:
    shown, more = ", ".join(map(repr, names[:_MOST_NAMES_SHOWN])), len(names) - _MOST_NAMES_SHOWN
    return shown + (f" and {more} more" if more > 0 else "")
