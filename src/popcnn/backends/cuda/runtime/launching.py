"""Puts kernels on a stream, one by one or as a CUDA graph.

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
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Gpu

_Attribute = cuda.CUlaunchAttributeID


class Arguments:
    """The kernels' `Call`: popcnn's own pointers, those of the caller's arrays, then the batch."""

    def __init__(self, own: Sequence[int], callers: Sequence[int], batch: int) -> None:
        self.values = (ctypes.c_uint64 * (len(own) + len(callers) + 1))(*own, *callers, batch)
        self.callers = callers
        self._caller_slots = slice(len(own), -1)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self.values))
        self.address = ctypes.addressof(self._pointer)
        self._slices: dict[tuple[int, tuple[tuple[int, int], ...]], Arguments] = {}

    def of(self, launch: Launch) -> Arguments:
        """Those of a launch, which differ if it takes a slice of the batch."""
        if not launch.images:
            return self
        key = (launch.images, launch.offsets)
        if key not in self._slices:
            self._slices[key] = Arguments(self.values[:-1], [], launch.images)
            self._move_slices()
        return self._slices[key]

    def move(self, callers: Sequence[int]) -> None:
        self.values[self._caller_slots] = [*callers]
        self.callers = callers
        if self._slices:
            self._move_slices()

    def _move_slices(self) -> None:
        for (_, offsets), arguments in self._slices.items():
            for slot, offset in offsets:
                arguments.values[slot] = self.values[slot] + offset


class Kernels:
    """Loaded cubins, by the modules and units that launches name."""

    def __init__(self, gpu: Gpu, cubins: Mapping[tuple[str, int], bytes], overlap: bool) -> None:
        self.gpu = gpu
        self.overlap = overlap
        self._modules: dict[tuple[str, int], Any] = {}
        self.load(cubins)

    def load(self, cubins: Mapping[tuple[str, int], bytes]) -> None:
        for name, cubin in cubins.items():
            module = checked(cuda.cuModuleLoadData(cubin))
            self._modules[name] = self.gpu.own(self, module, cuda.cuModuleUnload)

    def function(self, launch: Launch) -> Any:
        module = self._modules[launch.module, launch.unit]
        function = checked(cuda.cuModuleGetFunction(module, launch.kernel.encode()))
        shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(function, shared, launch.shared_bytes))
        return function


class DirectLaunches:
    def __init__(self, kernels: Kernels, launches: Sequence[Launch], arguments: Arguments) -> None:
        self._arguments = arguments
        self._prepared = [
            (
                _configure(launch, kernels.overlap and index > 0),
                kernels.function(launch),
                arguments.of(launch).address,
            )
            for index, launch in enumerate(launches)
        ]

    def enqueue(self, callers: Sequence[int], stream: Any) -> None:
        if callers != self._arguments.callers:
            self._arguments.move(callers)
        for config, function, address in self._prepared:
            config.hStream = stream
            checked(cuda.cuLaunchKernelEx(config, function, address, 0))


class _MovableNode:
    """A graph's kernel that touches the caller's arrays, and where they were at its last launch."""

    def __init__(self, node: Any, parameters: Any, launch: Launch, arguments: Arguments) -> None:
        self.update = (node, parameters)
        self.read_pointers = operator.itemgetter(*launch.caller_slots)
        self.pointers = self.read_pointers(arguments.values)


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
        self._movable = [
            _MovableNode(node, parameters, launch, arguments)
            for (node, parameters), launch in zip(self.nodes, launches, strict=True)
            if launch.caller_slots
        ]

    def enqueue(self, callers: Sequence[int], stream: Any) -> None:
        if callers != self._arguments.callers:
            self._arguments.move(callers)
            for node in self._movable:
                if (pointers := node.read_pointers(self._arguments.values)) != node.pointers:
                    checked(cuda.cuGraphExecKernelNodeSetParams(self._instance, *node.update))
                    node.pointers = pointers
        self.start(stream)


def _configure(launch: Launch, overlap_previous: bool) -> Any:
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
