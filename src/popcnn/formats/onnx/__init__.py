"""Imports ONNX: from a `ModelProto` to a network, with its inputs, its batch and its outputs.

`file` reads the model, and `walk` goes through its nodes. For each node, a function in `operators`
turns constants (NumPy arrays) and `variables` into the graph's operations. `export` goes the other
way. This package imports `onnx`, which takes a while, so callers import it late.

The graph is translated for one image, and the engine repeats that for a batch. So a model that
declares a batch of 1 runs at any size. Other models are translated with several images in their
shapes, which shows whether the first axis really is a batch.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from popcnn.errors import ModelError, listed, naming, warn_about_model
from popcnn.formats.onnx import file, patterns
from popcnn.formats.onnx.broadcasting import combine
from popcnn.formats.onnx.budget import new_budget, require_size
from popcnn.formats.onnx.file import read_onnx
from popcnn.formats.onnx.patterns.detection import box_heads, suppressions
from popcnn.formats.onnx.patterns.fixed_point import fixed_point_layers, require_exact
from popcnn.formats.onnx.variables import (
    DependsOnBatch,
    MixesImages,
    Tensor,
    Value,
    Variable,
    ancestors,
    name_new_tensors,
    storable,
)
from popcnn.formats.onnx.walk import translate
from popcnn.graph.file import MALFORMED
from popcnn.graph.graph import Graph, Node, unused_name
from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network
from popcnn.graph.operations import AsFloat, Operation, Truncate
from popcnn.graph.preprocessing import inputs_transposed_late
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.graph.weights import Weights

__all__ = ["import_onnx", "read_onnx"]
InputShape = Sequence[int] | Mapping[str, Sequence[int]]  # the first input's, or by name
# These stand in for a symbolic batch. They are primes, so they divide few other lengths.
_TRIAL_BATCHES = (7, 11)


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
        fixed_point = fixed_point_layers(graph, matcher)
        heads = box_heads(graph, matcher) | suppressions(matcher)
        graph = patterns.with_replacements(graph, fixed_point | heads)
        with _naming_the_exported_size(graph, inputs[0]):
            network = _with_any_batch(graph, inputs, opset)
        if fixed_point:
            require_exact(network.graph)
        return file.with_metadata(network, model)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except MALFORMED as error:
        raise ModelError(f"{name} is malformed ({error!r}). Export it again") from None


def _inputs(graph: onnx.GraphProto, input_shape: InputShape | None) -> list[_Input]:
    if not (declared := file.inputs_of(graph)):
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
        inputs = listed([repr(name) for name in names])
        raise ModelError(f"a shape is given for {unknown[0]!r}, but its inputs are {inputs}")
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
        if late := inputs_transposed_late(result) & maps:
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
        name_new_tensors(tensor, name)
    tensors = ancestors(tensor for _, tensor in outputs)
    wanted = [*inputs.items(), *outputs, *((str(x.name), x) for x in tensors)]
    for name, tensor in wanted:
        if tensor not in names:
            names[tensor] = unused_name(name, taken)
            taken.add(names[tensor])
    nodes = tuple(
        Node(names[x], x.operation, tuple(names[operand] for operand in x.operands))
        for x in tensors
        if x.operation
    )
    types = {name: tensor.type for name, tensor in inputs.items()}
    return Graph(types, nodes, tuple(names[tensor] for _, tensor in outputs))
