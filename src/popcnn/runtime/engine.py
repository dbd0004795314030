"""From `engine(x)` to a back end's program.

`Engine` is the public face. `CompiledNetwork` does the work, for `Classifier` and `Detector` too:
it checks a call's arrays, compiles the program that they need, and runs it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from popcnn.backends.forking import compiling
from popcnn.backends.host_images import stack_antialiased
from popcnn.backends.interface import (
    Backend,
    CachingBackend,
    GpuBackend,
    ImageProgram,
    Program,
    Request,
    Variant,
    gpu_array_error,
)
from popcnn.errors import InputError, OutOfMemoryError
from popcnn.graph.boxes import without_decoding
from popcnn.graph.file import network_bytes, network_from_bytes
from popcnn.graph.graph import Graph
from popcnn.graph.images import Images, fitting_of
from popcnn.graph.interface import Interface
from popcnn.graph.network import Network
from popcnn.graph.signature import (
    Form,
    Signature,
    copy_into,
    host_input,
    is_on_gpu,
    require_writable,
)
from popcnn.graph.tensor import Array
from popcnn.limits import reporting_memory
from popcnn.plan.summary import StageProfile, Summary, profile_stages, summarize
from popcnn.runtime.devices import open_backend
from popcnn.transforms.byte_ports import has_byte_ports, takes_flipped_image, with_byte_ports

Use = Literal["arrays", "images", "boxes"]

_UINT8 = np.dtype(np.uint8)
_TOP_BIT = np.array(-128, np.int8)


class Engine:
    """A model compiled for a device, from `Model.compile`. Several threads may call it at once."""

    def __init__(self, network: Network, backend: Backend) -> None:
        self._compiled = CompiledNetwork(network, backend, "arrays")

    def __call__(self, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
        """Runs a batch of any size. Several outputs come back as a tuple.

        Inputs are floats, NCHW; or `uint8` NHWC pixels, if the model has preprocessing. NumPy
        arrays give NumPy arrays. GPU arrays (DLPack) give GPU arrays, queued on `stream`, which
        defaults to their library's current stream. `out` takes the results in place of new arrays.
        """
        outputs = self._compiled.run(inputs, out, stream)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run_pictures(self, pictures: Any, *, bgr: bool = False) -> Any:
        """Fits a list of (H, W, C) pictures of any sizes to the input, and runs them as a batch.

        They are `uint8`, or floats from 0 to 255; RGB, or with `bgr` as OpenCV has them. One array
        of shape (batch, H, W, C) will do too. The results are those of a call.
        """
        outputs = self._compiled.run_images(pictures, bgr)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def trace(self, *inputs: Any, layers: Iterable[str] | None = None) -> dict[str, Any]:
        """The output of every layer, or of those named, from the compiled kernels. Bits are +-1."""
        network = self._compiled.network
        known = network.graph.producers
        names = tuple([layers] if isinstance(layers, str) else known if layers is None else layers)
        for name in names:
            if name not in known:
                raise InputError(f"there is no layer {name!r}. The layers are {list(known)}")
        results = self._compiled.run_graph(graph_inputs(network, inputs), names, None, None)
        return dict(zip(names, results, strict=True))

    def summary(self, *, pixels: bool | None = None) -> Summary:
        """Each stage's precision, kernel, MACs and bytes; for pixels if the model takes them."""
        compiled = self._compiled
        if pixels is None:
            pixels = compiled.network.pixel_graph is not None
        program = compiled.variant(pixels, compiled.outputs).program
        return summarize(program.plan, compiled.backend.description, program.choices)

    def profile(self, *inputs: Any) -> list[StageProfile]:
        """Each stage's time on these NumPy inputs, and its share of the device's ceiling."""
        compiled = self._compiled
        variant, arrays, outputs = compiled.check_host_call(
            graph_inputs(compiled.network, inputs), compiled.outputs, None
        )
        if not len(arrays[0]):
            raise InputError("an empty batch has no time to profile")
        program = variant.program
        times = program.profile(arrays, outputs)
        return profile_stages(program.plan, program.choices, times, len(arrays[0]))

    def __repr__(self) -> str:
        return f"<popcnn.Engine on {self._compiled.backend.description}>"


@dataclass(frozen=True)
class _DirectCall:
    """How to run a contiguous array of one shape and type, which needs no check or conversion."""

    program: Program
    outputs: list[Form]
    interface: Interface | None = None  # if the outputs are not yet as the model declares them
    flips_input: bool = False  # from int8 to the program's unsigned bytes


class CompiledNetwork:
    """A network on a back end, and the programs that have been compiled for it so far.

    The program for `use` is compiled at once. Any other, such as that for the other form of input
    or for a trace, is compiled by the first call that needs it.
    """

    def __init__(self, network: Network, backend: Backend, use: Use) -> None:
        self.network, self.backend, self.outputs = network, backend, network.graph.outputs
        # A function, since it raises for a network that takes no images.
        self.fitting = functools.cache(functools.partial(fitting_of, network))
        self._use, self._interface = use, network.interface
        self._gpu = backend if isinstance(backend, GpuBackend) else None
        self._variants: dict[tuple[bool, tuple[str, ...]], Variant] = {}
        self._direct_calls: dict[Form, _DirectCall] = {}
        self._image_program: ImageProgram | None = None
        self.box_program: ImageProgram | None = None  # from images to boxes, for a `Detector`
        self._byte_program: Program | None = None  # on a quantised model's own int8 or uint8
        self._flips_bytes = False

        if use == "boxes":
            graph, heads = without_decoding(network)
            variant = self._compile(graph, graph.outputs)
            self.box_program = backend.for_images(variant, self.fitting(), heads)
        elif use == "images" and not self.fitting().is_antialiased:
            self.image_program()
        elif isinstance(backend, CachingBackend) and _takes_and_gives_bytes(network):
            graph = with_byte_ports(network)  # only the CPU, the caching back end, runs this
            self._byte_program = self._compile(graph, graph.outputs).program
            self._flips_bytes = takes_flipped_image(graph, network.declared_interface)
        else:
            self.variant(network.pixel_graph is not None, self.outputs)

    def run(self, inputs: Sequence[Any], out: Any, stream: Any) -> Sequence[Any]:
        """A caller's arrays, which have the shapes and types that the source model declares."""
        x = inputs[0] if len(inputs) == 1 else None
        if out is not None or type(x) is not np.ndarray or not x.flags.carray:
            return self._check_and_run(inputs, out, stream)

        # The checks cost as much as a small layer, so they are made once for a shape and type.
        call = self._direct_calls.get((x.shape, x.dtype)) or self._new_direct_call(x)
        if call is None:
            return self._check_and_run(inputs, out, stream)
        outputs = []
        try:
            for shape, dtype in call.outputs:  # a comprehension would cost one more call
                outputs.append(np.empty(shape, dtype))
            if call.flips_input:
                inputs = (x ^ _TOP_BIT,)
        except MemoryError:
            raise _no_memory_for_outputs(len(x)) from None
        call.program.run(inputs, outputs)
        return call.interface.as_declared(outputs, False) if call.interface else outputs

    def _new_direct_call(self, x: Array) -> _DirectCall | None:
        """None if no program takes the array as it is."""
        interface = self._interface
        if not (x.ndim and x.size) or (interface and not interface.has_batch):
            return None
        if self._byte_program and interface and interface.inputs[0].takes(x):
            outputs = [((len(x), *y.shape[1:]), np.dtype(y.dtype)) for y in interface.outputs]
            call = _DirectCall(self._byte_program, outputs, flips_input=self._flips_bytes)
        else:
            is_pixels = x.dtype == _UINT8 and self.network.pixel_graph is not None
            variant = self.variant(is_pixels, self.outputs)
            if not variant.signature.takes(x):
                return None
            call = _DirectCall(variant.program, variant.signature.output_forms(len(x)), interface)
        self._direct_calls[x.shape, x.dtype] = call
        return call

    def _check_and_run(self, inputs: Sequence[Any], out: Any, stream: Any) -> Sequence[Any]:
        interface = self._interface
        given = out if out is None or isinstance(out, (tuple, list)) else (out,)
        if interface is None:  # the graph's own shapes and types are the declared ones
            return self.run_graph(inputs, self.outputs, given, stream)

        arrays = graph_inputs(self.network, inputs)
        if given is not None and inputs and is_on_gpu(inputs[0]):
            self.run_graph(arrays, self.outputs, given, stream)
            return given
        results = self.run_graph(arrays, self.outputs, None, stream)
        results = interface.as_declared(results, interface.is_one_call(inputs))
        if given is None:
            return results
        copy_into(given, results)
        return given

    def run_graph(
        self, inputs: Sequence[Any], names: tuple[str, ...], out: Sequence[Any] | None, stream: Any
    ) -> Sequence[Any]:
        """The named layers' outputs. All arrays have the graph's own shapes and types."""
        if inputs and is_on_gpu(inputs[0]):
            if self._gpu is None:
                raise gpu_array_error(self.backend)
            return self._gpu.call_on_gpu(self.variant, names, inputs, out, stream)
        variant, arrays, outputs = self.check_host_call(inputs, names, out)
        if len(arrays[0]):
            variant.program.run(arrays, outputs)
        return outputs

    def check_host_call(
        self, inputs: Sequence[Any], names: tuple[str, ...], out: Sequence[Any] | None
    ) -> tuple[Variant, list[Array], Sequence[Array]]:
        """The variant that suits the inputs; and the inputs and outputs to give its program."""
        arrays = [host_input(x) for x in inputs]
        variant = self.variant(len(arrays) == 1 and arrays[0].dtype == _UINT8, names)
        for array in arrays:
            variant.signature.check_input_type(array.dtype)
        batch = variant.signature.batch_of(arrays)
        if out is None:
            try:
                return variant, arrays, variant.signature.new_outputs(batch)
            except MemoryError:
                raise _no_memory_for_outputs(batch) from None
        require_writable(out)
        variant.signature.check_outputs(out, batch)
        # Kernels write results before they have read all of their input.
        arrays = [x.copy() if any(np.may_share_memory(x, y) for y in out) else x for x in arrays]
        return variant, arrays, out

    def variant(self, pixels: bool, names: tuple[str, ...]) -> Variant:
        """The program from pixels, or else from floats, to the named layers' outputs."""
        key = (pixels, names)
        if (variant := self._variants.get(key)) is not None:
            return variant
        graph = self.network.pixel_graph if pixels else self.network.graph
        if graph is None:
            raise InputError(
                "the input is uint8 pixels, but the model does not say how to scale them. "
                "Use model.with_preprocessing(mean=..., scale=...), or pass float32 NCHW"
            )
        with compiling():
            if key not in self._variants:  # or another thread compiled it while this one waited
                self._variants[key] = self._compile(graph, names)
            return self._variants[key]

    def _compile(self, graph: Graph, names: tuple[str, ...]) -> Variant:
        """Only the programs that later processes will want are cached with their weights."""
        backend, is_trace = self.backend, names != graph.outputs
        with compiling(), reporting_memory("compile the model"):
            if is_trace:
                graph = replace(graph, outputs=names)
            elif self.network.from_file and isinstance(backend, CachingBackend):
                return Variant(Signature(graph), backend.compile_cached(graph))
            return Variant(Signature(graph), backend.compile(graph))

    def run_images(self, arrays: Any, bgr: bool) -> Sequence[Any]:
        """Like `run`, for images of any sizes, which are first fitted to the input."""
        images, fitting = self.check_images(arrays, bgr), self.fitting()
        if fitting.is_antialiased and not images.on_gpu:  # this resize is Pillow's, on the host
            images = stack_antialiased(images, fitting)

        if images.on_gpu:
            outputs = self.image_program().run(images)
        elif fitting.is_antialiased and images.arrays[0].dtype == _UINT8:
            outputs = self.run_graph(images.arrays, self.outputs, None, None)
        else:
            parts = map(self.image_program().run, images.split(fitting.largest_batch))
            empty = self.variant(False, self.outputs).signature.new_outputs(0)
            outputs = [np.concatenate(pieces) for pieces in zip(empty, *parts, strict=True)]
        return outputs if self._interface is None else self._interface.as_declared(outputs, False)

    def check_images(self, arrays: Any, bgr: bool) -> Images:
        images = Images.checked(arrays, self.fitting().channels, bgr)
        if images.on_gpu and self._gpu is None:
            raise gpu_array_error(self.backend)
        return images

    def image_program(self) -> ImageProgram:
        """The program for floats, behind the kernel that resizes images."""
        if self._image_program is None:
            with compiling():
                if self._image_program is None:
                    variant = self.variant(False, self.outputs)
                    self._image_program = self.backend.for_images(variant, self.fitting(), ())
        return self._image_program

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling compiles again, for the hardware of the process that it arrives in."""
        return _unpickle, (network_bytes(self.network), self.backend.request, self._use)


def graph_inputs(network: Network, inputs: Sequence[Any]) -> Sequence[Any]:
    """From the shapes and types that the source model declares to those of the graph."""
    if network.interface is None or not inputs:
        return inputs
    if not is_on_gpu(inputs[0]):
        inputs = [host_input(x) for x in inputs]
        if network.pixel_graph is not None and inputs[0].dtype == _UINT8:
            return inputs
        inputs = network.interface.as_floats(inputs)
    return network.interface.for_graph(inputs, network.graph)


def _takes_and_gives_bytes(network: Network) -> bool:
    """Whether it has a batch and one input, and that and all outputs are quantised."""
    interface = network.interface
    if not (interface and interface.has_batch and len(interface.inputs) == 1):
        return False
    are_bytes = all(x.scale and x.shape[:1] == (1,) for x in interface.inputs + interface.outputs)
    return are_bytes and has_byte_ports(network)


def _no_memory_for_outputs(batch: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"there is not enough memory for {batch:,} images' outputs. Use a smaller batch"
    )


def _unpickle(content: bytes, request: Request, use: Use) -> CompiledNetwork:
    return CompiledNetwork(network_from_bytes(content), open_backend(*request), use)
