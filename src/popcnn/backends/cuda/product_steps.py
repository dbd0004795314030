"""Describes a stage's product to the kernel templates, and packs its filters."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from popcnn.backends.cuda import filters, number_filters
from popcnn.backends.cuda.constants import Constants, band_of, padded_channels
from popcnn.backends.cuda.layouts import Gathered, c_type, instantiate
from popcnn.backends.cuda.number_filters import Rescaling
from popcnn.backends.cuda.placement import Place
from popcnn.backends.cuda.spelling import slides
from popcnn.backends.cuda.work import DepthwiseWork, NumberWork, SignWork, Work
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Kind
from popcnn.graph.window import Window
from popcnn.plan.products import NumberProduct, Product, SignProduct

# A thread holds a column of a depthwise window in registers.
MAX_DEPTHWISE_SIZE = 13


@dataclass(frozen=True)
class ProductStep:
    cuda_type: str
    work: Work
    rescaling: Rescaling | None = None


def describe_product(
    product: Product, source: Place, work: Work, constants: Constants, halves: bool
) -> ProductStep:
    if isinstance(product, SignProduct):
        return _signs(product, source, work, constants)
    floats = np.dtype(np.float16 if halves else np.float32)
    dtype = floats if product.precision is Kind.FLOAT else product.precision.dtype
    window = instantiate("Sliding", _numbers(product, source, constants), *slides(product.window))
    if product.is_depthwise and max(product.window.size) <= MAX_DEPTHWISE_SIZE:
        offset = constants.add(number_filters.pack_depthwise_filters(product.weights))
        work = DepthwiseWork(
            **asdict(work),
            value_bytes=dtype.itemsize,
            window=product.window,
            pools_its_source=product.source_pool is not None,
        )
        bias = product.bias
        rescaling = None if bias is None else Rescaling(np.ones_like(bias), bias)
        return ProductStep(instantiate("Depthwise", window, offset), work, rescaling)
    how = number_filters.Gathering.choose(product, source.layout)
    return _matrix_product(product, window, how, dtype, work, constants)


def takes_in_pool(product: NumberProduct, pool: Window) -> bool:
    """Whether a product had better take maxima as it reads, since their loads mostly coincide."""
    small = pool.taps <= 4 and product.window.taps <= 9
    return product.is_depthwise and small and pool.stride == (1, 1)


def _signs(product: SignProduct, source: Place, work: Work, constants: Constants) -> ProductStep:
    layout = source.layout
    assert isinstance(layout, Gathered)
    cuda_type = instantiate(
        "::Product",
        f"Operand::{product.precision.name}",
        source,
        *slides(filters.gathered_window(product, layout)),
        filters.tap_words(product, layout),
        work.channels // product.groups,
        filters.load_unit(product, layout),
        constants.add(filters.pack_filters(product, layout)),
        padded_channels(work.channels),
    )
    steps = divide_up(filters.window_words(product, layout), filters.STEP_WORDS)
    band = band_of(work.channels, product.groups)
    return ProductStep(
        cuda_type, SignWork(**asdict(work), operand=product.precision, steps=steps, band=band)
    )


def _numbers(product: NumberProduct, source: Place, constants: Constants) -> str:
    if pool := product.source_pool:
        extent = pool.output_extent(product.source_type.extent)
        return instantiate("MaxPooled", source, *extent, *slides(pool))
    if product.normalize is None or number_filters.reads_whole_pixels(product):
        return str(source)
    tables = map(constants.add, (product.normalize.mean, product.normalize.scale))
    return instantiate("Normalized", source, *tables)


def _matrix_product(
    product: NumberProduct,
    window: str,
    how: number_filters.Gathering,
    dtype: np.dtype[Any],
    work: Work,
    constants: Constants,
) -> ProductStep:
    weights, biases, rescaling, stored = product.weights, product.bias, None, dtype
    if number_filters.reads_whole_pixels(product):
        (weights, biases), stored = number_filters.filters_for_pixels(product), Kind.PIXELS.dtype
    if biases is not None:
        rescaling = Rescaling(number_filters.filter_unscales(weights), biases)
        weights = weights / rescaling.scales[:, None, None, None]
    cuda_type = instantiate(
        "NumberProduct",
        *(c_type(stored), dtype.itemsize),
        window,
        int(any(product.window.pad_before + product.window.pad_after)),
        *(how.unit, how.span, how.band),
        *(work.channels // product.groups, weights.shape[3]),
        constants.add(number_filters.pack_number_filters(weights, product.groups, how, dtype)),
        padded_channels(work.channels),
    )
    work = NumberWork(
        **asdict(work),
        value_bytes=stored.itemsize,
        slices=dtype.itemsize,
        steps=how.steps,
        unit=how.unit,
        band=how.band,
        useful_share=weights.shape[3] / (how.span * how.unit) if product.groups > 1 else 1,
    )
    return ProductStep(cuda_type, work, rescaling)
