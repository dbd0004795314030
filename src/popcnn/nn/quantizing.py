"""From a float network to a low-bit one that is ready to train."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from popcnn.errors import InputError, ModelError
from popcnn.nn.binarizing import Module, is_weighted, layers_to_convert
from popcnn.nn.layers import QuantConv2d, QuantLinear
from popcnn.nn.quantizers import BIT_WIDTHS, BitWidth, KernelQuantizer, QuantIdentity


class Bits(NamedTuple):
    """The widths of a layer's weights and of its input."""

    weights: BitWidth
    activations: BitWidth

    @classmethod
    def of(cls, given: BitsLike) -> Bits:
        """From a pair, from one width for both, or from text such as "1,3" or "ternary,4"."""
        words = given if isinstance(given, tuple | list) else re.findall(r"[^,\s]+", str(given))
        by_name = {str(width): width for width in BIT_WIDTHS}
        names = [str(word).lower() for word in words]
        if len(names) not in (1, 2) or not by_name.keys() >= set(names):
            raise InputError(
                f"bits are one width, or the weights' and the activations', such as 8 or "
                f"ternary,4. Each is 1, 2, 3, 4, 8 or ternary. Found {given!r}"
            )
        return cls(by_name[names[0]], by_name[names[-1]])

    def __str__(self) -> str:
        return f"{self.weights},{self.activations}"


BitsLike = int | str | tuple[BitWidth, BitWidth]


def quantized(
    module: Module,
    bits: BitsLike | Mapping[str, BitsLike],
    example: Tensor,
    keep: Iterable[str] | None = None,
) -> Module:
    """A copy whose `Conv2d` and `Linear` layers are `QuantConv2d` and `QuantLinear`. Train it next.

    `bits` is a width, a pair for the weights and the input, or a dict of those by layer name. The
    layers and blocks named in `keep` stay float; by default, the first and the last such layer, and
    depthwise convolutions, or those that a dict leaves out. The steps are fitted to the weights
    and to `example`, a batch of real inputs. A layer's input is unsigned if it is never negative.
    """
    low_bit = copy.deepcopy(module)
    if isinstance(bits, Mapping):
        layers = layers_to_convert(low_bit, keep or [])
        if unknown := [x for x in bits if x not in layers or not is_weighted(layers[x])]:
            raise ModelError(f"bits names {unknown}, which are not Conv2d or Linear layers")
        widths = {layers[name]: Bits.of(pair) for name, pair in bits.items()}
    else:
        layers = layers_to_convert(low_bit, keep)
        widths = dict.fromkeys(filter(is_weighted, layers.values()), Bits.of(bits))
    _convert(low_bit, widths, example)
    return low_bit


def _convert(module: nn.Module, widths: dict[nn.Module, Bits], example: Tensor) -> None:
    """In the order of a call, in the module's own mode. Its buffers stay as they are."""
    # Layers that read one tensor at one width share a quantizer, so the engine stores it once.
    shared: dict[tuple[Tensor, BitWidth, bool], QuantIdentity] = {}
    seen: dict[nn.Module, tuple[Tensor, bool]] = {}

    def add_quantizers(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x, bits = inputs[0], widths[layer]
        signed = bool(x.min() < 0)
        if layer in seen:  # its one quantizer must suit all its calls
            earlier, was_signed = seen[layer]
            x, signed = torch.cat([earlier.flatten(), x.flatten()]), signed or was_signed
        seen[layer] = x, signed
        if (key := (x, bits.activations, signed)) not in shared:
            shared[key] = QuantIdentity(bits.activations, signed=signed).to(x.device)
            shared[key].fit(x)
        weight = layer.get_parameter("weight")
        kernel_quantizer = KernelQuantizer(bits.weights, len(weight)).to(weight.device)
        kernel_quantizer.fit(weight)
        layer.add_module("kernel_quantizer", kernel_quantizer.train(layer.training))
        layer.add_module("input_quantizer", shared[key].train(layer.training))

    hooks = [layer.register_forward_pre_hook(add_quantizers) for layer in widths]
    with torch.no_grad():
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        torch.func.functional_call(module, buffers, example)
    for layer, hook in zip(widths, hooks, strict=True):
        hook.remove()
        if hasattr(layer, "input_quantizer"):  # else no call reaches it
            layer.__class__ = QuantConv2d if isinstance(layer, nn.Conv2d) else QuantLinear
