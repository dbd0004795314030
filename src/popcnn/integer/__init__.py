"""Training with integers alone: the same seed gives the same weights on every machine."""

from popcnn.integer.layers import Layer
from popcnn.integer.network import Network
from popcnn.integer.recipe import Recipe
from popcnn.integer.trainer import Trainer
from popcnn.integer.zoo import build

__all__ = ["Layer", "Network", "Recipe", "Trainer", "build"]
