"""Every operation, with its shape rule (`infer`) and its meaning in NumPy (`evaluate`).

Arrays are NCHW or NC, of their kind's `dtype`. Class and field names are part of the model file.
"""

from __future__ import annotations

import inspect

from popcnn.graph.operations.activations import Clip, Curve, Leaky
from popcnn.graph.operations.arithmetic import Combine, Select, WithConstant
from popcnn.graph.operations.axes import Resample, TopK
from popcnn.graph.operations.base import Operation
from popcnn.graph.operations.elementwise import (
    Add,
    Affine,
    AsFloat,
    Multiply,
    Normalize,
    Quantize,
    Threshold,
    Truncate,
)
from popcnn.graph.operations.glue import Concatenate, Rearrange, Slice, Upsample
from popcnn.graph.operations.heads import DecodeBoxes, Softmax
from popcnn.graph.operations.pools import IntegerMean, MaxPool, MeanPool, Pool
from popcnn.graph.operations.products import ByteProduct, Conv, Dense, FloatProduct
from popcnn.graph.operations.rescaling import Rescale

__all__ = [
    "OPERATIONS",
    "Add",
    "Affine",
    "AsFloat",
    "ByteProduct",
    "Clip",
    "Combine",
    "Concatenate",
    "Conv",
    "Curve",
    "DecodeBoxes",
    "Dense",
    "FloatProduct",
    "IntegerMean",
    "Leaky",
    "MaxPool",
    "MeanPool",
    "Multiply",
    "Normalize",
    "Operation",
    "Pool",
    "Quantize",
    "Rearrange",
    "Resample",
    "Rescale",
    "Select",
    "Slice",
    "Softmax",
    "Threshold",
    "TopK",
    "Truncate",
    "Upsample",
    "WithConstant",
]

OPERATIONS: tuple[type[Operation], ...] = tuple(
    kind
    for kind in (*Operation.__subclasses__(), *Pool.__subclasses__())
    if not inspect.isabstract(kind)
)
