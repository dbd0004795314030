"""Why a stage is not binary, or has no product, for the summary."""

from __future__ import annotations

from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.plan.convolutions import MAX_PIXEL_FAN_IN, Convolution
from popcnn.plan.stage import Plan, Stage

# After these, signs are still two values a channel, and a bare sign three.
_KEEP_LEVELS = (ops.Affine, ops.AsFloat, ops.MaxPool, ops.Quantize, ops.Rearrange, ops.Resample)


def stage_note(plan: Plan, stage: Stage) -> str:
    if stage.conv:
        reason = _why_not_binary(plan, stage.conv)
        return reason and f"not binary: {reason}"
    reads_inputs = set(stage.loads) <= set(plan.inputs)
    return "" if stage.routine or reads_inputs else "not fused with a product"


def _why_not_binary(plan: Plan, conv: Convolution) -> str:
    kernel = conv.kernel
    if kernel.input == BINARY:
        return ""
    if kernel.input == UINT8 and conv.normalize:
        return "it reads pixels, and sums them as integers"
    origin, from_pixels = _origin(plan, conv.source)
    reads_signs = isinstance(origin, ops.Threshold)
    if conv.weights.format != BINARY:
        return "its weights are not +-1 times one scale a filter" if reads_signs else ""
    if kernel.weights != BINARY:
        if reads_signs or kernel.input == FLOAT32:
            return "the +-1 kernels lack this dilation, or groups of this size"
        if isinstance(origin, ops.Activation) and origin.function == "sign":
            return "the Sign before it can give 0. Load the model with zero_sign=+1 or -1"
        return "its input has more than two levels"
    if reads_signs:
        return "its signs differ in size by channel, or are padded with other than 0, +1 or -1"
    if from_pixels:
        return (
            "it reads pixels, as floats, since integer sums need one positive "
            f"scale for all channels and at most {MAX_PIXEL_FAN_IN:,} terms"
        )
    return "no sign comes before it"


def _origin(plan: Plan, name: str) -> tuple[ops.Operation | None, bool]:
    """The step that decides how many values a tensor has, and whether it reads pixels."""
    nodes = {node.name: node for stage in plan.stages for node in stage.nodes}
    parts = {store.name: store.value for stage in plan.stages for store in stage.stores}
    while node := nodes.get(parts.get(name, name)):
        name = node.operands[0]
        if not isinstance(node.operation, _KEEP_LEVELS):
            return node.operation, plan.is_pixels(name)
    return None, False
