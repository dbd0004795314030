"""Training with integers alone: the same seed gives the same weights on every machine.

`Trainer` takes its steps in one of two ways: by `reference`, the formulas in NumPy; or by
`compiled`, which runs what `lowering/` and `program/` make of the same formulas on `cpu/` or
`cuda/`. docs/integer-kernels.md describes that compiler.
"""

from popcnn.integer.layers import Layer
from popcnn.integer.network import Network, build
from popcnn.integer.recipe import Recipe
from popcnn.integer.trainer import Trainer

__all__ = ["Layer", "Network", "Recipe", "Trainer", "build"]
