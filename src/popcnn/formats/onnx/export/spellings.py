"""For each operation, the function that writes it as ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable

from popcnn.formats.onnx.export import elementwise, heads, integers, movement, products
from popcnn.formats.onnx.export.writer import Value
from popcnn.graph import operations as ops

# Each takes the writer, the operation and its operands.
SPELLINGS: dict[type[ops.Operation], Callable[..., Value]] = {
    ops.Add: elementwise.add,
    ops.Affine: elementwise.affine,
    ops.AsFloat: elementwise.as_float,
    ops.Clip: elementwise.clip,
    ops.Combine: elementwise.combine,
    ops.Concatenate: movement.concatenate,
    ops.Conv: products.conv,
    ops.Activation: elementwise.activation,
    ops.DecodeBoxes: heads.decode_boxes,
    ops.IntegerMean: integers.integer_mean,
    ops.Leaky: elementwise.leaky,
    ops.MaxPool: products.max_pool,
    ops.MeanPool: products.mean_pool,
    ops.Normalize: elementwise.normalize,
    ops.Quantize: elementwise.quantize,
    ops.Rearrange: movement.rearrange,
    ops.Resample: movement.resample,
    ops.Rescale: integers.rescale,
    ops.Select: elementwise.select,
    ops.Slice: movement.slice_channels,
    ops.Softmax: heads.softmax,
    ops.Threshold: elementwise.threshold,
    ops.TopK: heads.top_k,
    ops.Truncate: elementwise.truncate,
    ops.Upsample: movement.upsample,
    ops.WithConstant: elementwise.with_constant,
}
