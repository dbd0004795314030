"""Everything that a model file holds, and the limits on the memory and work that it asks for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.graph.box_tables import BoxTable
from popcnn.graph.families import Family, Rules, family_of, head_advice, suited_heads
from popcnn.graph.graph import Graph, Node
from popcnn.graph.interface import Interface
from popcnn.graph.operations import Conv, Pool, Resample, Scatter, Suppress, TopK, is_conv
from popcnn.graph.operations.heads import BOX_FIELDS, DecodeBoxes
from popcnn.graph.preprocessing import Preprocessing, with_channels_first
from popcnn.graph.tensor import FLOAT32, LARGEST_FLOAT

_LEAST_FILTERS = 32  # tables are filled up to whole vectors


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    interface: Interface | None = None  # none if the graph says it all
    # A detector's suppression takes (d² / c²) to this power off each overlap. None: plain IoU.
    distance_power: float | None = None
    # Whether later processes are likely to have the same weights, so that caching them pays.
    from_file: bool = False
    family: Family | None = None  # of a detector whose graph does not end in `DecodeBoxes`
    synsets: tuple[str, ...] | None = None  # WordNet's IDs of the classes, such as n01440764
    pixel_graph: Graph | None = field(init=False, repr=False)
    tables: tuple[BoxTable, ...] = field(init=False, repr=False)  # those of its family

    def __post_init__(self) -> None:
        _require_within_limits(self.graph)
        pixel_graph = self.preprocessing.prepend_to(self.graph) if self.preprocessing else None
        object.__setattr__(self, "pixel_graph", pixel_graph)
        if self.interface:
            self.interface.require_suits(self.graph)
        object.__setattr__(self, "tables", self.family.tables(self.graph) if self.family else ())
        try:
            require_one_label_a_class(self.labels, self.classes)
        except ModelError as error:
            if not self.lacks_head:
                raise
            raise ModelError(f"it needs a head before labels. {head_advice(self.graph)}") from error
        require_one_label_a_class(self.synsets, self.classes)
        if (power := self.distance_power) is not None and not abs(power) <= LARGEST_FLOAT:
            raise ModelError(f"the power of the distance must be finite in float32, not {power}")

    @property
    def declared_interface(self) -> Interface:
        return self.interface or Interface.implied_by(self.graph)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Network:
        """Images become (C, H, W), so a network that takes (H, W, C) loses its first transpose."""
        if (graph := with_channels_first(self.graph)) is None:
            return replace(self, preprocessing=preprocessing)
        if interface := self.interface:
            (port,), (source,) = interface.inputs, graph.inputs.values()
            interface = replace(interface, inputs=(replace(port, shape=(1, *source.shape)),))
        return replace(self, graph=graph, preprocessing=preprocessing, interface=interface)

    def with_head(self, head: str) -> Network:
        """It gains its family's preprocessing, unless it has some."""
        if self.decoded_outputs:
            raise ModelError("the model decodes its own boxes, so it takes no head")
        family, network = family_of(head, self.graph), self
        if not self.preprocessing and (settings := family.rules.preprocessing):
            (source,) = (with_channels_first(self.graph) or self.graph).inputs.values()
            is_bgr = settings.bgr and source.channels == 3
            network = self.with_preprocessing(replace(settings, bgr=is_bgr))
        return replace(network, family=family)

    @property
    def heads(self) -> tuple[Node | BoxTable, ...]:
        """What gives its boxes. A detector has at least one."""
        return self.tables or self.decoded_outputs

    @property
    def lacks_head(self) -> bool:
        """Whether it is no detector, though its outputs suit a head."""
        return not self.heads and bool(suited_heads(self.graph))

    @property
    def rules(self) -> Rules:
        return self.family.rules if self.family else Rules()

    @property
    def decoded_outputs(self) -> tuple[Node, ...]:
        outputs = (self.graph.producers[name] for name in dict.fromkeys(self.graph.outputs))
        return tuple(node for node in outputs if isinstance(node.operation, DecodeBoxes))

    @property
    def classes(self) -> int:
        types = self.graph.types
        if self.family:  # where the outputs do not tell, any number of labels will do
            return self.family.classes or len(self.labels or ())
        if heads := self.decoded_outputs:
            return max(types[head.name].shape[-1] for head in heads) - BOX_FIELDS
        return types[self.graph.outputs[0]].channels


def require_one_label_a_class(labels: tuple[str, ...] | None, classes: int) -> None:
    if labels is not None and len(labels) != classes:
        raise ModelError(f"there are {len(labels)} labels for {classes} classes. Give one a class")


def _require_within_limits(graph: Graph) -> None:
    limits.PORTS.require(len(graph.inputs) + len(graph.outputs))
    types, kept = graph.types, {*graph.inputs, *graph.outputs}
    # The caller holds the inputs and the outputs throughout.
    live = limits.Tally(limits.LIVE_VALUES)
    for name in (*graph.inputs, *graph.outputs):
        live.add(types[name].size, f"with {name!r}, the model")
    steps = limits.Tally(limits.IMAGE_STEPS)
    borders = limits.Tally(limits.BORDER_TABLES)
    for node in graph.nodes:
        subject = f"at layer {node.name!r}, the model"
        steps.add(steps_of(node, graph), subject)
        limits.BORDER_TABLE.require(sums := _border_sums(node, graph), f"layer {node.name!r}")
        borders.add(sums, subject)
        live.add(0 if node.name in kept else types[node.name].size, subject)
        limits.LIVE_VALUES.require(live.total + padding_of(node, graph), subject)
        for name in {node.name, *node.operands} - kept:
            if (graph.readers[name] or [node])[-1] is node:
                live.total -= types[name].size


def _border_sums(node: Node, graph: Graph) -> int:
    """Integer weights keep a sum for each filter and each way to overlap the padding."""
    operation, result = node.operation, graph.types[node.name]
    window = operation.window if isinstance(operation, Conv) else None
    if not window or is_conv(operation, FLOAT32):
        return 0
    rows, columns = (
        min((window.pad_before[axis] + window.pad_after[axis]) // window.stride[axis] + 1, length)
        for axis, length in enumerate(result.extent)
    )
    taps = rows * window.size[0] + columns * window.size[1]
    return rows * columns * max(result.channels, _LEAST_FILTERS) + taps


def padding_of(node: Node, graph: Graph) -> int:
    """How many values a convolution's padding adds to its input. Pools store none."""
    operation, source = node.operation, graph.types[node.operands[0]]
    if not isinstance(operation, Conv) or not operation.window:
        return 0
    sides = zip(operation.window.pad_before, source.extent, operation.window.pad_after, strict=True)
    return source.channels * math.prod(map(sum, sides)) - source.size


def steps_of(node: Node, graph: Graph) -> int:
    """How many values it reads for one image, counting each time."""
    source, result = graph.types[node.operands[0]], graph.types[node.name]
    match node.operation:
        case Conv(weights):
            return result.size * weights.fan_in
        case Pool(window):
            rows, columns = map(min, window.size, source.extent)
            return result.size * rows * columns
        case Resample(positions=positions):
            return result.size * len(positions[0])
        case TopK(count):
            return source.size * count
        case Scatter():
            return result.size + graph.types[node.operands[2]].size
        case Suppress(count):
            return graph.types[node.operands[1]].size * count
    return result.size
