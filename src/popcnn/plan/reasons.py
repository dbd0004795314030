"""Why a stage is not binary, or has no product, for the summary."""

from __future__ import annotations

from popcnn.graph import operations as ops
from popcnn.graph.tensor import Kind
from popcnn.plan.products import MAX_PIXEL_FAN_IN, NumberProduct, Product
from popcnn.plan.stage import Plan, Stage

# After these, signs are still two values a channel, and a bare sign three.
_KEEP_LEVELS = (ops.Affine, ops.AsFloat, ops.MaxPool, ops.Quantize, ops.Rearrange, ops.Resample)


def stage_note(plan: Plan, stage: Stage) -> str:
    if stage.product:
        reason = _why_not_binary(plan, stage.product)
        return reason and f"not binary: {reason}"
    reads_inputs = set(stage.loads) <= set(plan.inputs)
    return "" if stage.routine or reads_inputs else "not fused with a product"


def _why_not_binary(plan: Plan, product: Product) -> str:
    if product.precision is Kind.BITS:
        return ""
    if product.precision is Kind.PIXELS:
        return "it reads pixels, and sums them as integers"
    origin, source = _origin(plan, product.source)
    reads_signs = isinstance(origin, ops.Threshold)
    if isinstance(product, NumberProduct):
        if not product.from_signs:
            return "its weights are not +-1 times one scale a filter" if reads_signs else ""
        if reads_signs or product.precision is Kind.FLOAT:
            return "the +-1 kernels lack this dilation, or groups of this size"
        if isinstance(origin, ops.Activation) and origin.function == "sign":
            return "the Sign before it can give 0. Load the model with zero_sign=+1 or -1"
        return "its input has more than two levels"
    if reads_signs:
        return "its signs differ in size by channel, or are padded with other than 0, +1 or -1"
    if origin and source is Kind.PIXELS:
        return (
            "it reads pixels, as floats, since integer sums need one positive "
            f"scale for all channels and at most {MAX_PIXEL_FAN_IN:,} terms"
        )
    return "no sign comes before it"


def _origin(plan: Plan, name: str) -> tuple[ops.Operation | None, Kind | None]:
    """The step that decides how many values a tensor has, and the kind of its operand."""
    nodes = {node.name: node for stage in plan.stages for node in stage.nodes}
    parts = {store.name: store.value for stage in plan.stages for store in stage.stores}
    while node := nodes.get(parts.get(name, name)):
        name = node.operands[0]
        if not isinstance(node.operation, _KEEP_LEVELS):
            return node.operation, plan.types[name].kind
    return None, None
