"""From a `.tflite` flatbuffer to an ONNX model whose nodes are TFLite's operators.

A node's attributes are its options, under the schema's names, and these:

    grids          a scale and a zero point as a byte for each output; a scale of 0 for none
    names          the outputs' names
    to             the first output's type
    weight_scales  one a filter or one for all, where the weights are left as whole numbers

All other quantised constants become real numbers. A flatbuffer's tables may share what they point
to, so everything that is read counts against a limit.
"""

from __future__ import annotations

import inspect
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tflite
from flatbuffers import flexbuffers
from onnx import helper, numpy_helper

from popcnn import limits
from popcnn.errors import ModelError, naming
from popcnn.formats.onnx.operators import OPERATORS
from popcnn.formats.tflite.detection import POSTPROCESS, POSTPROCESS_OPTIONS
from popcnn.formats.tflite.operators import DOMAIN, FILTER_AXES, TRANSPOSE_WITH_BIAS
from popcnn.graph.file import MALFORMED
from popcnn.graph.interface import LEAST_SCALE
from popcnn.graph.tensor import Array

_IDENTIFIER = slice(4, 8), b"TFL3"
_LONGEST_NAME = 200
_USUAL_FORMS = "Convert the model in float32, float16, int8 or dynamic-range form"


def _names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _OPTIONS = _names_of(tflite.BuiltinOperator), _names_of(tflite.BuiltinOptions)
_TYPES = _names_of(tflite.TensorType)
_KNOWN_TYPES = ("FLOAT32", "FLOAT16", "INT8", "UINT8", "INT32", "INT64", "BOOL")


@dataclass(frozen=True, eq=False)
class Declared:
    """A tensor of the file. If it has scales, `q` stands for `(q - zero) * scale`."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scales: Array  # none, one, or one for each place along `axis`
    zeros: Array
    axis: int
    values: Array | None  # of a constant

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales.size)

    @property
    def grid(self) -> list[float]:
        """That of a computed tensor, whose bytes are unsigned in the graph."""
        if not self.is_quantized:
            return [0.0, 0.0]
        if self.dtype.itemsize != 1 or self.scales.size != 1:
            raise ModelError(
                f"the tensor {self.name!r} is {self.dtype} with {self.scales.size} scales, but a "
                f"computed one needs 8 bits and one scale. {_USUAL_FORMS}"
            )
        zero = int(self.zeros[0]) - np.iinfo(self.dtype).min
        if not (0 <= zero <= 255 and self.scales[0] >= LEAST_SCALE):
            raise ModelError(
                f"the tensor {self.name!r} has the scale {self.scales[0]} and the zero point "
                f"{self.zeros[0]}, which no {self.dtype} tensor can have. Convert the model again"
            )
        return [float(self.scales[0]), float(zero)]

    def as_floats(self, scaled: bool) -> Array:
        """A quantised constant less its zero points, and if `scaled` times its scales."""
        assert self.values is not None
        along = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        centred = self.values.astype(np.float32) - self.zeros.reshape(along).astype(np.float32)
        return np.asarray(centred * self.scales.reshape(along) if scaled else centred)


def read_flatbuffer(path: Path) -> tuple[onnx.ModelProto, list[Declared], list[Declared]]:
    """The model, and its inputs and outputs as the file declares them."""
    try:
        limits.TFLITE_BYTES.require(path.stat().st_size)
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}") from None
    if content[_IDENTIFIER[0]] != _IDENTIFIER[1]:
        raise ModelError("it is no TensorFlow Lite model. Is it the right file?")
    try:
        with np.errstate(all="ignore"):
            return _Reader(content).read()
    except ModelError:
        raise
    except (struct.error, AssertionError, *MALFORMED) as error:
        raise ModelError(
            f"it is truncated or damaged ({error!r}). Copy or convert it again"
        ) from None


class _Reader:
    """Of the first subgraph. The others serve operators that popcnn lacks, such as loops."""

    def __init__(self, content: bytes) -> None:
        self._content, self._model = content, tflite.Model.GetRootAs(content)
        self._subgraph = _item(self._model, "Subgraphs", 0)
        self._read = limits.Tally(limits.TFLITE_CONTENT.for_file(len(content)))
        self._tensors: dict[int, Declared] = {}
        self._names: set[str] = set()
        self._constants: dict[tuple[str, bool], str] = {}
        self._proto = helper.make_model(onnx.GraphProto())

    def read(self) -> tuple[onnx.ModelProto, list[Declared], list[Declared]]:
        subgraph, graph = self._subgraph, self._proto.graph
        limits.OPERATIONS.require(subgraph.OperatorsLength())
        limits.PORTS.require(subgraph.InputsLength() + subgraph.OutputsLength())
        operators = [subgraph.Operators(index) for index in range(subgraph.OperatorsLength())]
        kinds = list(map(self._kind, operators))
        if missing := [x for x in dict.fromkeys(kinds) if (DOMAIN, x) not in OPERATORS]:
            raise ModelError(
                f"popcnn does not run these operators: {', '.join(missing)}. "
                f"Convert the model without those layers"
            )
        takes = [self._tensor(index) for index in self._vector(subgraph, "Inputs").tolist()]
        gives = [self._tensor(index) for index in self._vector(subgraph, "Outputs").tolist()]
        rounded = dict(map(self._add_input, takes))
        for number, (kind, operator) in enumerate(zip(kinds, operators, strict=True)):
            with naming(f"operator {number} ({kind})"):
                self._add_node(kind, operator, rounded)
        for y in gives:
            graph.output.add(name=rounded.get(y.name) or self._operand(y))
            _ = y.grid  # a constant output's is checked nowhere else
        return self._proto, takes, gives

    def _kind(self, operator: Any) -> str:
        entry = _item(self._model, "OperatorCodes", operator.OpcodeIndex())
        if (code := entry.BuiltinCode()) == tflite.BuiltinOperator.CUSTOM:
            name = self._text(entry.CustomCode())
            return name if name in (POSTPROCESS, TRANSPOSE_WITH_BIAS) else f"the custom {name!r}"
        return _OPERATORS.get(code, f"number {code}")

    def _add_input(self, x: Declared) -> tuple[str, str]:
        """Its name, and that of what operators read: real numbers, on its grid if it has one."""
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype("float32") if x.is_quantized else x.dtype)
        self._proto.graph.input.append(helper.make_tensor_value_info(x.name, dtype, x.shape))
        if not x.is_quantized:
            return x.name, x.name
        name = self._unused(f"{x.name}.bytes")
        self._append("QUANTIZE", [x.name], [name], {"grids": x.grid})
        return x.name, name

    def _add_node(self, kind: str, operator: Any, rounded: dict[str, str]) -> None:
        limits.JOINED_TENSORS.require(max(operator.InputsLength(), operator.OutputsLength()))
        attributes, inputs = dict(self._options(kind, operator)), []
        for place, index in enumerate(self._vector(operator, "Inputs").tolist()):
            x = None if index == -1 else self._tensor(index)
            if x and x.is_quantized and kind == "CAST":
                raise ModelError(f"it casts the quantised tensor {x.name!r}. Dequantise it first")
            if x and x.is_quantized and x.values is not None and place == 1 and kind in FILTER_AXES:
                is_whole = x.scales.size == 1 or x.axis == FILTER_AXES[kind]
                attributes |= {"weight_scales": x.scales} if is_whole else {}
                inputs.append(self._operand(x, scaled=not is_whole))
            else:
                inputs.append("" if x is None else rounded.get(x.name) or self._operand(x))
        outputs = [self._tensor(index) for index in self._vector(operator, "Outputs").tolist()]
        attributes["grids"] = [value for y in outputs for value in y.grid]
        attributes["to"] = helper.np_dtype_to_tensor_dtype(outputs[0].dtype)
        self._append(kind, inputs, [y.name for y in outputs], attributes)

    def _append(
        self, kind: str, inputs: list[str], outputs: list[str], attributes: dict[str, Any]
    ) -> None:
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                attributes[key] = numpy_helper.from_array(value)
        node = helper.make_node(kind, inputs, outputs, domain=DOMAIN, names=outputs, **attributes)
        self._proto.graph.node.append(node)

    def _options(self, kind: str, operator: Any) -> Iterator[tuple[str, Any]]:
        custom = self._vector(operator, "CustomOptions").tobytes()
        if kind == POSTPROCESS:
            entries = flexbuffers.GetRoot(custom).AsMap
            for key in POSTPROCESS_OPTIONS:
                try:
                    entry = entries[key]
                except KeyError:
                    continue
                yield key, entry.AsFloat if entry.IsFloat else entry.AsInt
        elif kind == TRANSPOSE_WITH_BIAS:  # a C struct, whose paddings count from 1
            padding, across, down = struct.unpack_from("<3i", custom)
            yield from {"Padding": padding - 1, "StrideW": across, "StrideH": down}.items()
        elif (table := operator.BuiltinOptions()) and operator.BuiltinOptionsType():
            options = getattr(tflite, _OPTIONS[operator.BuiltinOptionsType()])()
            options.Init(table.Bytes, table.Pos)
            for name, getter in vars(type(options)).items():
                if (field := name.removesuffix("AsNumpy")) != name:
                    yield field, self._vector(options, field)
                elif inspect.isfunction(getter) and getter.__code__.co_argcount == 1:
                    if isinstance(value := getter(options), bytes):
                        raise ModelError("its options are another operator's. Convert it again")
                    yield name, value

    def _operand(self, x: Declared, scaled: bool = True) -> str:
        """The name that a node reads. A constant joins the model when it is first read."""
        if x.values is None:
            return x.name
        if (key := (x.name, scaled)) not in self._constants:
            values = x.as_floats(scaled) if x.is_quantized else x.values
            values = values.astype(np.float32) if values.dtype == np.float16 else values
            name = self._constants[key] = x.name if scaled else self._unused(f"{x.name}.levels")
            self._proto.graph.initializer.append(numpy_helper.from_array(values, name))
        return self._constants[key]

    def _tensor(self, index: int) -> Declared:
        if index not in self._tensors:
            table = _item(self._subgraph, "Tensors", index)
            # The converter joins the names of all the layers that it has fused.
            name = self._text(table.Name()).partition(";")[0] or f"tensor{index}"
            with naming(f"tensor {name!r}"):
                x = self._declared(name, table)
            name = self._unused(name if x.values is None else f"constant{index}")
            self._tensors[index] = replace(x, name=name)
        return self._tensors[index]

    def _declared(self, name: str, table: Any) -> Declared:
        limits.DECLARED_AXES.require(table.ShapeLength())
        shape, kind = tuple(self._vector(table, "Shape").tolist()), _TYPES.get(table.Type())
        quantization = table.Quantization()
        if kind not in _KNOWN_TYPES:
            shown = kind.lower() if kind else f"the type number {table.Type()}"
            raise ModelError(f"popcnn has no tensors of {shown}. {_USUAL_FORMS}")
        if table.Sparsity() or (quantization and quantization.DetailsType()):
            raise ModelError(f"it is sparse, or is quantised in blocks. {_USUAL_FORMS}")
        dtype, scales, zeros, axis = np.dtype(kind.lower()), np.zeros(0), np.zeros(0), 0
        if quantization and dtype.kind in "iu" and self._vector(quantization, "Scale").any():
            scales, zeros = (self._vector(quantization, x) for x in ("Scale", "ZeroPoint"))
            # Some converters give a bias the axis of its depthwise filters.
            axis = quantization.QuantizedDimension() if len(shape) > 1 else 0
            lengths = (1, *shape[axis : axis + 1])
            if not (len(zeros) == len(scales) in lengths and axis >= 0):
                raise ModelError(f"its {len(scales)} scales do not suit it. Convert it again")
            if not ((scales >= 0) & np.isfinite(scales)).all():
                raise ModelError("one of its scales is negative or not finite. Convert it again")
        return Declared(name, shape, dtype, scales, zeros, axis, self._values(table, shape, dtype))

    def _values(self, table: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        buffer = _item(self._model, "Buffers", table.Buffer()) if table.Buffer() else None
        if buffer and buffer.Offset() > 1:  # it lies after the flatbuffer
            self._read.add(buffer.Size())
            data = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        else:
            data = self._vector(buffer, "Data") if buffer else np.zeros(0, np.uint8)
        if not data.size and 0 not in shape:
            return None
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != data.size:
            raise ModelError(
                f"it is {dtype} of shape {shape}, but has {data.size:,} bytes. Convert it again"
            )
        limits.TENSOR_VALUES.require(math.prod(shape))
        return data.view(dtype).reshape(shape)

    def _vector(self, table: Any, field: str) -> Array:
        """A view of the file. The schema's package gives 0 for one that is absent."""
        values = getattr(table, f"{field}AsNumpy")()
        values = values if isinstance(values, np.ndarray) else np.zeros(0, np.uint8)
        self._read.add(values.nbytes)
        return values

    def _text(self, text: bytes | None) -> str:
        self._read.add(len(text or b""))
        return (text or b"")[:_LONGEST_NAME].decode(errors="replace")

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += f"#{len(self._names)}"
        self._names.add(name)
        return name


def _item(table: Any, field: str, index: int) -> Any:
    """The schema's package checks no index."""
    if not 0 <= index < getattr(table, f"{field}Length")():
        raise IndexError(f"there is no entry {index} in {field}")
    return getattr(table, field)(index)
