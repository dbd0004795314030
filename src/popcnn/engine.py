"""The public `Engine`."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.backends.interface import Backend, GpuBackend, Variant
from popcnn.errors import InputError
from popcnn.graph.network import Network
from popcnn.graph.signature import Signature
from popcnn.graph.tensor import Array
from popcnn.plan.profile import StageProfile, profile_stages
from popcnn.plan.summary import Summary, summarize

_UINT8 = np.dtype(np.uint8)
_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged


class Engine:
    """A model compiled for a device, from `Model.compile`. Several threads may call it at once."""

    def __init__(self, network: Network, backend: Backend) -> None:
        self._network = network
        self._backend = backend
        self._gpu = backend if isinstance(backend, GpuBackend) else None
        self._variants: dict[tuple[bool, tuple[str, ...]], Variant] = {}
        self._checked: dict[tuple[np.dtype[Any], tuple[int, ...]], Variant] = {}
        self._compiling = threading.Lock()
        self._outputs = network.graph.outputs
        # The other form of input, and traces, are compiled when they are first used.
        self._variant(network.pixel_graph is not None, self._outputs)

    def __call__(self, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
        """Runs a batch of any size. Several outputs come back as a tuple.

        Inputs are floats, NCHW; or `uint8` NHWC pixels, if the model has preprocessing. NumPy
        arrays give NumPy arrays. GPU arrays (DLPack) give GPU arrays, queued on `stream`, which
        defaults to their library's current stream. `out` takes the results in place of new arrays.
        """
        outputs = self._run_ready(inputs[0]) if out is None and len(inputs) == 1 else None
        if outputs is None:
            given = out if out is None or isinstance(out, (tuple, list)) else (out,)
            outputs = self._run(inputs, self._outputs, given, stream)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def trace(self, *inputs: Any, layers: Iterable[str] | None = None) -> dict[str, Any]:
        """The output of every layer, or of those named, from the compiled kernels. Bits are +-1."""
        known = self._network.graph.producers
        names = tuple([layers] if isinstance(layers, str) else known if layers is None else layers)
        for name in names:
            if name not in known:
                raise InputError(f"there is no layer {name!r}. The layers are {list(known)}")
        return dict(zip(names, self._run(inputs, names, None, None), strict=True))

    def summary(self, *, pixels: bool | None = None) -> Summary:
        """Each stage's precision, kernel, MACs and bytes; for pixels if the model takes them."""
        if pixels is None:
            pixels = self._network.pixel_graph is not None
        program = self._variant(pixels, self._outputs).program
        return summarize(program.plan, self._backend.description, program.choices)

    def profile(self, *inputs: Any) -> list[StageProfile]:
        """Each stage's time on these NumPy inputs, and its share of the device's ceiling."""
        variant, arrays, outputs = self._host_arrays(inputs, self._outputs, None)
        if not len(arrays[0]):
            raise InputError("an empty batch has no time to profile")
        program = variant.program
        times = program.profile(arrays, outputs)
        return profile_stages(program.plan, program.choices, times, len(arrays[0]))

    def __repr__(self) -> str:
        return f"<popcnn.Engine on {self._backend.description}>"

    def _run_ready(self, x: Any) -> Sequence[Any] | None:
        """Runs an array like one that has passed the checks. They cost as much as a small layer."""
        if type(x) is not np.ndarray or not x.flags.carray or not x.size:
            return None
        shape = x.shape
        if (variant := self._checked.get((x.dtype, shape[1:]))) is None:
            return None
        outputs = []
        for output_shape, dtype in variant.signature.outputs:
            outputs.append(np.empty(shape[:1] + output_shape, dtype))
        variant.program.run((x,), outputs)
        return outputs

    def _run(
        self, inputs: Sequence[Any], names: tuple[str, ...], out: Sequence[Any] | None, stream: Any
    ) -> Sequence[Any]:
        # PyTorch's attribute is far quicker than its answer to DLPack's question.
        if inputs and (getattr(inputs[0], "is_cuda", False) or _exports_gpu_memory(inputs[0])):
            if self._gpu is None:
                raise InputError(
                    f"the input is on a GPU, but the engine is on {self._backend.description}. "
                    f"Compile with device='cuda', or copy the input to the host"
                )
            return self._gpu.call_on_gpu(self._variant, names, inputs, out, stream)
        variant, arrays, outputs = self._host_arrays(inputs, names, out)
        if len(arrays[0]):
            variant.program.run(arrays, outputs)
        return outputs

    def _host_arrays(
        self, inputs: Sequence[Any], names: tuple[str, ...], out: Sequence[Any] | None
    ) -> tuple[Variant, list[Array], Sequence[Array]]:
        arrays = [_host_input(x) for x in inputs]
        variant = self._variant(len(arrays) == 1 and arrays[0].dtype == _UINT8, names)
        for array in arrays:
            variant.signature.check_input_type(array.dtype)
        batch = variant.signature.batch_of(arrays)
        if len(arrays) == 1 and names is self._outputs:
            self._checked[arrays[0].dtype, arrays[0].shape[1:]] = variant
        if out is None:
            out = [np.empty((batch, *shape), dtype) for shape, dtype in variant.signature.outputs]
        elif not all(isinstance(y, np.ndarray) and y.flags.carray for y in out):
            raise InputError("for NumPy input, out must be a writable, contiguous NumPy array")
        else:
            variant.signature.check_outputs(out, batch)
        return variant, arrays, out

    def _variant(self, pixels: bool, names: tuple[str, ...]) -> Variant:
        key = (pixels, names)
        if (variant := self._variants.get(key)) is not None:
            return variant
        graph = self._network.pixel_graph if pixels else self._network.graph
        if graph is None:
            raise InputError(
                "the input is uint8 pixels, but the model does not say how to scale them. "
                "Use model.with_preprocessing(mean=..., scale=...), or pass float32 NCHW"
            )
        with self._compiling:
            if key not in self._variants:
                graph = replace(graph, outputs=names)
                self._variants[key] = Variant(Signature(graph), self._backend.compile(graph))
            return self._variants[key]


def _host_input(x: Any) -> Array:
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input is not an array that NumPy can read: {error}") from None
    if array.dtype.kind == "f":
        array = np.asarray(array, np.float32, order="C")
        return array if array.flags.aligned else array.copy()
    return np.asarray(array, order="C")


def _exports_gpu_memory(x: Any) -> bool:
    if type(x) is np.ndarray or hasattr(x, "is_cuda") or not hasattr(x, "__dlpack_device__"):
        return False
    return x.__dlpack_device__()[0] in _DLPACK_GPU_MEMORY
