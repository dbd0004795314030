"""Every operation, with its shape rule (`infer`) and its meaning in NumPy (`evaluate`).

Arrays are NCHW or NC, of their format's `dtype`. Class and field names are part of the model file.
"""

from __future__ import annotations

import inspect

from popcnn.graph.operations.base import Operation
from popcnn.graph.operations.convolution import Conv, is_conv
from popcnn.graph.operations.elementwise import (
    Activation,
    Affine,
    Clip,
    Combine,
    Elementwise,
    Leaky,
    MultiThreshold,
    Normalize,
    Select,
    WithConstant,
)
from popcnn.graph.operations.heads import DecodeBoxes, Softmax
from popcnn.graph.operations.indexing import Gather, Scatter, Suppress
from popcnn.graph.operations.integers import Add, AsFloat, Quantize, Rescale, Threshold, Truncate
from popcnn.graph.operations.movement import Concatenate, Rearrange, Resample, Slice, TopK, Upsample
from popcnn.graph.operations.pools import IntegerMean, MaxPool, MeanPool, Pool

__all__ = [
    "OPERATIONS",
    "Activation",
    "Add",
    "Affine",
    "AsFloat",
    "Clip",
    "Combine",
    "Concatenate",
    "Conv",
    "DecodeBoxes",
    "Elementwise",
    "Gather",
    "IntegerMean",
    "Leaky",
    "MaxPool",
    "MeanPool",
    "MultiThreshold",
    "Normalize",
    "Operation",
    "Pool",
    "Quantize",
    "Rearrange",
    "Resample",
    "Rescale",
    "Scatter",
    "Select",
    "Slice",
    "Softmax",
    "Suppress",
    "Threshold",
    "TopK",
    "Truncate",
    "Upsample",
    "WithConstant",
    "is_conv",
]

OPERATIONS: tuple[type[Operation], ...] = tuple(
    kind
    for family in (Operation, Elementwise, Pool)
    for kind in family.__subclasses__()
    if not inspect.isabstract(kind)
)


# These only move or pick values, so quantising before one gives the same as quantising after it.
DATA_MOVEMENT = (MaxPool, Concatenate, Slice, Upsample, Rearrange)
