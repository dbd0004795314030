"""The table of convolution kernels. No other module asks which formats a convolution has.

A convolution gets the first row that takes its formats and accepts its shape. The row's `Work`
then picks the instruction and the tile for a target. Another precision is a new row, with a header
in kernels/ and a module beside this one that describes a convolution to that header.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial

from popcnn.backends.cuda.codegen import binary, depthwise, few_bits, float_int8
from popcnn.backends.cuda.codegen.layouts import ImageWords, Place
from popcnn.backends.cuda.codegen.source import Constants, Formula
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.cuda.codegen.tiles import Shape, Work
from popcnn.graph.operations import Threshold
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, UINT8, Array, Format
from popcnn.plan.convolutions import Convolution, Kernel


@dataclass(frozen=True, eq=False, kw_only=True)
class CudaKernel(Kernel):
    header: str  # in kernels/
    # The weights as it multiplies them, still as (out, height, width, in / groups).
    encode: Callable[[Convolution], Array] = lambda conv: conv.filters
    # Packs those into the constants, and gives the convolution's C++ type and its work.
    describe: Callable[[Convolution, Array, Place, Shape, Constants], tuple[str, Work]]
    # From `raw`, its accumulators, to the convolution's sums.
    sums: Callable[[Convolution], Formula]
    # Integer sums as int16, two to a register, or as floats, if it has a short way to those.
    sums_in_pairs: Callable[[Convolution], Formula | None] = lambda _: None
    sums_as_floats: Callable[[Convolution], Formula | None] = lambda _: None
    # From `raw` straight to a threshold's bits, if it can skip the sums.
    threshold: Callable[[Convolution, Threshold], Formula] | None = None
    # No float sum is larger in magnitude.
    bound: Callable[[Convolution], float] = lambda _: math.inf
    # If set, a step before it copies its source into a `Haloed` buffer of this format.
    staged_as: Format | None = None
    # Whether it reads one of the caller's arrays where it lies, with no such copy.
    reads_in_place: Callable[[Convolution], bool] = lambda _: False
    reads_image_words: bool = False  # see `ImageWords`
    shares_columns: bool = False  # of an overlapping pool: see `SharingColumns` in tiles.cuh
    macs_per_cycle: int  # roughly, on one multiprocessor


_binary = partial(
    CudaKernel,
    weights=BINARY,
    header="binary",
    describe=binary.describe,
    sums_once=True,
    leaves_large_pools=True,  # or one thread would visit every tap of a global pool
)
_binary_on_pixels = partial(
    _binary,
    input=UINT8,
    takes_pixels=True,
    sums=binary.pixel_sums,
    threshold=binary.raw_threshold,
    bound=binary.pixel_bound,
    macs_per_cycle=2000,
)
_int8 = partial(CudaKernel, UINT8, INT8, sums=float_int8.int8_sums, macs_per_cycle=2000)
_float = partial(CudaKernel, FLOAT32, FLOAT32, takes_pixels=True, macs_per_cycle=300)

KERNELS = (
    _binary(
        input=BINARY,
        accepts=binary.has_whole_groups,
        encode=lambda conv: conv.weights.tap_bytes(),
        sums=binary.binary_sums,
        sums_in_pairs=binary.binary_sums_in_pairs,
        sums_as_floats=binary.binary_sums_as_floats,
        threshold=binary.raw_threshold,
        narrows_sums=True,
        macs_per_cycle=12_000,
    ),
    _binary_on_pixels(accepts=ImageWords.can_serve, reads_image_words=True),
    _binary_on_pixels(accepts=lambda conv: conv.is_plain, staged_as=UINT8),
    _binary(
        input=FLOAT32,
        accepts=lambda conv: conv.is_plain,
        staged_as=FLOAT32,
        reads_in_place=binary.splits_in_registers,
        encode=binary.as_bfloat16,
        sums=lambda _: Formula("float_sums(raw)"),
        macs_per_cycle=300,
    ),
    _int8(accepts=depthwise.accepts, header="depthwise", describe=depthwise.describe),
    _int8(header="float_int8", describe=float_int8.describe),
    _float(
        accepts=depthwise.accepts,
        header="depthwise",
        describe=depthwise.describe,
        sums=depthwise.float_sums,
        takes_in_pool=depthwise.takes_in_pool,
    ),
    _float(
        accepts=float_int8.can_read_whole_pixels,
        header="float_int8",
        staged_as=UINT8,
        encode=float_int8.scaled_pixel_filters,
        describe=float_int8.describe,
        sums=float_int8.pixel_sums,
        recomputes=lambda _: True,
        shares_columns=True,
    ),
    _float(
        header="float_int8",
        encode=float_int8.scaled_filters,
        describe=float_int8.describe,
        sums=float_int8.float_sums,
    ),
)


def kernels_for(target: Target, as_bytes: Container[str] = ()) -> tuple[CudaKernel, ...]:
    """The table, behind a row for few bits. That row leaves alone the tensors in `as_bytes`."""

    def accepts(conv: Convolution) -> bool:
        is_free = conv.is_few_bit and conv.source not in as_bytes
        return is_free and not few_bits.why_unfit(conv, target)

    on_planes = _binary(
        input=UINT8,
        weights=INT8,
        is_few_bit=True,
        accepts=accepts,
        encode=few_bits.weight_planes,
        sums=float_int8.int8_sums,
        sums_as_floats=few_bits.sums_as_floats,
        macs_per_cycle=4000,
    )
    if target.fp16:  # which is as narrow as the sums
        return on_planes, *(replace(row, narrows_sums=False) for row in KERNELS)
    return on_planes, *KERNELS


def kernel_of(conv: Convolution) -> CudaKernel:
    assert isinstance(conv.kernel, CudaKernel), "the plan was not made with this table"
    return conv.kernel
