"""Collects the nodes, constants, inputs and outputs of an ONNX graph, with unique names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from popcnn.errors import ModelError
from popcnn.graph.graph import Graph
from popcnn.graph.interface import Port
from popcnn.graph.operations import Scatter
from popcnn.graph.tensor import Array, TensorType

Dtype = type[np.generic]

OPSET = 13
_SCATTER_OPSET = 18  # the first with all the reductions of a scatter
# Protocol Buffers stop at 2 GiB, and the nodes need room too.
MAX_CONSTANT_BYTES = 2**31 - 2**25


@dataclass(frozen=True)
class Value:
    """An ONNX tensor. Its type may be any that holds the layer's values exactly."""

    name: str
    dtype: Dtype


@dataclass(frozen=True)
class Declared:
    """An input or output of shape `(batch * rows, *shape)`."""

    dtype: Dtype
    shape: tuple[int, ...]
    rows: int = 1

    @classmethod
    def of(cls, port: Port, has_batch: bool) -> Declared:
        """A model without a batch gains that axis, as its engine takes it for several calls."""
        dtype = np.dtype(port.dtype).type
        if has_batch and port.shape:
            return cls(dtype, port.shape[1:], port.shape[0])
        return cls(dtype, port.shape)

    @property
    def lengths(self) -> list[int | str]:
        return ["batch" if self.rows == 1 else f"{self.rows}*batch", *self.shape]


class Writer:
    """Collects a graph's nodes, one layer after another."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        operations = (node.operation for node in graph.nodes)
        reduces = any(isinstance(op, Scatter) and op.reduction != "second" for op in operations)
        self.opset = _SCATTER_OPSET if reduces else OPSET
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._constant_bytes = 0
        self._casts: dict[tuple[str, Dtype], Value] = {}
        self._taken = {""}  # ONNX reads an empty name as an absent input
        self._names = {name: self._unused(name) for name in graph.types}
        self._values: dict[str, Value] = {}
        self._given: set[str] = set()  # the names of the outputs so far

    def take(self, name: str, declared: Declared) -> onnx.ValueInfoProto:
        """Declares an input, and converts it for the layers."""
        self._start(name)
        x = self.cast(Value(self._names[name], declared.dtype))
        shape = self.result.shape
        self._values[name] = x if declared.shape == shape else self.reshape(x, shape)
        return _value_info(self._names[name], declared)

    def begin(self, layer: str) -> list[Value]:
        """Starts on a layer, and gives its operands."""
        self._start(layer)
        return [self._values[name] for name in self.graph.producers[layer].operands]

    def end(self, result: Value, declared: Declared | None) -> None:
        """Gives the result its layer's name, unless that is kept for its form as an output."""
        form = (result.dtype, self.result.shape)
        is_final = declared is None or (declared.dtype, declared.shape) == form
        self._values[self.layer] = self._named(result) if is_final else result

    def give(self, layer: str, declared: Declared) -> onnx.ValueInfoProto:
        """Declares an output. One that is listed twice gets a second name."""
        self._start(layer)
        y = self.cast(self._values[layer], declared.dtype)
        if declared.shape != self.result.shape:
            y = self.moved("Reshape", y, [0 if declared.rows == 1 else -1, *declared.shape])
        if self._names[layer] in self._given:
            y = self.node("Identity", y)
        elif y.name != self._names[layer]:
            y = self._named(y)
        self._given.add(y.name)
        return _value_info(y.name, declared)

    @property
    def operands(self) -> list[TensorType]:
        return [self.graph.types[name] for name in self.graph.producers[self.layer].operands]

    @property
    def result(self) -> TensorType:
        return self.graph.types[self.layer]

    def node(
        self, operator: str, *inputs: Value | None, dtype: Dtype | None = None, **attributes: Any
    ) -> Value:
        """A node with one output, by default of its last input's type."""
        dtype = dtype or next(x.dtype for x in reversed(inputs) if x)
        return self.node_with_outputs(operator, inputs, [dtype], **attributes)[0]

    def node_with_outputs(
        self,
        operator: str,
        inputs: Iterable[Value | None],
        dtypes: Sequence[Dtype],
        **attributes: Any,
    ) -> list[Value]:
        outputs = [Value(self._scratch(operator), dtype) for dtype in dtypes]
        sources, names = [x.name if x else "" for x in inputs], [y.name for y in outputs]
        self.nodes.append(helper.make_node(operator, sources, names, names[0], **attributes))
        return outputs

    def constant(self, values: ArrayLike, dtype: Dtype = np.float32, role: str = "value") -> Value:
        array = np.asarray(values, dtype)
        self._constant_bytes += array.nbytes
        if self._constant_bytes > MAX_CONSTANT_BYTES:
            raise ModelError(
                f"its weights pass the 2 GiB that an ONNX file can hold, at layer "
                f"{self.layer!r}. Convert its float layers to int8, or export it in parts"
            )
        self.constants.append(numpy_helper.from_array(array, self._scratch(role)))
        return Value(self.constants[-1].name, dtype)

    def along_axis(self, values: Array, axis: int = 0, role: str = "value") -> Value:
        """A constant that broadcasts along one axis of an image: by default, the channels."""
        trailing = [1] * (len(self.result.shape) - 1 - axis)
        return self.constant(values.reshape(-1, *trailing), values.dtype.type, role)

    def cast(self, x: Value, dtype: Dtype = np.float32) -> Value:
        if x.dtype is dtype:
            return x
        if (x.name, dtype) not in self._casts:
            self._casts[x.name, dtype] = self.node("Cast", x, dtype=dtype, to=_element_type(dtype))
        return self._casts[x.name, dtype]

    def compare(self, operator: str, x: Value, y: Value) -> Value:
        return self.node(operator, x, y, dtype=np.bool_)

    def moved(self, operator: str, x: Value, *integers: ArrayLike, **attributes: Any) -> Value:
        """An operator whose later inputs are shapes or positions."""
        constants = [self.constant(values, np.int64) for values in integers]
        return self.node(operator, x, *constants, dtype=x.dtype, **attributes)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.moved("Reshape", x, [0, *shape])  # 0 copies the batch

    def channels(self, x: Value, start: int, stop: int) -> Value:
        return self.moved("Slice", x, [start], [stop], [1])

    def _start(self, layer: str) -> None:
        self.layer, self._first_node = layer, len(self.nodes)

    def _named(self, value: Value) -> Value:
        last = self.nodes[-1] if len(self.nodes) > self._first_node else None
        if last is None or list(last.output) != [value.name]:
            self.node("Identity", value)
        named = replace(value, name=self._names[self.layer])
        self.nodes[-1].output[0] = self.nodes[-1].name = named.name
        if self.nodes[-1].op_type == "Cast":
            self._casts[self.nodes[-1].input[0], value.dtype] = named
        return named

    def _scratch(self, role: str) -> str:
        return self._unused(f"{self._names[self.layer]}/{role}")

    def _unused(self, wanted: str) -> str:
        name = stem = wanted.encode(errors="backslashreplace").decode()
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


def _value_info(name: str, declared: Declared) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(declared.dtype), declared.lengths)


def _element_type(dtype: Dtype) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
