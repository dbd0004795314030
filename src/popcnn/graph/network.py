"""Everything that a model file holds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from popcnn.errors import ModelError
from popcnn.graph.channels_last import with_channels_first
from popcnn.graph.demands import require_bearable
from popcnn.graph.graph import Graph, Node
from popcnn.graph.interface import Interface
from popcnn.graph.operations.heads import BOX_FIELDS, DecodeBoxes
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import LARGEST_FLOAT


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    interface: Interface | None = None  # none if the graph says it all
    # A detector's suppression takes (d² / c²) to this power off each overlap. None: plain IoU.
    distance_power: float | None = None
    pixel_graph: Graph | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_bearable(self.graph)
        pixel_graph = self.preprocessing.prepend_to(self.graph) if self.preprocessing else None
        object.__setattr__(self, "pixel_graph", pixel_graph)
        if self.interface:
            self.interface.require_suits(self.graph)
        require_one_label_a_class(self.labels, self.classes)
        if (power := self.distance_power) is not None and not abs(power) <= LARGEST_FLOAT:
            raise ModelError(f"the power of the distance must be finite in float32, not {power}")

    def with_preprocessing(self, preprocessing: Preprocessing) -> Network:
        """Images become (C, H, W), so a network that takes (H, W, C) is turned to suit."""
        if (graph := with_channels_first(self.graph)) is None:
            return replace(self, preprocessing=preprocessing)
        if interface := self.interface:
            (port,), (source,) = interface.inputs, graph.inputs.values()
            interface = replace(interface, inputs=(replace(port, shape=(1, *source.shape)),))
        return replace(self, graph=graph, preprocessing=preprocessing, interface=interface)

    @property
    def heads(self) -> tuple[Node, ...]:
        """The outputs that are boxes. A detector has at least one."""
        outputs = (self.graph.producers[name] for name in dict.fromkeys(self.graph.outputs))
        return tuple(node for node in outputs if isinstance(node.operation, DecodeBoxes))

    @property
    def classes(self) -> int:
        types = self.graph.types
        if self.heads:
            return max(types[head.name].shape[-1] for head in self.heads) - BOX_FIELDS
        return types[self.graph.outputs[0]].channels


def require_one_label_a_class(labels: tuple[str, ...] | None, classes: int) -> None:
    if labels is not None and len(labels) != classes:
        raise ModelError(f"there are {len(labels)} labels for {classes} classes. Give one a class")
