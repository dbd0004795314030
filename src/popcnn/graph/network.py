"""Everything that a model file holds."""

from __future__ import annotations

from dataclasses import dataclass, field

from popcnn.errors import ModelError
from popcnn.graph.graph import Graph
from popcnn.graph.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    pixel_graph: Graph | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        pixel_graph = self.preprocessing.prepend_to(self.graph) if self.preprocessing else None
        object.__setattr__(self, "pixel_graph", pixel_graph)
        require_one_label_a_class(self.labels, self.graph.types[self.graph.outputs[0]].channels)


def require_one_label_a_class(labels: tuple[str, ...] | None, classes: int) -> None:
    if labels is not None and len(labels) != classes:
        raise ModelError(f"there are {len(labels)} labels for {classes} classes. Give one a class")
