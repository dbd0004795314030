"""The public `Engine`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.backends.forking import compiling
from popcnn.backends.host_images import stack_antialiased
from popcnn.backends.interface import (
    Backend,
    GpuBackend,
    ImageProgram,
    Request,
    Variant,
    gpu_array_error,
)
from popcnn.errors import InputError, OutOfMemoryError
from popcnn.graph.file import network_bytes, network_from_bytes
from popcnn.graph.images import Images, fitting_of
from popcnn.graph.interface import Interface
from popcnn.graph.network import Network
from popcnn.graph.signature import (
    Signature,
    copy_into,
    exports_gpu_memory,
    host_input,
    require_writable,
)
from popcnn.graph.tensor import Array
from popcnn.limits import reporting_memory
from popcnn.plan.summary import StageProfile, Summary, profile_stages, summarize
from popcnn.runtime.devices import open_backend

_UINT8 = np.dtype(np.uint8)


class Engine:
    """A model compiled for a device, from `Model.compile`. Several threads may call it at once."""

    def __init__(self, network: Network, backend: Backend, for_images: bool = False) -> None:
        self._network = network
        self._backend = backend
        self._for_images = for_images
        self._gpu = backend if isinstance(backend, GpuBackend) else None
        self._variants: dict[tuple[bool, tuple[str, ...]], Variant] = {}
        self._checked: dict[tuple[np.dtype[Any], tuple[int, ...]], Variant] = {}
        self._fitting = functools.cache(functools.partial(fitting_of, network))
        self._resizing: ImageProgram | None = None
        self._outputs = network.graph.outputs
        self._interface = network.interface
        # The other form of input, and traces, are compiled when they are first used.
        if for_images and not self._fitting().is_antialiased:
            self._image_program()
        else:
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
            if self._interface is None:
                outputs = self._run(inputs, self._outputs, given, stream)
            else:
                outputs = self._run_as_declared(self._interface, inputs, given, stream)
        elif self._interface is not None:
            outputs = self._interface.as_declared(outputs, is_one_call=False)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run_pictures(self, pictures: Any, *, bgr: bool = False) -> Any:
        """Fits a list of (H, W, C) pictures of any sizes to the input, and runs them as a batch.

        They are `uint8`, or floats from 0 to 255; RGB, or with `bgr` as OpenCV has them. One array
        of shape (batch, H, W, C) will do too. The results are those of a call.
        """
        outputs = self._run_images(Images.checked(pictures, self._fitting().channels, bgr))
        if self._interface is not None:
            outputs = self._interface.as_declared(outputs, is_one_call=False)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def trace(self, *inputs: Any, layers: Iterable[str] | None = None) -> dict[str, Any]:
        """The output of every layer, or of those named, from the compiled kernels. Bits are +-1."""
        known = self._network.graph.producers
        names = tuple([layers] if isinstance(layers, str) else known if layers is None else layers)
        for name in names:
            if name not in known:
                raise InputError(f"there is no layer {name!r}. The layers are {list(known)}")
        return dict(zip(names, self._run(self._for_graph(inputs), names, None, None), strict=True))

    def summary(self, *, pixels: bool | None = None) -> Summary:
        """Each stage's precision, kernel, MACs and bytes; for pixels if the model takes them."""
        if pixels is None:
            pixels = self._network.pixel_graph is not None
        program = self._variant(pixels, self._outputs).program
        return summarize(program.plan, self._backend.description, program.choices)

    def profile(self, *inputs: Any) -> list[StageProfile]:
        """Each stage's time on these NumPy inputs, and its share of the device's ceiling."""
        variant, arrays, outputs = self._host_arrays(self._for_graph(inputs), self._outputs, None)
        if not len(arrays[0]):
            raise InputError("an empty batch has no time to profile")
        program = variant.program
        times = program.profile(arrays, outputs)
        return profile_stages(program.plan, program.choices, times, len(arrays[0]))

    def __repr__(self) -> str:
        return f"<popcnn.Engine on {self._backend.description}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles anew, for the hardware of the process that it arrives in."""
        return _compile, (network_bytes(self._network), self._backend.request, self._for_images)

    def _image_program(self) -> ImageProgram:
        if self._resizing is None:
            with compiling():
                variant = self._variant(False, self._outputs)
                self._resizing = self._resizing or self._backend.for_images(
                    variant, self._fitting(), ()
                )
        return self._resizing

    def _run_images(self, images: Images) -> Sequence[Any]:
        fitting = self._fitting()
        if images.on_gpu:
            if self._gpu is None:
                raise gpu_array_error(self._backend)
            return self._image_program().run(images)
        if fitting.is_antialiased:
            images = stack_antialiased(images, fitting)
            if images.arrays[0].dtype == _UINT8:
                return self._run(images.arrays, self._outputs, None, None)
        parts = map(self._image_program().run, images.split(fitting.largest_batch))
        nothing = self._variant(False, self._outputs).signature.new_outputs(0)
        return [np.concatenate(pieces) for pieces in zip(nothing, *parts, strict=True)]

    def _run_ready(self, x: Any) -> Sequence[Any] | None:
        """Runs an array like one that has passed the checks. They cost as much as a small layer."""
        if type(x) is not np.ndarray or not x.flags.carray or not x.size:
            return None
        shape = x.shape
        if (variant := self._checked.get((x.dtype, shape[1:]))) is None:
            return None
        outputs = []
        try:
            for output_shape, dtype in variant.signature.outputs:
                outputs.append(np.empty(shape[:1] + output_shape, dtype))
        except MemoryError:
            return None  # the checked way says why
        variant.program.run((x,), outputs)
        return outputs

    def _run_as_declared(
        self, interface: Interface, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any
    ) -> Sequence[Any]:
        arrays, is_one_call = self._for_graph(inputs), interface.is_one_call(inputs)
        if out is None:
            return interface.as_declared(
                self._run(arrays, self._outputs, None, stream), is_one_call
            )
        if inputs and _is_on_gpu(inputs[0]):
            self._run(arrays, self._outputs, out, stream)
        else:
            results = self._run(arrays, self._outputs, None, stream)
            copy_into(out, interface.as_declared(results, is_one_call))
        return out

    def _for_graph(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """From the shapes and types that the source model declares to those of the kernels."""
        if self._interface is None or not inputs:
            return inputs
        if _is_on_gpu(inputs[0]):
            return self._interface.for_graph(inputs, self._network.graph)
        arrays = [host_input(x) for x in inputs]
        if self._network.pixel_graph is not None and arrays[0].dtype == _UINT8:
            return arrays
        return self._interface.for_graph(self._interface.as_floats(arrays), self._network.graph)

    def _run(
        self, inputs: Sequence[Any], names: tuple[str, ...], out: Sequence[Any] | None, stream: Any
    ) -> Sequence[Any]:
        if inputs and _is_on_gpu(inputs[0]):
            if self._gpu is None:
                raise gpu_array_error(self._backend)
            return self._gpu.call_on_gpu(self._variant, names, inputs, out, stream)
        variant, arrays, outputs = self._host_arrays(inputs, names, out)
        if len(arrays[0]):
            variant.program.run(arrays, outputs)
        return outputs

    def _host_arrays(
        self, inputs: Sequence[Any], names: tuple[str, ...], out: Sequence[Any] | None
    ) -> tuple[Variant, list[Array], Sequence[Array]]:
        arrays = [host_input(x) for x in inputs]
        variant = self._variant(len(arrays) == 1 and arrays[0].dtype == _UINT8, names)
        for array in arrays:
            variant.signature.check_input_type(array.dtype)
        batch = variant.signature.batch_of(arrays)
        if len(arrays) == 1 and names is self._outputs:
            self._checked[arrays[0].dtype, arrays[0].shape[1:]] = variant
        if out is None:
            try:
                out = variant.signature.new_outputs(batch)
            except MemoryError:
                raise OutOfMemoryError(
                    f"there is not enough memory for {batch:,} images' outputs. Use a smaller batch"
                ) from None
        else:
            require_writable(out)
            variant.signature.check_outputs(out, batch)
            # Kernels write results before they have read all of their input.
            arrays = [
                x.copy() if any(np.may_share_memory(x, y) for y in out) else x for x in arrays
            ]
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
        with compiling(), reporting_memory("compile the model"):
            if key not in self._variants:
                graph = replace(graph, outputs=names)
                self._variants[key] = Variant(Signature(graph), self._backend.compile(graph))
            return self._variants[key]


def _compile(content: bytes, request: Request, for_images: bool) -> Engine:
    return Engine(network_from_bytes(content), open_backend(*request), for_images)


def _is_on_gpu(x: Any) -> bool:
    return getattr(x, "is_cuda", False) or exports_gpu_memory(x)
