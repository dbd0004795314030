"""Describes a stage's product to the kernel templates, and packs its filters."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from popcnn.backends.cuda import filters, number_filters
from popcnn.backends.cuda.constants import Constants, band_of, padded_channels
from popcnn.backends.cuda.layouts import OPERANDS, Gathered, c_type, instantiate
from popcnn.backends.cuda.number_filters import Rescaling
from popcnn.backends.cuda.placement import Place
from popcnn.backends.cuda.spelling import slides
from popcnn.backends.cuda.work import DepthwiseWork, NumberWork, SignWork, Work
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution

# A thread holds a column of a depthwise window in registers.
MAX_DEPTHWISE_SIZE = 13


@dataclass(frozen=True)
class ProductStep:
    cuda_type: str
    work: Work
    rescaling: Rescaling | None = None


def describe_product(
    conv: Convolution, source: Place, work: Work, constants: Constants, halves: bool
) -> ProductStep:
    if conv is not None and conv.kernel.weights == BINARY:
        return _signs(conv, source, work, constants)
    floats = np.dtype(np.float16 if halves else np.float32)
    dtype = floats if conv.kernel.input == FLOAT32 else conv.kernel.input.dtype
    window = instantiate("Sliding", _numbers(conv, source, constants), *slides(conv.window))
    if conv.is_depthwise and max(conv.window.size) <= MAX_DEPTHWISE_SIZE:
        offset = constants.add(number_filters.pack_depthwise_filters(conv.filters))
        work = DepthwiseWork(
            **asdict(work),
            value_bytes=dtype.itemsize,
            window=conv.window,
            pools_its_source=conv.source_pool is not None,
        )
        bias = conv.bias
        rescaling = None if bias is None else Rescaling(np.ones_like(bias), bias)
        return ProductStep(instantiate("Depthwise", window, offset), work, rescaling)
    how = number_filters.Gathering.choose(conv, source.layout)
    return _matrix_product(conv, window, how, dtype, work, constants)


def takes_in_pool(conv: Convolution, pool: Window) -> bool:
    """Whether a product had better take maxima as it reads, since their loads mostly coincide."""
    small = pool.taps <= 4 and conv.window.taps <= 9
    return conv.is_depthwise and small and pool.stride == (1, 1)


def _signs(conv: Convolution, source: Place, work: Work, constants: Constants) -> ProductStep:
    layout = source.layout
    assert isinstance(layout, Gathered)
    cuda_type = instantiate(
        "::Product",
        f"Operand::{OPERANDS[conv.kernel.input]}",
        source,
        *slides(filters.gathered_window(conv, layout)),
        filters.tap_words(conv, layout),
        work.channels // conv.groups,
        filters.load_unit(conv, layout),
        constants.add(filters.pack_filters(conv, layout)),
        padded_channels(work.channels),
    )
    steps = divide_up(filters.window_words(conv, layout), filters.STEP_WORDS)
    band = band_of(work.channels, conv.groups)
    return ProductStep(
        cuda_type, SignWork(**asdict(work), operand=conv.kernel.input, steps=steps, band=band)
    )


def _numbers(conv: Convolution, source: Place, constants: Constants) -> str:
    if pool := conv.source_pool:
        extent = pool.output_extent(conv.source_type.extent)
        return instantiate("MaxPooled", source, *extent, *slides(pool))
    if conv.normalize is None or number_filters.reads_whole_pixels(conv):
        return str(source)
    tables = map(constants.add, (conv.normalize.mean, conv.normalize.scale))
    return instantiate("Normalized", source, *tables)


def _matrix_product(
    conv: Convolution,
    window: str,
    how: number_filters.Gathering,
    dtype: np.dtype[Any],
    work: Work,
    constants: Constants,
) -> ProductStep:
    weights, biases, rescaling, stored = conv.filters, conv.bias, None, dtype
    if number_filters.reads_whole_pixels(conv):
        (weights, biases), stored = number_filters.filters_for_pixels(conv), UINT8.dtype
    if biases is not None:
        rescaling = Rescaling(number_filters.filter_unscales(weights), biases)
        weights = weights / rescaling.scales[:, None, None, None]
    cuda_type = instantiate(
        "NumberProduct",
        *(c_type(stored), dtype.itemsize),
        window,
        int(any(conv.window.pad_before + conv.window.pad_after)),
        *(how.unit, how.span, how.band),
        *(work.channels // conv.groups, weights.shape[3]),
        constants.add(number_filters.pack_number_filters(weights, conv.groups, how, dtype)),
        padded_channels(work.channels),
    )
    work = NumberWork(
        **asdict(work),
        value_bytes=stored.itemsize,
        slices=dtype.itemsize,
        steps=how.steps,
        unit=how.unit,
        band=how.band,
        useful_share=weights.shape[3] / (how.span * how.unit) if conv.groups > 1 else 1,
    )
    return ProductStep(cuda_type, work, rescaling)
