"""Loads kernels and puts them on a stream, one by one or as a CUDA graph.

This goes through `cuda.bindings` with structs that are filled once: a small network takes less time
than building them would.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import Launch
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.compiler import compile_cubins
from popcnn.backends.cuda.runtime.gpu import Gpu, beside_capture
from popcnn.backends.forking import compiling

_Attribute = cuda.CUlaunchAttributeID
Sources = Mapping[tuple[str, int], str]  # by the module and the unit that a launch names


class Arguments:
    """The kernels' `Call`: popcnn's own pointers, those of the caller's arrays, then the batch."""

    def __init__(self, own: Sequence[int], callers: Sequence[int] = (), batch: int = 0) -> None:
        self.values = (ctypes.c_uint64 * (len(own) + len(callers) + 1))(*own, *callers, batch)
        self.callers = callers
        self.caller_slots = slice(len(own), -1)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self.values))
        self.address = ctypes.addressof(self._pointer)
        self._slices: dict[tuple[int, tuple[tuple[int, int], ...]], Arguments] = {}

    def of(self, launch: Launch) -> Arguments:
        """Those of a launch, which differ if it takes a slice of the batch."""
        if not launch.images:
            return self
        key = (launch.images, launch.offsets)
        if key not in self._slices:
            self._slices[key] = Arguments(self.values[:-1], batch=launch.images)
            self._move_slices()
        return self._slices[key]

    def move(self, callers: Sequence[int]) -> None:
        self.values[self.caller_slots] = [*callers]
        self.callers = callers
        if self._slices:
            self._move_slices()

    def _move_slices(self) -> None:
        for (_, offsets), arguments in self._slices.items():
            for slot, offset in offsets:
                arguments.values[slot] = self.values[slot] + offset


class Kernels:
    """Translation units, compiled and loaded. With `overlap`, a kernel may start early."""

    def __init__(self, gpu: Gpu, target: Target, sources: Sources, overlap: bool = True) -> None:
        self.gpu, self._target = gpu, target
        self.overlap = overlap and target.overlaps_kernels
        self._modules: dict[tuple[str, int], Any] = {}
        self.add(sources)

    @compiling()
    def add(self, sources: Sources) -> None:
        cubins = compile_cubins(sources.values(), self._target)
        with self.gpu, beside_capture():
            for name, cubin in zip(sources, cubins, strict=True):
                module = checked(cuda.cuModuleLoadData(cubin))
                self._modules[name] = self.gpu.own(self, module, cuda.cuModuleUnload)

    def function(self, launch: Launch) -> Any:
        module = self._modules[launch.module, launch.unit]
        function = checked(cuda.cuModuleGetFunction(module, launch.kernel.encode()))
        shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(function, shared, launch.shared_bytes))
        return function


class DirectLaunches:
    """Costs the host one call for each kernel."""

    def __init__(self, kernels: Kernels, launches: Sequence[Launch], arguments: Arguments) -> None:
        self._arguments = arguments
        self._prepared = []
        for index, launch in enumerate(launches):
            config = configure(launch, kernels.overlap and index > 0)
            self._prepared.append((config, kernels.function(launch), arguments.of(launch).address))

    def enqueue(self, callers: Sequence[int], stream: Any) -> None:
        if callers != self._arguments.callers:
            self._arguments.move(callers)
        for config, function, address in self._prepared:
            config.hStream = stream
            checked(cuda.cuLaunchKernelEx(config, function, address, 0))


class KernelChain:
    """A CUDA graph of launches that follow one another.

    It is built node by node: while a stream is captured, no other thread may wait for the device.
    """

    def __init__(self, kernels: Kernels, launches: Sequence[tuple[Launch, Arguments]]) -> None:
        self.nodes: list[tuple[Any, Any]] = []  # each with its parameters
        graph = kernels.gpu.own(self, checked(cuda.cuGraphCreate(0)), cuda.cuGraphDestroy)
        edge = cuda.CUgraphEdgeData()
        if kernels.overlap:
            edge.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        for launch, arguments in launches:
            parameters = cuda.CUDA_KERNEL_NODE_PARAMS()
            _set_shape(parameters, launch)
            parameters.func = kernels.function(launch)
            parameters.kernelParams = arguments.address
            node = checked(cuda.cuGraphAddKernelNode(graph, [], 0, parameters))
            if self.nodes:
                checked(cuda.cuGraphAddDependencies(graph, [self.nodes[-1][0]], [node], [edge], 1))
            self.nodes.append((node, parameters))
        instance = checked(cuda.cuGraphInstantiate(graph, 0))
        self._instance = kernels.gpu.own(self, instance, cuda.cuGraphExecDestroy)

    def start(self, stream: Any) -> None:
        checked(cuda.cuGraphLaunch(self._instance, stream))


class GraphLaunch(KernelChain):
    """Costs the host one call, and one more for each kernel whose caller's arrays have moved."""

    def __init__(self, kernels: Kernels, launches: Sequence[Launch], arguments: Arguments) -> None:
        super().__init__(kernels, [(launch, arguments.of(launch)) for launch in launches])
        self._arguments = arguments
        first = arguments.caller_slots.start
        # Each kernel that touches the caller's arrays, and a function that picks those arrays.
        self._movable = [
            (node, operator.itemgetter(*(slot - first for slot in launch.caller_slots)))
            for node, launch in zip(self.nodes, launches, strict=True)
            if launch.caller_slots
        ]

    def enqueue(self, callers: Sequence[int], stream: Any) -> None:
        if callers != (previous := self._arguments.callers):
            self._arguments.move(callers)
            for node, pick in self._movable:
                if pick(callers) != pick(previous):
                    checked(cuda.cuGraphExecKernelNodeSetParams(self._instance, *node))
        self.start(stream)


def configure(launch: Launch, overlap_previous: bool = False) -> Any:
    config = cuda.CUlaunchConfig()
    _set_shape(config, launch)
    attribute = cuda.CUlaunchAttribute()
    if launch.is_cooperative:
        attribute.id = _Attribute.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    elif overlap_previous:
        attribute.id = _Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    else:
        return config
    config.attrs, config.numAttrs = [attribute], 1
    return config


def _set_shape(struct: Any, launch: Launch) -> None:
    struct.gridDimX, struct.gridDimY, struct.gridDimZ = launch.blocks, 1, 1
    struct.blockDimX, struct.blockDimY, struct.blockDimZ = launch.threads, 1, 1
    struct.sharedMemBytes = launch.shared_bytes
