"""Float operators of other domains: ONNX Runtime's fused ones, and QONNX's with channels last."""

from __future__ import annotations

from popcnn.errors import ModelError
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.arithmetic import activate
from popcnn.formats.onnx.variables import Value

_RUNTIME = ("com.microsoft",)
_PARAMETERS = ("alpha", "beta", "gamma")


@operator("FusedConv", domains=_RUNTIME)
def _fused_convolution(call: Call) -> Value:
    """A fourth input is added before the activation."""
    y = apply("Conv", *call.inputs[:3], **call.attributes)
    y = y if call.optional(3) is None else apply("Add", y, call.value(3))
    name, values = call.attribute("activation", "Identity"), call.attribute("activation_params", [])
    if name == "Clip":
        return apply("Clip", y, *values)
    return activate(name, y, **dict(zip(_PARAMETERS, values, strict=False)))


@operator("FusedGemm", domains=_RUNTIME)
def _fused_gemm(call: Call) -> Value:
    found = {key: call.attribute(f"activation_{key}", None) for key in _PARAMETERS}
    settings = {key: value for key, value in found.items() if value is not None}
    y = apply("Gemm", *call.inputs, **call.attributes)
    return activate(call.attribute("activation", "Identity"), y, **settings)


@operator("FusedMatMul", domains=_RUNTIME)
def _fused_matrix_product(call: Call) -> Value:
    sides = []
    for x, side in zip(call.values(2), "AB", strict=True):
        order = list(range(x.ndim))
        if call.attribute(f"transBatch{side}", 0):  # the rows are stored first
            order = [*order[1:-1], 0, order[-1]]
        if call.attribute(f"trans{side}", 0):
            order[-2:] = order[-2:][::-1]
        sides.append(x.transpose(order))
    y, alpha = apply("MatMul", *sides), call.attribute("alpha", 1)
    return y if alpha == 1 else apply("Mul", y, alpha)


@operator("QuickGelu", domains=_RUNTIME)
def _swish(call: Call) -> Value:
    return apply("Swish", call.value(0), alpha=call.attribute("alpha", 1.702))


@operator("Gelu", "BiasGelu", "FastGelu", domains=_RUNTIME)
def _gelu(call: Call) -> Value:
    x = apply("Sum", *(x for x in call.inputs if x is not None))
    return apply("Gelu", x, approximate="tanh" if call.op_type == "FastGelu" else "none")


@operator("Conv", "MaxPool", "BatchNormalization", domains=["qonnx.custom_op.channels_last"])
def _channels_last(call: Call) -> Value:
    """A convolution's filters have their channels last too."""
    rank, turned = call.value(0).ndim, 2 if call.op_type == "Conv" else 1
    if rank < 2:
        raise ModelError(f"it needs a batch and channels, not the shape {call.value(0).shape}")
    inputs = [call.value(at).transpose((0, rank - 1, *range(1, rank - 1))) for at in range(turned)]
    y = apply(call.op_type, *inputs, *call.inputs[turned:], **call.attributes)
    return y.transpose((0, *range(2, rank), 1))
