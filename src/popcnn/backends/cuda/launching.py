"""Puts kernels on a stream, one by one or as a CUDA graph.

This goes through `cuda.bindings` with structs that are filled once: a small network takes less time
than building them would.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.blueprint import Launch
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.gpu import Gpu

_Attribute = cuda.CUlaunchAttributeID
_FunctionAttribute = cuda.CUfunction_attribute


class Arguments:
    """The kernels' `Call`: a table of pointers, then the batch."""

    def __init__(self, slots: int) -> None:
        self.values = (ctypes.c_uint64 * (slots + 1))()
        self._pointer = ctypes.c_void_p(ctypes.addressof(self.values))
        self.address = ctypes.addressof(self._pointer)


class Module:
    def __init__(self, gpu: Gpu, cubin: bytes, overlap_kernels: bool) -> None:
        self.gpu = gpu
        self.overlap_kernels = overlap_kernels
        self._handle = gpu.own(self, checked(cuda.cuModuleLoadData(cubin)), cuda.cuModuleUnload)

    def function(self, launch: Launch) -> Any:
        function = checked(cuda.cuModuleGetFunction(self._handle, launch.kernel.encode()))
        shared = _FunctionAttribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(function, shared, launch.shared_bytes))
        if launch.team and launch.team.is_cluster:
            large = _FunctionAttribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(cuda.cuFuncSetAttribute(function, large, 1))
        return function


class DirectLaunches:
    def __init__(self, module: Module, launches: Sequence[Launch], arguments: Arguments) -> None:
        self._arguments = arguments
        self.kernels = [
            (_configure(launch, module.overlap_kernels and index > 0), module.function(launch))
            for index, launch in enumerate(launches)
        ]

    def enqueue(self, stream: Any) -> None:
        for config, function in self.kernels:
            config.hStream = stream
            checked(cuda.cuLaunchKernelEx(config, function, self._arguments.address, 0))


class GraphLaunch:
    """Costs the host one call, and one more for each kernel whose caller's arrays have moved."""

    def __init__(self, module: Module, launches: Sequence[Launch], arguments: Arguments) -> None:
        gpu = module.gpu
        self._arguments = arguments
        self._bound = bytes(arguments.values)
        self._movable: list[tuple[Any, Any]] = []
        kernels = DirectLaunches(module, launches, arguments).kernels
        stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(cuda.cuStreamBeginCapture(stream, relaxed))
        try:
            for launch, (config, function) in zip(launches, kernels, strict=True):
                config.hStream = stream
                checked(cuda.cuLaunchKernelEx(config, function, arguments.address, 0))
                if launch.uses_caller_arrays:
                    (node,) = cuda.cuStreamGetCaptureInfo(stream)[4]
                    self._movable.append((node, _node_parameters(launch, function, arguments)))
        finally:
            ended = cuda.cuStreamEndCapture(stream)
            cuda.cuStreamDestroy(stream)
        graph = gpu.own(self, checked(ended), cuda.cuGraphDestroy)
        instance = checked(cuda.cuGraphInstantiate(graph, 0))
        self._instance = gpu.own(self, instance, cuda.cuGraphExecDestroy)

    def enqueue(self, stream: Any) -> None:
        if (current := bytes(self._arguments.values)) != self._bound:
            for node, parameters in self._movable:
                checked(cuda.cuGraphExecKernelNodeSetParams(self._instance, node, parameters))
            self._bound = current
        checked(cuda.cuGraphLaunch(self._instance, stream))


def _configure(launch: Launch, overlap_previous: bool) -> Any:
    config = cuda.CUlaunchConfig()
    _set_shape(config, launch)
    attribute = cuda.CUlaunchAttribute()
    if launch.team and launch.team.is_cluster:
        attribute.id = _Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = launch.blocks, 1, 1
    elif launch.team:
        attribute.id = _Attribute.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    elif overlap_previous:
        attribute.id = _Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    else:
        return config
    config.attrs, config.numAttrs = [attribute], 1
    return config


def _node_parameters(launch: Launch, function: Any, arguments: Arguments) -> Any:
    parameters = cuda.CUDA_KERNEL_NODE_PARAMS()
    _set_shape(parameters, launch)
    parameters.func, parameters.kernelParams = function, arguments.address
    return parameters


def _set_shape(struct: Any, launch: Launch) -> None:
    struct.gridDimX, struct.gridDimY, struct.gridDimZ = launch.blocks, 1, 1
    struct.blockDimX, struct.blockDimY, struct.blockDimZ = launch.threads, 1, 1
    struct.sharedMemBytes = launch.shared_bytes
