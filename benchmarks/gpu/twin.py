"""A network's fp16 twin in PyTorch, made as fast as PyTorch can run it."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks.networks import SeededNetwork


class _Flatten(nn.Module):
    """In H, W, C order, which is free for channels-last tensors."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def make_twin(network: SeededNetwork) -> nn.Sequential:
    """The same convolutions, pools and dense layers, with bias and ReLU, but no shortcuts."""
    modules: list[nn.Module] = []
    flat = False
    for layer, arrays in network:
        if window := layer.window:
            channels = layer.filter_shape[-1]
            modules.append(
                nn.Conv2d(channels, layer.channels, window.size, window.stride, window.pad_before)
            )
        else:
            modules += [] if flat else [_Flatten()]
            modules.append(nn.Linear(layer.fan_in, layer.channels))
            flat = True
        if layer.pool:  # before the ReLU, which then has less to do
            modules.append(nn.MaxPool2d(layer.pool.size, ceil_mode=True))
        if arrays.thresholds is not None:
            modules.append(nn.ReLU(inplace=True))
    twin = nn.Sequential(*modules).eval().requires_grad_(False)
    return twin.to("cuda", torch.float16, memory_format=torch.channels_last)


def fused(twin: nn.Sequential) -> Callable[[torch.Tensor], torch.Tensor]:
    """The same twin through the kernels of cuDNN and cuBLASLt that include bias and ReLU."""

    def run(x: torch.Tensor) -> torch.Tensor:
        for module in twin:
            if isinstance(module, nn.Conv2d):
                geometry = (module.stride, module.padding, module.dilation, module.groups)
                x = torch.cudnn_convolution_relu(x, module.weight, module.bias, *geometry)
            elif isinstance(module, nn.Linear) and module is not twin[-1]:
                x = torch._addmm_activation(module.bias, x, module.weight.T)
            elif not isinstance(module, nn.ReLU):
                x = module(x)
        return x

    return run


def twin_input(network: SeededNetwork, batch: int) -> torch.Tensor:
    x = torch.randn(batch, *network.input_shape, device="cuda", dtype=torch.float16)
    return x.contiguous(memory_format=torch.channels_last)


def compiled(twin: Callable) -> Callable:
    torch.compiler.reset()
    return torch.compile(twin, dynamic=False, fullgraph=True)


def compile_ahead(fill_caches: Callable[..., None], jobs: Sequence[tuple]) -> None:
    """Calls it for each job on all cores, so that the timed run finds its kernels compiled."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(min(len(jobs), os.cpu_count()), _start_compiling) as pool:
        pool.starmap(fill_caches, jobs, chunksize=1)


def _start_compiling() -> None:
    """Nothing tuned is kept: these processes share the GPU."""
    from torch._inductor import config

    config.compile_threads, config.autotune_local_cache = 1, False
    torch.set_grad_enabled(False)


def as_graph(
    function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
) -> Callable[[], None]:
    """Lets cuDNN autotune, then records one call as a CUDA graph."""
    torch.backends.cudnn.benchmark = True
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(3):
            function(x)
        with torch.cuda.graph(graph, stream=stream):
            function(x)
    return graph.replay
