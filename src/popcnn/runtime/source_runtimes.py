"""Runs an ONNX file in the software that defines its answers, for `check --against-source`."""

from __future__ import annotations

import copy
import importlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from popcnn.errors import DeviceError, ModelError, how_to_install
from popcnn.formats.onnx import read_onnx
from popcnn.formats.onnx.file import inputs_of
from popcnn.formats.onnx.ragged import with_spare_entries
from popcnn.graph.interface import Interface
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model, network_of
from popcnn.runtime.random_inputs import Levels

_QONNX_DOMAIN = "qonnx.custom_op.general"
_QONNX_DOMAINS = (
    _QONNX_DOMAIN,
    "qonnx.custom_op.channels_last",
    "finn.custom_op.general",
    "onnx.brevitas",
)
# Where each operator has its input's zero point, its weights, and their zero point.
_INT8_OPERATORS = {
    "ConvInteger": (2, 1, 3),
    "MatMulInteger": (2, 1, 3),
    "QGemm": (2, 3, 5),
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
}
_WEIGHTED = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul")
_ONLY_FATAL = 4  # ONNX Runtime's log level: it raises its errors too


def open_runtime(path: Path, loaded: Model) -> SourceRuntime:
    """For inputs of the sizes at which the file was loaded."""
    model, interface = read_onnx(path), network_of(loaded).declared_interface
    is_qonnx = any(node.domain in _QONNX_DOMAINS for node in model.graph.node)
    return (QonnxExecutor if is_qonnx else OnnxRuntime)(path, model, interface)


class SourceRuntime(ABC):
    """It takes inputs in the graph's shapes, and gives them to the file in those it declares."""

    name: str
    package: str

    def __init__(self, path: Path, model: onnx.ModelProto, interface: Interface) -> None:
        try:
            importlib.import_module(self.package)
        except ImportError as error:
            raise DeviceError(
                f"checking {path} needs {self.name} ({error}). {how_to_install('check')}"
            ) from None
        self.graph = graph = model.graph
        self._path, self._model = path, model
        self.interface = interface
        inputs = inputs_of(graph)
        self.outputs = [output.name for output in graph.output]
        batches = [axis.dim_value for x in inputs for axis in x.type.tensor_type.shape.dim[:1]]
        self.batch = max([1, *batches]) if interface.has_batch else 1
        self._shapes = {
            source.name: (self.batch, *port.shape[1:]) if interface.has_batch else port.shape
            for source, port in zip(inputs, interface.inputs, strict=True)
        }
        name, shape = next(iter(self._shapes.items()))
        self._is_nhwc = len(inputs) == 1 and _has_channels_last(inputs[0], shape)
        if self._is_nhwc:
            self._shapes[name] = (shape[0], *shape[2:], shape[1])
        for source in inputs:
            self._fix_shape(source, self._shapes[source.name])
        self.levels = [
            Levels.of(*_annotated_types(graph, name), port.dtype)
            for name, port in zip(self._shapes, interface.inputs, strict=True)
        ]

    def run(self, inputs: Sequence[Array], every_tensor: bool = False) -> Mapping[str, Array]:
        """At least the outputs, by name. The inputs are repeated until there are `batch`."""
        inputs = [np.resize(x, (self.batch, *x.shape[1:])) for x in inputs]
        inputs = [np.moveaxis(inputs[0], 1, -1)] if self._is_nhwc else inputs
        ports = zip(self._shapes.items(), self.interface.inputs, inputs, strict=True)
        feeds = {
            name: np.ascontiguousarray(x, port.dtype).reshape(shape)
            for (name, shape), port, x in ports
        }
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = dict(self._run(feeds, every_tensor))
        except MemoryError:
            raise
        except Exception as error:  # neither runtime has a base class for its errors
            raise ModelError(
                f"{self.name} cannot run {self._path}: {' '.join(str(error).split())}. "
                f"Upgrade {self.package}, or check without --against-source"
            ) from None
        for name, port in zip(self.outputs, self.interface.outputs, strict=True):
            found[name] = with_spare_entries(found[name], port.shape)
        return found

    def perturbed(self, seed: int) -> SourceRuntime:
        """The same model, but for the last bit of each float weight."""
        model = copy.deepcopy(self._model)
        _perturb_weights(model.graph, np.random.default_rng(seed))
        return type(self)(self._path, model, self.interface)

    @abstractmethod
    def _run(self, feeds: dict[str, Array], every_tensor: bool) -> Mapping[str, Array]: ...

    def _fix_shape(self, source: onnx.ValueInfoProto, shape: tuple[int, ...]) -> None:
        if tuple(length.dim_value for length in source.type.tensor_type.shape.dim) == shape:
            return
        dtype = source.type.tensor_type.elem_type
        source.type.CopyFrom(helper.make_tensor_type_proto(dtype, shape))
        self.graph.ClearField("value_info")
        for output in self.graph.output:
            output.type.tensor_type.ClearField("shape")


class OnnxRuntime(SourceRuntime):
    name, package = "ONNX Runtime", "onnxruntime"

    def _run(self, feeds: dict[str, Array], every_tensor: bool) -> Mapping[str, Array]:
        session = self._open(every_tensor=True) if every_tensor else self._session
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, feeds), strict=True))

    @cached_property
    def _session(self) -> Any:
        return self._open(every_tensor=False)

    def _open(self, every_tensor: bool) -> Any:
        import onnxruntime

        _make_weights_unsigned(self.graph)
        model = self._model
        if every_tensor:
            model = copy.deepcopy(model)
            inner = {name for node in self.graph.node for name in node.output} - {"", *self.outputs}
            model.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(inner)))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL
        # Its rewrites change the rounding, so they would no longer give the file's own answers.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)


class QonnxExecutor(SourceRuntime):
    name, package = "the QONNX executor", "qonnx"

    def _run(self, feeds: dict[str, Array], every_tensor: bool) -> Mapping[str, Array]:
        from qonnx.core.onnx_exec import execute_onnx

        tensors: dict[str, Array] = execute_onnx(self._wrapped, feeds, True)
        return tensors

    @cached_property
    def _wrapped(self) -> Any:
        """The executor needs every shape. Its own clean-up would also rename the tensors."""
        from qonnx.core.modelwrapper import ModelWrapper
        from qonnx.transformation.fold_constants import FoldConstants
        from qonnx.transformation.infer_shapes import InferShapes

        for user in (*self.graph.node, *self._model.opset_import):
            if user.domain in _QONNX_DOMAINS:
                user.domain = _QONNX_DOMAIN
        wrapped = ModelWrapper(self._model).transform(InferShapes())
        return wrapped.transform(FoldConstants(exclude_op_types=[]))


def _has_channels_last(source: onnx.ValueInfoProto, loaded: tuple[int, ...]) -> bool:
    """With preprocessing, a model takes NCHW even if its file declares NHWC."""
    declared = [int(axis.dim_value) for axis in source.type.tensor_type.shape.dim]
    if not len(declared) == len(loaded) == 4:
        return False
    return declared[3] == loaded[1] != declared[1] and declared[3] != loaded[3]


def _annotated_types(graph: onnx.GraphProto, name: str) -> list[str]:
    """QONNX's notes on which values a tensor holds."""
    return [
        entry.value
        for annotation in graph.quantization_annotation
        for entry in annotation.quant_parameter_tensor_names
        if (annotation.tensor_name, entry.key) == (name, "finn_datatype")
    ]


def _perturb_weights(graph: onnx.GraphProto, random: np.random.Generator) -> None:
    """Moves each float32 weight to the next value above or below it.

    Tensors of whole numbers stay, since their sums are exact.
    """
    weights = {name for node in graph.node if node.op_type in _WEIGHTED for name in node.input}
    stored = [tensor for tensor in graph.initializer if tensor.name in weights]
    constants = (x for x in graph.node if x.op_type == "Constant" and x.output[0] in weights)
    for tensor in stored + [entry.t for node in constants for entry in node.attribute]:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor)
            if (values % 1).any():
                toward = np.where(random.integers(2, size=values.shape), 2 * values, 0)
                tensor.CopyFrom(numpy_helper.from_array(np.nextafter(values, toward), tensor.name))


def _make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """Adds 128 to int8 weights and their zero points, where the input is uint8.

    The sums are the same, but without it ONNX Runtime's AVX2 kernels saturate at 16 bits.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    signed, unsigned = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    for number, node in enumerate(graph.node):
        places = [at for at in _INT8_OPERATORS.get(node.op_type, ()) if at < len(node.input)]
        found = [constants[node.input[at]] for at in places if node.input[at] in constants]
        if [tensor.data_type for tensor in found] == [unsigned, signed, signed]:
            for at, tensor in zip(places[1:], found[1:], strict=True):
                node.input[at] = f"{tensor.name}/unsigned_{number}_{at}"
                shifted = np.asarray(numpy_helper.to_array(tensor).view(np.uint8) ^ 128)
                graph.initializer.append(numpy_helper.from_array(shifted, node.input[at]))
