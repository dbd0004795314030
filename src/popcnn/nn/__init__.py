"""Binary layers for PyTorch, and the way from a trained network to a `popcnn.Model`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "popcnn.nn needs PyTorch. Install popcnn with its train extra, or pip install torch",
        name=error.name,
    ) from error

from popcnn.nn import zoo
from popcnn.nn.binarizing import binarize
from popcnn.nn.conversion import to_model
from popcnn.nn.layers import BinaryConv2d, BinaryLinear, RPReLU, RSign, Sign, clip_weights

__all__ = [
    "BinaryConv2d",
    "BinaryLinear",
    "RPReLU",
    "RSign",
    "Sign",
    "binarize",
    "clip_weights",
    "to_model",
    "zoo",
]
