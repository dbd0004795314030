"""Why a layer that looks low-bit runs on a wider kernel, told from the plan alone."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.tensor import BINARY, FEW_BITS, FLOAT32, UINT8
from popcnn.graph.weights import Weights
from popcnn.plan.convolutions import MAX_PIXEL_FAN_IN, Convolution
from popcnn.plan.stage import Plan

# These leave each channel as many values as it had, or fewer.
_KEEP_LEVELS = (
    *(ops.Affine, ops.AsFloat, ops.Clip, ops.Normalize, ops.Quantize),
    *(ops.MaxPool, ops.Rearrange, ops.Resample),
)
_FEW_LEVELS = 2**FEW_BITS
_FILTERS_SEEN = 8
_REPEATS = 4  # of each value in a filter, on average, before it looks quantised


def formats_of(conv: Convolution) -> str:
    return f"{conv.source_type.format.name} x {conv.weights.name}"


def why_wider(plan: Plan, conv: Convolution) -> str:
    """Empty if it runs at its own widths, or if nothing about it is low-bit."""
    if conv.kernel.input == BINARY:
        return ""
    steps = list(_steps_back(plan, conv.source))
    if steps and isinstance(step := steps[0].operation, ops.Affine) and not step.scale.any():
        return "it corrects the border of a layer whose padding is none of its input's levels"
    if reason := _why_not_binary(plan, conv, steps):
        return f"not binary: {reason}"
    if conv.is_few_bit:
        return "" if conv.kernel.is_few_bit else f"{formats_of(conv)} is widened to int8"
    reason = _why_not_few_bit(plan, conv, steps)
    return reason and f"not few-bit: {reason}"


def _why_not_binary(plan: Plan, conv: Convolution, steps: list[Node]) -> str:
    kernel, origin = conv.kernel, steps[-1].operation if steps else None
    if kernel.input == UINT8 and conv.normalize:
        return "it reads pixels, and sums them as integers"
    reads_bits = isinstance(origin, ops.Threshold)
    if conv.weights.format != BINARY:
        is_plain = reads_bits and not (conv.is_few_bit or _uneven_values(conv.weights))
        return "its weights are not +-1 times one scale a filter" if is_plain else ""
    if kernel.weights != BINARY:
        if reads_bits or kernel.input == FLOAT32:
            return "the +-1 kernels lack this dilation, or groups of this size"
        if isinstance(origin, ops.Activation) and origin.function == "sign":
            return "the Sign before it can give 0. Load the model with zero_sign=+1 or -1"
        return "" if conv.is_few_bit else "its input has more than two levels"
    if conv.source_type.format.is_unsigned:
        return ""
    if reads_bits:
        return "its signs differ in size by channel, or are padded with other than 0, +1 or -1"
    if steps and plan.is_pixels(steps[-1].operands[0]):
        return (
            "it reads pixels, as floats, since integer sums need one positive "
            f"scale for all channels and at most {MAX_PIXEL_FAN_IN:,} terms"
        )
    return "no sign comes before it"


def _why_not_few_bit(plan: Plan, conv: Convolution, steps: list[Node]) -> str:
    weights, source = conv.weights, conv.source_type.format
    if count := _uneven_values(weights):
        return f"its weights have {count} values a filter, but they are unevenly spaced"
    if weights.format != FLOAT32 and source.is_unsigned:
        if source.is_few_bit:
            return f"its weights need {weights.format.bits} bits"
        return f"its input has {source.bits} bits" if weights.format.is_few_bit else ""
    is_quantized = any(_quantizes(node.operation) for node in steps)
    if weights.format == FLOAT32 and not weights.code:
        formats = (plan.types[node.name].format for node in steps)
        is_few_bit = any(x.is_unsigned and x.is_few_bit for x in formats)
        return "its weights are not quantised" if is_few_bit else ""
    levels = f"its weights have {(weights.code or weights.format).count} levels"
    if weights.code and len(weights.code.steps) > weights.shape[0]:
        return f"{levels}, but a scale for each block of input channels"
    if not is_quantized:
        return f"{levels}, but its input is not quantised to evenly spaced ones"
    return (
        f"{levels}, but its input has over 256, or steps that differ by channel, or it has too "
        f"few channels to repay a correction for its padding or its weights' centres"
    )


def _quantizes(operation: ops.Operation) -> bool:
    rounds = isinstance(operation, ops.Activation) and operation.function in ("round", "sign")
    return rounds or isinstance(operation, ops.Threshold | ops.Quantize)


def _uneven_values(weights: Weights) -> int:
    """How many values a filter has, if they are few and yet take many bits. Otherwise 0."""
    format = weights.code or weights.format
    if format != FLOAT32 and format.count <= _FEW_LEVELS:
        return 0
    values = max(map(np.unique, weights.values()[:_FILTERS_SEEN]), key=len).astype(np.float64)
    if not 2 < len(values) <= min(_FEW_LEVELS, weights.fan_in // _REPEATS):
        return 0
    gaps = np.diff(values)
    return 0 if np.allclose(gaps, gaps[0], 1e-3, 0) else len(values)


def _steps_back(plan: Plan, name: str) -> Iterator[Node]:
    """From a tensor back to the step that decides how many values it has."""
    nodes = {node.name: node for stage in plan.stages for node in stage.nodes}
    parts = {store.name: store.value for stage in plan.stages for store in stage.stores}
    while node := nodes.get(parts.get(name, name)):
        yield node
        if not isinstance(node.operation, _KEEP_LEVELS):
            return
        name = node.operands[0]
