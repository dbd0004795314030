"""The shapes and types that callers see, as ONNX declares them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network


@dataclass(frozen=True)
class Declared:
    """An input or output of shape `(batch * rows, *shape)`."""

    dtype: type[np.generic]
    shape: tuple[int, ...]
    rows: int = 1

    @classmethod
    def of(cls, port: Port, has_batch: bool) -> Declared:
        """A model without a batch gains that axis, as its engine takes it for several calls."""
        dtype = np.dtype(port.dtype).type
        if has_batch and port.shape:
            return cls(dtype, port.shape[1:], port.shape[0])
        return cls(dtype, port.shape)

    @property
    def lengths(self) -> list[int | str]:
        return ["batch" if self.rows == 1 else f"{self.rows}*batch", *self.shape]


def interface_of(network: Network) -> Interface:
    """The source model's, or else the one that the graph implies."""
    return network.interface or Interface.implied_by(network.graph)
