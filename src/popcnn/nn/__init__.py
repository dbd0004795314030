"""Low-bit layers for PyTorch, and the way from a trained network to a `popcnn.Model`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    from popcnn.errors import how_to_install

    raise ModuleNotFoundError(
        f"popcnn.nn needs PyTorch. {how_to_install('train')}", name=error.name
    ) from error

from popcnn.nn import zoo
from popcnn.nn.binarizing import binarize
from popcnn.nn.finetuning import FineTuned, finetune
from popcnn.nn.layers import (
    BinaryConv2d,
    BinaryLinear,
    QuantConv2d,
    QuantLinear,
    RPReLU,
    RSign,
    Sign,
    clip_weights,
)
from popcnn.nn.quantizers import KernelQuantizer, QuantIdentity, QuantReLU
from popcnn.nn.quantizing import quantized
from popcnn.nn.sequential import to_model

__all__ = [
    "BinaryConv2d",
    "BinaryLinear",
    "FineTuned",
    "KernelQuantizer",
    "QuantConv2d",
    "QuantIdentity",
    "QuantLinear",
    "QuantReLU",
    "RPReLU",
    "RSign",
    "Sign",
    "binarize",
    "clip_weights",
    "finetune",
    "quantized",
    "to_model",
    "zoo",
]
