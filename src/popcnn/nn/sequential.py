"""`to_model`: from a `Sequential` of binary layers to a `Model`, without PyTorch's exporter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from popcnn.errors import ModelError
from popcnn.graph.builder import Tensor
from popcnn.graph.tensor import Array
from popcnn.nn.layers import BinaryConv2d, BinaryLinear, Sign, filter_scales, padding_of
from popcnn.runtime.model import Builder, Model

_NO_EFFECT = (nn.Identity, nn.Dropout, nn.Dropout2d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_SUPPORTED = (BinaryConv2d, BinaryLinear, Sign, *_NORMS, nn.MaxPool2d, nn.Flatten, *_NO_EFFECT)


def to_model(module: nn.Sequential, input_shape: Sequence[int]) -> Model:
    """What `module` computes in eval mode, on inputs of shape (C, H, W) or (C,).

    Its layers keep their names.
    """
    layers = list(_leaves(module))
    # Exact types, since a subclass may compute anything.
    if unknown := [f"{n!r} ({type(m).__name__})" for n, m in layers if type(m) not in _SUPPORTED]:
        raise ModelError(
            f"cannot convert {', '.join(unknown)}. to_model takes a Sequential of "
            f"{', '.join(layer.__name__ for layer in _SUPPORTED)}. "
            f"popcnn.from_torch takes any module"
        )
    builder = Builder()
    x = builder.input(input_shape)
    flattened = False  # a dense layer takes a map as it is, so a Flatten adds no layer
    for name, layer in layers:
        if isinstance(layer, nn.Flatten):
            _require(name, (layer.start_dim, layer.end_dim) == (1, -1), "flatten all but the batch")
            flattened = len(x.shape) == 3
        elif isinstance(layer, BinaryLinear):
            _require(name, flattened or len(x.shape) == 1, "follow a Flatten")
            x, flattened = _binary_layer(builder, name, layer, x), False
        elif isinstance(layer, Sign):
            x = builder.sign(x, name=name)
        elif not isinstance(layer, _NO_EFFECT):
            _require(name, not flattened, "come before the Flatten")
            x = _spatial(builder, name, layer, x)
    if flattened:
        raise ModelError("a Flatten must lead to a BinaryLinear")
    return builder.build(x)


def _leaves(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The layers of nested `Sequential`s. One that is used twice comes twice."""
    sequentials = set()
    for name, layer in module.named_modules(remove_duplicate=False):
        if name and name.rpartition(".")[0] not in sequentials:
            continue
        if type(layer) is nn.Sequential:
            sequentials.add(name)
        else:
            yield name or "module", layer


def _spatial(builder: Builder, name: str, layer: nn.Module, x: Tensor) -> Tensor:
    if isinstance(layer, BinaryConv2d):
        return _binary_layer(builder, name, layer, x)
    if isinstance(layer, nn.MaxPool2d):
        plain = not np.any(layer.padding) and np.all(np.equal(layer.dilation, 1))
        _require(name, bool(plain), "have no padding and no dilation")
        return builder.max_pool(
            x, layer.kernel_size, stride=layer.stride, ceil_mode=layer.ceil_mode, name=name
        )
    assert isinstance(layer, _NORMS)
    mean, variance = layer.running_mean, layer.running_var
    if mean is None or variance is None:
        raise ModelError(f"layer {name!r} must track running statistics")
    scale = 1 / np.sqrt(_array(variance) + np.float32(layer.eps))
    if layer.weight is not None:
        scale *= _array(layer.weight)
    bias = 0 if layer.bias is None else _array(layer.bias)
    return builder.affine(x, scale, bias - _array(mean) * scale, name=name)


def _binary_layer(
    builder: Builder, name: str, layer: BinaryConv2d | BinaryLinear, x: Tensor
) -> Tensor:
    only_sums = layer.bias is None and not layer.scaled
    sums = name if only_sums else f"{name}.sums"
    if isinstance(layer, BinaryLinear):
        x = builder.binary_dense(x, _array(layer.weight), name=sums)
    else:
        plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
        _require(name, plain, "have one group, no dilation and zero padding")
        left, right, top, bottom = padding_of(layer)
        x = builder.binary_conv(
            x,
            _array(layer.weight),
            stride=layer.stride,
            padding=(top, left, bottom, right),
            pad_value=layer.pad_value,
            name=sums,
        )
    if only_sums:
        return x
    scale = _array(filter_scales(layer.weight)) if layer.scaled else 1
    return builder.affine(x, scale, 0 if layer.bias is None else _array(layer.bias), name=name)


def _array(parameter: torch.Tensor) -> Array:
    return parameter.detach().to("cpu", torch.float32).numpy()


def _require(name: str, holds: bool, what: str) -> None:
    if not holds:
        raise ModelError(f"layer {name!r} must {what}")
