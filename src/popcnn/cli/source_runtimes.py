"""Runs an ONNX file in the software that defines its answers, for `check --against-source`."""

from __future__ import annotations

import importlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from popcnn import DeviceError, Model, ModelError
from popcnn.formats.onnx import read_onnx
from popcnn.formats.onnx_export.ports import interface_of
from popcnn.graph.interface import Interface
from popcnn.graph.tensor import Array

_QONNX_DOMAIN = "qonnx.custom_op.general"
_QONNX_DOMAINS = (_QONNX_DOMAIN, "finn.custom_op.general", "onnx.brevitas")
_ONLY_FATAL = 4  # ONNX Runtime's log level: it raises its errors too


def open_runtime(path: Path, loaded: Model) -> SourceRuntime:
    """For inputs of the sizes at which the file was loaded."""
    model = read_onnx(path)
    is_qonnx = any(node.domain in _QONNX_DOMAINS for node in model.graph.node)
    return (QonnxExecutor if is_qonnx else OnnxRuntime)(path, model, interface_of(loaded._network))


class SourceRuntime(ABC):
    name: str
    package: str

    def __init__(self, path: Path, model: onnx.ModelProto, interface: Interface) -> None:
        try:
            importlib.import_module(self.package)
        except ImportError as error:
            raise DeviceError(
                f"checking {path} needs {self.name} ({error}). "
                f"Install it with: pip install 'popcnn[check]'"
            ) from None
        self.graph = graph = model.graph
        self._path, self._model = path, model
        self.interface = interface
        constants = {tensor.name for tensor in graph.initializer}
        constants |= {tensor.values.name for tensor in graph.sparse_initializer}
        inputs = [source for source in graph.input if source.name not in constants]
        self.outputs = [output.name for output in graph.output]
        firsts = [axis.dim_value for x in inputs for axis in x.type.tensor_type.shape.dim[:1]]
        self.batch = max([1, *firsts]) if interface.has_batch else 1
        self._shapes = {
            source.name: (self.batch, *port.shape[1:]) if interface.has_batch else port.shape
            for source, port in zip(inputs, interface.inputs, strict=True)
        }
        for source in inputs:
            self._fix_shape(source, self._shapes[source.name])

    def run(self, inputs: Sequence[Array], every_tensor: bool = False) -> Mapping[str, Array]:
        """At least the outputs, by name, for exactly `batch` inputs."""
        ports = zip(self._shapes.items(), self.interface.inputs, inputs, strict=True)
        feeds = {
            name: np.ascontiguousarray(x, port.dtype).reshape(shape)
            for (name, shape), port, x in ports
        }
        with self._reporting_failure():
            return self._run(feeds, every_tensor)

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

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                yield
            except MemoryError:
                raise
            except Exception as error:  # neither runtime has a base class for its errors
                raise ModelError(
                    f"{self.name} cannot run {self._path}: {' '.join(str(error).split())}. "
                    f"Upgrade {self.package}, or check without --against-source"
                ) from None


class OnnxRuntime(SourceRuntime):
    name, package = "ONNX Runtime", "onnxruntime"

    def _run(self, feeds: dict[str, Array], every_tensor: bool) -> Mapping[str, Array]:
        session = self._tracing_session if every_tensor else self._session
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, feeds), strict=True))

    @cached_property
    def _session(self) -> Any:
        return _open_session(self._model)

    @cached_property
    def _tracing_session(self) -> Any:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        inner = {name for node in self.graph.node for name in node.output} - {"", *self.outputs}
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(inner)))
        return _open_session(model)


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


def _open_session(model: onnx.ModelProto) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    # Its rewrites change the rounding, so they would no longer give the file's own answers.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
