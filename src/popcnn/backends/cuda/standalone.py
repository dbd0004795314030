"""Kernels that are not stages. Each header of them is a translation unit of its own."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import resources

from popcnn.backends.cuda.compiler import compile_cubin
from popcnn.backends.cuda.gpu import Gpu, beside_capture
from popcnn.backends.cuda.launching import Kernels
from popcnn.backends.cuda.target import Target
from popcnn.backends.forking import compiling


def write_source(header: str, settings: Mapping[str, float]) -> str:
    """`settings` become constants."""
    folder = resources.files(__package__) / "kernels"
    constants = [
        f"constexpr {type(value).__name__} {name} = {value!r};" for name, value in settings.items()
    ]
    wrappers, kernels = ((folder / f"{name}.cuh").read_text() for name in ("ptx", header))
    return "\n".join([wrappers, *constants, kernels])


@compiling()
def load_kernels(gpu: Gpu, target: Target, header: str, settings: Mapping[str, float]) -> Kernels:
    cubin = compile_cubin(write_source(header, settings), target)
    with gpu, beside_capture():
        return Kernels(gpu, {(header, 0): cubin}, target.overlaps_kernels)
