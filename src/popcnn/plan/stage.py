"""The unit that a back end compiles: convolution -> epilogue -> optional pool -> stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from popcnn.graph.graph import Node
from popcnn.graph.operations import Pool, Threshold
from popcnn.graph.tensor import UINT8, TensorType
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.parts import Part


@dataclass(frozen=True)
class Store:
    """Writes a value to memory: to the caller's array number `output`, or for later stages.

    With a `part`, the tensor `name` is filled by several stores, or is not of the value's shape.
    """

    name: str
    output: int | None = None
    part: Part | None = None

    @property
    def value(self) -> str:
        return self.part.value if self.part else self.name


@dataclass(frozen=True, eq=False)
class Stage:
    """One pass over a map of `domain`'s shape.

    The epilogue's nodes are element-wise and in order. An operand is the sums, an earlier
    node's result, or else a tensor in memory. Pools read such operands too, and their results are
    only stored, or go through `after_pools`. All pools share one window; where unpooled values are
    stored as well, its positions cover every pixel exactly once. A loaded tensor of one pixel
    serves all pixels.

    A `standalone` node reads its operand from memory in an order of its own: a
    rearrangement or a softmax, say. Its stage has nothing else but stores.
    """

    domain: TensorType
    conv: Convolution | None = None
    epilogue: tuple[Node, ...] = ()
    pools: tuple[Node, ...] = ()
    stores: tuple[Store, ...] = ()
    standalone: Node | None = None
    after_pools: tuple[Node, ...] = ()  # element-wise, on one pool's result or an earlier one's

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (
            (self.standalone,) if self.standalone else self.epilogue + self.pools + self.after_pools
        )

    @cached_property
    def values(self) -> tuple[str, ...]:
        """Every value that this stage computes."""
        sums = (self.conv.name,) if self.conv else ()
        return (*sums, *(node.name for node in self.nodes))

    @property
    def pooled_values(self) -> set[str]:
        return {node.name for node in self.pools + self.after_pools}

    @cached_property
    def loads(self) -> tuple[str, ...]:
        """The tensors that its nodes read from memory."""
        operands = (name for node in self.nodes for name in node.operands)
        return tuple(dict.fromkeys(name for name in operands if name not in self.values))

    @property
    def reads(self) -> tuple[str, ...]:
        return (*([self.conv.source] if self.conv else []), *self.loads)

    @property
    def pool(self) -> Window | None:
        operation = self.pools[0].operation if self.pools else None
        return operation.window if isinstance(operation, Pool) else None

    @property
    def pooled_extent(self) -> tuple[int, int]:
        return self.pool.output_extent(self.domain.extent) if self.pool else self.domain.extent

    @property
    def direct_threshold(self) -> Node | None:
        """The threshold that alone uses the sums, so that they need never be formed."""
        if self.conv is None or any(store.value == self.conv.name for store in self.stores):
            return None
        users = [n for n in self.nodes if self.conv.name in n.operands]
        return users[0] if len(users) == 1 and isinstance(users[0].operation, Threshold) else None

    @property
    def macs(self) -> int:
        return self.domain.size * self.conv.fan_in if self.conv else 0


@dataclass(frozen=True, eq=False)
class Plan:
    """Stages in order. The caller's arrays are dense NCHW or NC, but pixels are NHWC."""

    inputs: tuple[str, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, TensorType]

    def is_pixels(self, name: str) -> bool:
        return name in self.inputs and self.types[name].format == UINT8

    def convs_of(self, name: str) -> list[Convolution]:
        """The convolutions that read a tensor."""
        return [s.conv for s in self.stages if s.conv and s.conv.source == name]
